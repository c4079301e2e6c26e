"""Remembers the latest calls under `eval()` and `no_grad()`, for an exception or an alert.

An RL rollout makes such calls. Nothing is copied, and only small arguments are kept alive. The
caller usually still holds the others.
"""

import math
import weakref
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from pystate._common.lines import Line
from pystate._common.model_index import ModelIndex
from pystate._instrument.autocast import current_autocast
from pystate._instrument.containers import PLAIN_VALUES, Outline
from pystate.kernels._frames import calling_lines
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._records.recording import RecordedCall, recording_of_now

_MAX_CALLS = 8
_MAX_BYTES_PER_CALL = 2 << 20


class _Weak(weakref.ref):  # type: ignore[type-arg]
    """A subclass that distinguishes our weak references from any that the batch itself holds."""


class Evaluation(NamedTuple):
    """One call. Its batch is `(args, kwargs)`, or an outline that may have weak leaves."""

    name: str
    module: nn.Module
    batch: Any
    lines: tuple[Line, Line]
    autocast: Any
    shape: tuple[int, ...]
    """The shape of its first argument that is a tensor, if any is."""
    nbytes: float
    """What it keeps alive. It is inf if some of the batch may be freed when the call returns."""

    def to_recording(self, model_index: ModelIndex, _: object = None) -> RecordedCall | None:
        """The call as it would run on the model now, or None if its arguments are gone."""
        batch = self.batch
        try:
            args, kwargs = batch.rebuild(_dereference) if type(batch) is Outline else batch
        except ReferenceError:
            return None
        return replace(
            recording_of_now(model_index, self.module),
            module=self.name,
            args=args,
            kwargs=kwargs,
            caller=self.lines[0],
            own_caller=self.lines[1],
            in_eval=list(model_index.names.values()),
            autocast=self.autocast,
            grad_enabled=False,
        )


class RecentEvaluations:
    """The last few evaluation calls, which can be turned into recordings for a replay."""

    def __init__(self) -> None:
        self._calls: deque[Evaluation] = deque(maxlen=_MAX_CALLS)

    def add(self, module: nn.Module, name: str, args: Any, kwargs: Any) -> Evaluation:
        batch: Any = args, kwargs
        nbytes: float = 0
        shape: tuple[int, ...] = ()
        with unobserved():
            for value in (*args, *kwargs.values()):
                if has_storage(value) and not value.requires_grad:
                    nbytes, shape = nbytes + value.untyped_storage().nbytes(), shape or value.shape
                elif type(value) not in PLAIN_VALUES:
                    nbytes = math.inf
            if nbytes > _MAX_BYTES_PER_CALL:
                batch, nbytes = _mostly_weak(batch)
        fields = name, module, batch, calling_lines(), current_autocast(), shape, nbytes
        self._calls.append(call := tuple.__new__(Evaluation, fields))
        return call

    @property
    def latest(self) -> Evaluation:
        return self._calls[-1]

    def recordings(self, model_index: ModelIndex) -> list[RecordedCall]:
        """A recording of each module's last call, if that call's arguments are still alive."""
        last_calls = {call.name: call for call in list(self._calls)}.values()
        return list(filter(None, (call.to_recording(model_index) for call in last_calls)))


def _mostly_weak(batch: Any) -> tuple[Outline, float]:
    """The outline, and its `Evaluation.nbytes`."""
    room = _MAX_BYTES_PER_CALL

    def keep(leaf: Any) -> Any:
        nonlocal room
        if has_storage(leaf) and not leaf.requires_grad:
            room -= leaf.untyped_storage().nbytes()
            return leaf if room >= 0 else _Weak(leaf)
        return _Weak(leaf) if type(leaf).__weakrefoffset__ else leaf

    outline = Outline(batch, keep)
    is_whole = _Weak not in map(type, outline.leaves.values())
    return outline, _MAX_BYTES_PER_CALL - room if is_whole else math.inf


def _dereference(leaf: Any) -> Any:
    """The value behind a kept leaf. Raises ReferenceError if the value has been freed."""
    if type(leaf) is not _Weak:
        return leaf
    if (value := leaf()) is None:
        raise ReferenceError
    return value
