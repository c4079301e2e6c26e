"""Brings the replicas of nn.DataParallel under the active tracers. Their threads inherit no mode.

The replicas run one after the other, so that the operations always come in one order. Each still
gets a thread, because torch's settings in it differ from the caller's.
"""

import sys
import threading
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from pystate._common.patching import SharedPatches, replaced
from pystate._common.tracing import Tracer, active_tracers, in_this_thread


class _TracedThread(threading.Thread):
    def __init__(self, tracers: list[Tracer], target: Any, args: Any) -> None:
        super().__init__()
        self._tracers = tracers
        self._work = partial(target, *args)
        for tracer in tracers:
            _, line, tracer.own_caller = tracer.position()
            self._work = partial(tracer.call, line, self._work)

    def start(self) -> None:
        super().start()
        self.join()

    def run(self) -> None:
        with in_this_thread(self._tracers):
            self._work()


def _patch_parallel_apply(undo: ExitStack) -> None:
    caller = sys.modules["torch.nn.parallel.data_parallel"]
    callee = sys.modules["torch.nn.parallel.parallel_apply"]
    parallel_apply = caller.parallel_apply

    def traced_apply(replicas: Any, inputs: Any, kwargs: Any = None, devices: Any = None) -> Any:
        if not (tracers := active_tracers()):
            return parallel_apply(replicas, inputs, kwargs, devices)
        for tracer in tracers:
            tracer.before_replicas(list(zip(inputs, kwargs or inputs, strict=True)))
        stand_in = SimpleNamespace(Thread=partial(_TracedThread, tracers), Lock=threading.Lock)
        with replaced(callee, "threading", stand_in):
            return parallel_apply(replicas, inputs, kwargs, devices)

    undo.enter_context(replaced(caller, "parallel_apply", traced_apply))


tracing_replicas = SharedPatches(_patch_parallel_apply)
