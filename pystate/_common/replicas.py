"""Brings the replicas of nn.DataParallel under a tracer. Their threads inherit no mode."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from pystate._common.patching import replaced
from pystate._common.tracing import Tracer


@contextmanager
def tracing_replicas(tracer: Tracer, on_batches: Callable[[Any], object] = id) -> Iterator[None]:
    """The replicas run one after the other, so that the operations always come in one order.

    Each still gets a thread, because torch's settings in it differ from the caller's. `on_batches`
    gets the arguments of all the replicas, before they run.
    """
    caller = sys.modules["torch.nn.parallel.data_parallel"]
    callee = sys.modules["torch.nn.parallel.parallel_apply"]
    parallel_apply = caller.parallel_apply

    def traced_apply(replicas: Any, inputs: Any, kwargs: Any = None, devices: Any = None) -> Any:
        if not tracer.is_active_here():
            return parallel_apply(replicas, inputs, kwargs, devices)
        on_batches(zip(inputs, kwargs or inputs, strict=True))
        _, line, tracer.own_caller = tracer.position()

        class TracedThread(threading.Thread):
            def __init__(self, target: Any, args: Any) -> None:
                super().__init__()
                self._work, self._work_args = target, args

            def start(self) -> None:
                super().start()
                self.join()

            def run(self) -> None:
                with tracer.in_this_thread():
                    tracer.call(line, self._work, *self._work_args)

        stand_in = SimpleNamespace(Thread=TracedThread, Lock=threading.Lock)
        with replaced(callee, "threading", stand_in):
            return parallel_apply(replicas, inputs, kwargs, devices)

    with replaced(caller, "parallel_apply", traced_apply):
        yield
