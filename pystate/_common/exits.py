"""Reports each call of `sys.exit` or `exit`, for which Python has no hook."""

import sys
import threading
from _sitebuiltins import Quitter
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, NoReturn

Listener = Callable[[SystemExit, FrameType], None]
_listeners: list[Listener] = []


def on_exit_call(listener: Listener) -> None:
    """Give `listener` the main thread's exits and their caller's frame, before the stack unwinds.

    The wrappers are never removed, since other code may have wrapped them.
    """
    if not _listeners:
        sys.exit = _reporting(sys.exit)
        Quitter.__call__ = _reporting(Quitter.__call__)  # type: ignore[method-assign]
    _listeners.append(listener)


def _reporting(exit_function: Callable[..., NoReturn]) -> Any:
    @wraps(exit_function)
    def report_and_exit(*args: Any, **kwargs: Any) -> NoReturn:
        try:
            exit_function(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                for listener in _listeners:
                    listener(error, sys._getframe(1))
            raise

    return report_and_exit
