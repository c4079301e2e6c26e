"""Finds the line of the caller's code behind whatever is running now."""

import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from functools import cache
from types import FrameType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_DEMO = os.path.join(_PACKAGE, "cli", "_demo.py")  # It stands for a user's code.
_PYTHONS_OWN = ("<frozen", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")))

Line = tuple[str, int] | tuple[None, None]
NO_LINE = None, None


def is_pystates(file: str) -> bool:
    return file.startswith(_PACKAGE) and file != _DEMO


@cache
def is_users(file: str) -> bool:
    """Whether it lies outside torch and pystate. It may be another library's."""
    return not (file.startswith(_TORCH) or is_pystates(file))


@cache
def is_users_own(file: str) -> bool:
    """Whether it also lies outside Python itself and every installed package."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return is_users(file) and not is_installed and not file.startswith(_PYTHONS_OWN)


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Those outside torch and pystate, from the innermost out."""
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def calling_line() -> Line:
    """The innermost line outside torch and pystate."""
    frame = next(user_frames(sys._getframe(1)), None)
    return NO_LINE if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def own_calling_line() -> Line:
    """The innermost line outside all libraries."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users_own(frame.f_code.co_filename):
        frame = frame.f_back
    return NO_LINE if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def warn_user(message: str) -> None:
    """A RuntimeWarning at the user's line, from however deep in torch's hooks."""
    level, frame = 2, sys._getframe(1)
    while not is_users(frame.f_code.co_filename) and frame.f_back is not None:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
