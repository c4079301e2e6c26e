"""Brings the replicas of nn.DataParallel under the active tracers. Their threads inherit no mode.

The replicas run one after the other, so that the operations always come in one order. Each still
gets a thread, because torch's settings in it differ from the caller's.
"""

import threading
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

from pystate._common.patches import patched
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


def tracing_replicas() -> AbstractContextManager[None]:
    return patched("torch.nn.parallel.data_parallel:parallel_apply", _traced)


def _traced(parallel_apply: Any) -> Any:
    def traced_apply(replicas: Any, inputs: Any, kwargs: Any = None, devices: Any = None) -> Any:
        if not (tracers := active_tracers()):
            return parallel_apply(replicas, inputs, kwargs, devices)
        for tracer in tracers:
            tracer.before_replicas(list(zip(inputs, kwargs or inputs, strict=True)))
        stand_in = SimpleNamespace(Thread=partial(_TracedThread, tracers), Lock=threading.Lock)
        with patched("torch.nn.parallel.parallel_apply:threading", lambda _: stand_in):
            return parallel_apply(replicas, inputs, kwargs, devices)

    return traced_apply
