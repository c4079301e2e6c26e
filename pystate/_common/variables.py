"""Reads the variables of a running function, without keeping their values alive."""

import inspect
import sys
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a snapshot in the frame, which holds on to tensors."""
    unshared: Any = {}
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    is_snapshot = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    # The script's own `locals()` is that same dict, and a debugger writes it back to the frame.
    if (
        is_snapshot
        and not frame.f_trace
        and sys.getrefcount(snapshot) <= sys.getrefcount(unshared) + 1
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables
