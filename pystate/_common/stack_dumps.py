"""Gets the Python stack of another process on this machine, even while it holds the GIL.

faulthandler writes it, at a signal, to a file without a name. A forked child inherits both.
"""

import faulthandler
import os
import re
import signal
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pystate._common.processes import catches_signal

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_SECONDS_TO_WRITE = 0.2


class StackLine(NamedTuple):
    file: str
    line: int
    function: str


def _signal_number() -> int:
    return signal.SIGRTMAX - 3  # Launchers and schedulers have their own uses for the named ones.


@cache
def dump_file() -> int | None:
    """Begin to answer the signal, unless the script has a use for it. Return the descriptor."""
    if not hasattr(os, "memfd_create") or catches_signal(os.getpid(), _signal_number()):
        return None
    with suppress(OSError, RuntimeError):
        file = os.memfd_create("pystate-stacks")
        # Reading the frames of threads that are running could crash the process.
        faulthandler.register(_signal_number(), file, all_threads=False)
        return file
    return None


def stack_of_process(pid: int, file: int | None) -> list[StackLine]:
    """The main thread's frames, innermost first. `file` is that process's `dump_file()`."""
    path = Path(f"/proc/{pid}/fd/{file}")
    with suppress(OSError):
        # The signal would kill a process that does not catch it.
        if "pystate-stacks" in os.readlink(path) and catches_signal(pid, _signal_number()):
            start = path.stat().st_size
            os.kill(pid, _signal_number())
            time.sleep(_SECONDS_TO_WRITE)
            dump = path.read_bytes()[start:].decode(errors="replace").rpartition("Stack (")[2]
            dump = _ESCAPE.sub(lambda code: chr(int(code[code.lastindex or 0], 16)), dump)
            return [
                StackLine(name, int(line), inside) for name, line, inside in _FRAME.findall(dump)
            ]
    return []
