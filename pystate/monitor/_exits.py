"""Shows the open watches an exception that ends the program, or a call of `exit`."""

import atexit
import os
import sys
import threading
import traceback
import weakref
from _sitebuiltins import Quitter
from collections.abc import Callable
from functools import cache, wraps
from types import FrameType
from typing import Any, NoReturn, Protocol

from pystate.monitor._live.raised import frames_of


class Examiner(Protocol):
    @property
    def last_call(self) -> int: ...

    def examine(
        self, error: BaseException, frames: list[FrameType], *, is_printed: bool = True
    ) -> None: ...


# Each has the id of its process. A forked child, such as a loader's worker, has no step of its own.
_examiners: weakref.WeakKeyDictionary[Examiner, int] = weakref.WeakKeyDictionary()


def add_examiner(examiner: Examiner) -> None:
    _install_hooks()
    _examiners[examiner] = os.getpid()


def remove_examiner(examiner: Examiner) -> None:
    _examiners.pop(examiner, None)


def examine_everywhere(
    error: BaseException, frames: list[FrameType], *, is_printed: bool = True
) -> None:
    """The watch whose model was called last is asked first. Only one reports."""
    own = [one for one, process in _examiners.items() if process == os.getpid()]
    for examiner in sorted(own, key=lambda one: -one.last_call):
        examiner.examine(error, frames, is_printed=is_printed)


@cache
def _install_hooks() -> None:
    """They stay, since others may have put their own around them."""
    show_exception: Callable[..., Any] = sys.excepthook

    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        examine_everywhere(error, frames_of(error))
        show_exception(kind, error, trace)

    sys.excepthook, sys.exit = excepthook, _with_a_look(sys.exit)
    Quitter.__call__ = _with_a_look(Quitter.__call__)  # type: ignore[method-assign]
    atexit.register(_at_exit)


def _with_a_look(leave: Callable[..., NoReturn]) -> Any:
    """Python calls no hook for a SystemExit, and its frames are gone when `atexit` runs."""

    @wraps(leave)
    def look_and_leave(*args: Any, **kwargs: Any) -> NoReturn:
        try:
            leave(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
                examine_everywhere(error, frames)
            raise

    return look_and_leave


def _at_exit() -> None:
    """For an excepthook that has replaced ours, and for a loop that was left in mid-step."""
    error = getattr(sys, "last_value", None) or SystemExit()
    examine_everywhere(error, frames_of(error), is_printed=False)
