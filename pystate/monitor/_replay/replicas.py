"""Brings the replicas of nn.DataParallel under a replay's tracer. Their threads inherit no mode."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from pystate._common.nested import tensors_in
from pystate._common.patching import replaced
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame.origins import Share
from pystate.monitor._blame.tracer import BlameTracer


@contextmanager
def tracing_replicas(blame: BlameTracer) -> Iterator[None]:
    """The replicas run one after the other, so that the first fault is the same in every replay.

    Each still gets a thread, because torch's settings in it differ from the caller's.
    """
    caller = sys.modules["torch.nn.parallel.data_parallel"]
    callee = sys.modules["torch.nn.parallel.parallel_apply"]
    parallel_apply = caller.parallel_apply

    def traced_apply(replicas: Any, inputs: Any, kwargs: Any = None, devices: Any = None) -> Any:
        if not blame.is_active_here():
            return parallel_apply(replicas, inputs, kwargs, devices)
        _record_shares(blame, zip(inputs, kwargs or inputs, strict=True))
        _, line, blame.own_caller = blame.position()

        class TracedThread(threading.Thread):
            def __init__(self, target: Any, args: Any) -> None:
                super().__init__()
                self._work, self._work_args = target, args

            def start(self) -> None:
                super().start()
                self.join()

            def run(self) -> None:
                with blame.in_this_thread():
                    blame.call(line, self._work, *self._work_args)

        stand_in = SimpleNamespace(Thread=TracedThread, Lock=threading.Lock)
        with replaced(callee, "threading", stand_in):
            return parallel_apply(replicas, inputs, kwargs, devices)

    with replaced(caller, "parallel_apply", traced_apply):
        yield


def _record_shares(blame: BlameTracer, batches: Any) -> None:
    """Tell the tracker which rows each device has, if they add up to the batch."""
    with unobserved():
        firsts = [next((x for x in tensors_in(batch) if x.ndim), None) for batch in batches]
        sizes = {first.device: len(first) for first in firsts if first is not None}
    starts = accumulate(sizes.values(), initial=0)
    shares = {device: Share(next(starts), size) for device, size in sizes.items()}
    tracker = blame.origin_tracker
    tracker.shares = shares if sum(sizes.values()) == tracker.batch_size else {}
