"""Remembers the latest calls under `eval()` and `no_grad()`, in case an exception follows.

An RL rollout makes such calls. Nothing is copied, and only small arguments are kept alive. The
caller usually still holds the others.
"""

import weakref
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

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


class RecentEvaluations:
    """The last few evaluation calls, which can be turned into recordings for a replay."""

    def __init__(self) -> None:
        self._calls: deque[Any] = deque(maxlen=_MAX_CALLS)

    def add(self, module: nn.Module, name: str, args: Any, kwargs: Any) -> None:
        batch, room = (args, kwargs), _MAX_BYTES_PER_CALL
        with unobserved():
            for value in (*args, *kwargs.values()):
                if has_storage(value) and not value.requires_grad:
                    room -= value.untyped_storage().nbytes()
                elif type(value) not in PLAIN_VALUES:
                    room = -1
            kept = batch if room >= 0 else _mostly_weak(batch)
        self._calls.append((name, module, kept, calling_lines(), current_autocast()))

    def recordings(self, model_index: ModelIndex) -> list[RecordedCall]:
        """A recording of each module's last call, if that call's arguments are still alive."""
        recordings = []
        for name, module, batch, lines, autocast in {
            call[0]: call for call in list(self._calls)
        }.values():
            with suppress(ReferenceError):
                args, kwargs = batch.rebuild(_dereference) if type(batch) is Outline else batch
                recording = replace(
                    recording_of_now(model_index, module),
                    module=name,
                    args=args,
                    kwargs=kwargs,
                    caller=lines[0],
                    own_caller=lines[1],
                    in_eval=list(model_index.names.values()),
                    autocast=autocast,
                    grad_enabled=False,
                )
                recordings.append(recording)
        return recordings


def _mostly_weak(batch: Any) -> Outline:
    room = _MAX_BYTES_PER_CALL

    def keep(leaf: Any) -> Any:
        nonlocal room
        if has_storage(leaf) and not leaf.requires_grad:
            room -= leaf.untyped_storage().nbytes()
            return leaf if room >= 0 else _Weak(leaf)
        return _Weak(leaf) if type(leaf).__weakrefoffset__ else leaf

    return Outline(batch, keep)


def _dereference(leaf: Any) -> Any:
    """The value behind a kept leaf. Raises ReferenceError if the value has been freed."""
    if type(leaf) is not _Weak:
        return leaf
    if (value := leaf()) is None:
        raise ReferenceError
    return value
