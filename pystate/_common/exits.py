"""Reports each call of `sys.exit` or `exit`, for which Python has no hook."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import FrameType, MethodType
from typing import Any, NoReturn

from pystate._common.patches import patched

Listener = Callable[[SystemExit, FrameType], None]


def reporting_exits(listener: Listener) -> ExitStack:
    """Give `listener` the main thread's exits and their caller's frame, before the stack unwinds.

    Closing the result ends that.
    """
    undo = ExitStack()
    wrap = MethodType(_reporting, listener)  # Unlike partials, two of these compare equal.
    for target in ("sys:exit", "_sitebuiltins:Quitter.__call__"):
        undo.enter_context(patched(target, wrap))
    return undo


def _reporting(listener: Listener, exit_function: Callable[..., NoReturn]) -> Any:
    @wraps(exit_function)
    def report_and_exit(*args: Any, **kwargs: Any) -> NoReturn:
        try:
            exit_function(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                listener(error, sys._getframe(1))
            raise

    return report_and_exit
