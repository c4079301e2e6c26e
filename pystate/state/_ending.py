"""Tells an `atexit` hook whether the program has ended well. Python itself does not say."""

import dis
import sys
import threading
import traceback
from contextlib import ExitStack
from types import FrameType

from pystate._common.exits import reporting_exits

_outermost_frame: FrameType | None = None
_last_exit: SystemExit | None = None
_until_the_end = ExitStack()


def follow_ending() -> None:
    global _outermost_frame
    if _outermost_frame is None:
        current = sys._current_frames()[threading.main_thread().ident or 0]
        *_, (_outermost_frame, _) = traceback.walk_stack(current)
        _until_the_end.enter_context(reporting_exits(_record_exit))


def has_ended_well() -> bool:
    """Whether the script has run to its end, or has called `exit` with a status of 0."""
    if hasattr(sys, "ps1"):  # An interactive session goes on after an exception.
        return True
    if _outermost_frame is None:
        return False
    last_instruction = _outermost_frame.f_code.co_code[_outermost_frame.f_lasti]
    if dis.opname[last_instruction].startswith("RETURN"):
        return True
    return _last_exit is not None and not _last_exit.code and not hasattr(sys, "last_value")


def _record_exit(error: SystemExit, _: FrameType) -> None:
    global _last_exit
    _last_exit = SystemExit(error.code)  # The original would keep the script's frames alive.
