"""Reports each `GradScaler.step`, which alone shows what optimizer a scaler belongs to."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch.optim import Optimizer

from pystate._common.patches import patched
from pystate._instrument.intercept import never_inlined

Listener = Callable[[Any, Optimizer], None]

# These are weak, since a watch lives only as long as its model.
_listeners: list[weakref.WeakMethod[Listener]] = []


@contextmanager
def reporting_scalers(method: Listener) -> Iterator[None]:
    """A listener that another one adds during a step hears of that step too."""
    listener = weakref.WeakMethod(method)
    del method
    _listeners.append(listener)
    try:
        with patched("torch.amp:GradScaler.step", _reporting):
            yield
    finally:
        _listeners[:] = [one for one in _listeners if one is not listener]


def _reporting(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def report_and_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and isinstance(optimizer, Optimizer):
            _report(scaler, optimizer)
        return step(scaler, optimizer, *args, **kwargs)

    return report_and_step


@never_inlined
def _report(scaler: Any, optimizer: Optimizer) -> None:
    for reference in _listeners:
        if (listener := reference()) is not None:
            listener(scaler, optimizer)
