"""Times a rank's own work in each step, apart from its waits for the other ranks.

On a GPU it records events, which cost no wait. They are read once a step's own wait has come.
"""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import partial, wraps
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pystate._common.deliveries import deliveries
from pystate._common.patches import BLOCKING_COLLECTIVES, patched
from pystate._common.processes import seconds_without_a_core
from pystate.monitor._stacks.ranks import RankGroup, count_collectives

_MAX_MARKS = 2048
_running: "weakref.WeakSet[Stopwatch]" = weakref.WeakSet()


class Activity(IntEnum):
    COMPUTING = 0
    """From a call of the model to the end of this rank's own part of backward; and the update."""
    BETWEEN = 1
    """From the end of a backward pass or of an update to the next call."""
    WAITING = 2
    """The end of backward, where the ranks reduce their gradients; and the script's collectives."""
    ALONE = 3
    """The part of `BETWEEN` that cannot have been a wait for other ranks."""
    LOADING = 4
    """The part of that in which the host has waited for a DataLoader."""
    QUEUEING = 5
    """The time in which the thread had no core, at any point. Only its mean is known."""


class _Lap(NamedTuple):
    step: int
    activity: Activity
    time: Any
    loading_seconds: float
    collectives: Any


class Stopwatch:
    def __init__(self, device: torch.device, ranks: RankGroup) -> None:
        self._device = device if device.type == "cuda" else None
        self._groups = {dist.group.WORLD, *ranks.groups}
        self._marks: list[_Lap] = []
        self._stream: Any = None
        self._queueing = seconds_without_a_core()
        self._patches = ExitStack()
        _running.add(self)
        for target in BLOCKING_COLLECTIVES:
            self._patches.enter_context(patched(target, _as_a_wait))

    def close(self) -> None:
        _running.discard(self)
        self._patches.close()

    def pause(self) -> Callable[[], None] | None:
        """Count the time as a wait until the result is called."""
        if not self._marks or (latest := self._marks[-1]).activity is Activity.WAITING:
            return None
        self.mark(Activity.WAITING, latest.step)
        return partial(self.mark, latest.activity, latest.step)

    def mark(self, activity: Activity, step: int) -> None:
        """Note that this activity begins, unless it is going on."""
        marks = self._marks
        if (marks and marks[-1][:2] == (step, activity)) or len(marks) >= _MAX_MARKS:
            return
        now: Any = time.perf_counter()
        if self._device is not None:
            if torch.cuda.is_current_stream_capturing():
                return
            now = torch.cuda.Event(enable_timing=True)
            # A library may switch to another stream for its collectives.
            self._stream = self._stream if marks else torch.cuda.current_stream(self._device)
            now.record(self._stream)
        collectives = list(map(count_collectives, self._groups))
        marks.append(_Lap(step, activity, now, deliveries.seconds, collectives))

    def take(self) -> dict[int, list[float]]:
        """The seconds of each activity in the whole steps since this was last asked, by step."""
        marks, self._marks = self._marks, []
        steps: dict[int, list[float]] = defaultdict(lambda: [0.0] * len(Activity))
        for start, end in pairwise(marks):
            if self._device is None:
                seconds = end.time - start.time
            elif start.time.query() and end.time.query():
                seconds = start.time.elapsed_time(end.time) / 1e3
            else:
                break
            times, activity = steps[start.step], start.activity
            is_update = activity is Activity.BETWEEN and end.step > start.step
            times[Activity.COMPUTING if is_update else activity] += seconds
            if activity is Activity.BETWEEN and not is_update:
                loading = min(seconds, end.loading_seconds - start.loading_seconds)
                times[Activity.LOADING] += loading
                times[Activity.ALONE] += (
                    seconds if start.collectives == end.collectives else loading
                )
        earlier, self._queueing = self._queueing, seconds_without_a_core()
        for times in steps.values():
            times[Activity.QUEUEING] = (self._queueing - earlier) / len(steps)
        return dict(list(steps.items())[1:-1])


def _as_a_wait(collective: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(collective)
    def wait(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs.get("async_op"):
            return collective(*args, **kwargs)
        resumptions = list(filter(None, map(Stopwatch.pause, list(_running))))
        result = collective(*args, **kwargs)
        for resume in resumptions:
            resume()
        return result

    return wait
