"""Finds the line of user code that led to the current call."""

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
_DEMO = os.path.join(_PACKAGE, "cli", "_demo.py")  # The demo counts as user code.
_STDLIB_PREFIXES = (
    "<frozen",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")),
)

Line = tuple[str, int] | tuple[None, None]
NO_LINE = None, None


def is_pystate_file(file: str) -> bool:
    return file.startswith(_PACKAGE) and file != _DEMO


@cache
def is_outside_torch_and_pystate(file: str) -> bool:
    """Return whether a file lies outside torch and pystate. It may belong to another library."""
    return not (file.startswith(_TORCH) or is_pystate_file(file))


@cache
def is_user_code(file: str) -> bool:
    """Return whether a file lies outside torch, pystate, Python and all installed packages."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return (
        is_outside_torch_and_pystate(file)
        and not is_installed
        and not file.startswith(_STDLIB_PREFIXES)
    )


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames outside torch and pystate, from the innermost outwards."""
    while frame is not None:
        if is_outside_torch_and_pystate(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def warn_user(message: str) -> None:
    """Issue a RuntimeWarning that points at the user's line, even from inside torch's hooks."""
    level, frame = 2, sys._getframe(1)
    while not is_outside_torch_and_pystate(frame.f_code.co_filename) and frame.f_back is not None:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)
