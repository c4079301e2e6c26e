"""Tells how long this process has stood still, from the stacks of its threads and what it does."""

import threading
import time
from collections.abc import Collection
from typing import Any

from pystate._common.processes import bytes_moved, descendants
from pystate._common.variables import variables_of
from pystate.monitor._hangs.places import (
    current_frames,
    frames_from,
    is_loader,
    is_the_scripts,
    stack_of,
)

_CLOSE_LOOKS = 4  # There are this many within the limit.
_BYTES_PER_SECOND, _SHARE_OF_A_CORE = 1 << 18, 0.2


class Motion:
    def __init__(self) -> None:
        self.still = 0.0
        """The seconds since anything was seen to move."""
        self.unchanged = 0.0
        """The seconds since the counts or the stacks changed. Other signs of work do not end it."""
        self.is_using_cpu = False
        self._cpu_seconds = 0.0
        self._counts: Any = None
        self._stacks: Any = None
        self._was_elsewhere = False
        self._work: tuple[float, int, float, Any] | None = None

    def follow(self, counts: Any, threads: Collection[int], seconds: float) -> None:
        """`counts` changes with each call, update and collective. Then no stack need be read."""
        earlier, self._cpu_seconds = self._cpu_seconds, time.process_time()
        self.is_using_cpu = self._cpu_seconds - earlier > _SHARE_OF_A_CORE * seconds
        if counts != self._counts:
            self._counts, self._stacks = counts, None
            return self._begin_anew()
        stacks = _working_stacks(threads)
        is_elsewhere = self._stacks is not None and stacks != self._stacks
        # A loop that polls is now and then caught between two of its waits.
        if is_elsewhere and self._was_elsewhere:
            self._stacks = stacks
            return self._begin_anew()
        self._stacks, self._was_elsewhere = self._stacks or stacks, is_elsewhere
        self.still += seconds
        self.unchanged += seconds

    def look_for_work(self, threads: Collection[int], limit: float) -> None:
        """One line may do much: write a checkpoint, wait for other programs, or be a whole loop."""
        period = limit / _CLOSE_LOOKS
        if self.unchanged < (self._work[0] if self._work else 0) + period or self._was_elsewhere:
            return
        is_loading = any(is_loader(frame.file) for stack in self._stacks or () for frame in stack)
        # A loader's worker may spin for ever, and its polls change their variables.
        cpu_seconds = 0 if is_loading else sum(process.cpu_seconds for process in descendants())
        earlier = self._work
        now = self._work = self.unchanged, bytes_moved(), cpu_seconds, _variables(threads)
        if earlier is not None and (
            now[1] - earlier[1] > _BYTES_PER_SECOND * (seconds := now[0] - earlier[0]) + (1 << 20)
            or now[2] - earlier[2] > _SHARE_OF_A_CORE * seconds
            or now[3] != earlier[3]
        ):
            self.still = 0

    def _begin_anew(self) -> None:
        self.still = self.unchanged = 0
        self._was_elsewhere, self._work = False, None


def _working_stacks(threads: Collection[int]) -> list[Any]:
    """Those of the training threads, and of any other that runs the script's own code."""
    stacks = {thread: stack_of(frame) for thread, frame in current_frames().items()}
    del stacks[threading.get_ident()]
    return [
        stack
        for thread, stack in sorted(stacks.items())
        if thread in threads or any(is_the_scripts(frame.file) for frame in stack)
    ]


def _variables(threads: Collection[int]) -> list[Any]:
    """A value that changes when a loop of the script's goes round."""
    return [
        [x if type(x) is int else id(x) for x in variables_of(frame).values()]
        for thread, innermost in current_frames().items()
        if thread in threads
        for frame in frames_from(innermost)
        if is_the_scripts(frame.f_code.co_filename)
    ]
