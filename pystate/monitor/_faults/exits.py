"""Lets the open watches examine an exception that ends the program, or a call of `exit`."""

import atexit
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

from pystate._common.exits import reporting_exits
from pystate._common.patches import patched
from pystate.monitor._blame.raised import frames_of


class Examiner(Protocol):
    """A watch, as the exit hooks see it. `last_call` is higher for a model called more recently."""

    @property
    def last_call(self) -> int: ...

    def examine(
        self, error: BaseException, frames: list[FrameType], *, is_printed: bool = True
    ) -> None: ...

    def explain_crash(self, error: BaseException, *, is_printed: bool = True) -> None: ...


# Each examiner maps to the id of its process. A forked child, such as a DataLoader worker, inherits
# this table but has no step of its own to examine.
_examiners: weakref.WeakKeyDictionary[Examiner, int] = weakref.WeakKeyDictionary()


@contextmanager
def examining_the_end(examiner: Examiner) -> Iterator[None]:
    """A context in which `examiner` sees an uncaught exception, an exit, and the program's end."""
    _examiners[examiner] = os.getpid()
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    try:
        with patched("sys:excepthook", _examining), reporting_exits(_examine_exit):
            yield
    finally:
        _examiners.pop(examiner, None)
        if not _examiners:
            atexit.unregister(_at_exit)


def examine_everywhere(
    error: BaseException, frames: list[FrameType], *, is_printed: bool = True
) -> None:
    """Show `error` to every watch, starting with the one whose model was called last.

    The first watch that explains the error marks it, so only one reports.
    """
    local = [examiner for examiner, process in _examiners.items() if process == os.getpid()]
    local.sort(key=lambda examiner: -examiner.last_call)
    for examiner in local:
        examiner.examine(error, frames, is_printed=is_printed)
    for examiner in local:  # Any model's NaN says more than the crash that it has led to.
        examiner.explain_crash(error, is_printed=is_printed)


def _examining(show_exception: Callable[..., Any]) -> Callable[..., Any]:
    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        examine_everywhere(error, frames_of(error))
        show_exception(kind, error, trace)

    return excepthook


def _examine_exit(error: SystemExit, caller: FrameType) -> None:
    """The frames would be gone by the time that `atexit` runs."""
    examine_everywhere(error, [frame for frame, _ in traceback.walk_stack(caller)])


def _at_exit() -> None:
    """Cover an excepthook that has replaced ours, and a loop that was left in mid-step."""
    error = getattr(sys, "last_value", None) or SystemExit()
    examine_everywhere(error, frames_of(error), is_printed=False)
