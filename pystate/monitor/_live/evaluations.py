"""Remembers the latest calls under `eval()` and `no_grad()`, in case an exception follows.

An RL rollout makes such calls. Nothing is copied, and only small arguments are kept alive. The
caller usually still holds the others.
"""

import weakref
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from pystate._common.lines import Line, calling_line, own_calling_line
from pystate._common.model_index import ModelIndex
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.recording import RecordedCall, current_autocast, recording_of_now

_MAX_CALLS = 8
_MAX_BYTES_PER_CALL = 2 << 20


class _Evaluation(NamedTuple):
    """One call of a module under `eval()` and `no_grad()`."""

    module: nn.Module
    name: str
    batch: Outline
    caller: Line
    own_caller: Line
    autocast: dict[str, torch.dtype]


class _Weak(weakref.ref):  # type: ignore[type-arg]
    """A subclass that distinguishes our weak references from any that the batch itself holds."""


class RecentEvaluations:
    """The last few evaluation calls, which can be turned into recordings for a replay."""

    def __init__(self) -> None:
        self._calls: deque[_Evaluation] = deque(maxlen=_MAX_CALLS)
        self.clear = self._calls.clear

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, module: nn.Module, name: str, args: Any, kwargs: Any) -> None:
        room = _MAX_BYTES_PER_CALL

        def keep(leaf: Any) -> Any:
            nonlocal room
            if has_storage(leaf) and not leaf.requires_grad:
                room -= leaf.untyped_storage().nbytes()
                return leaf if room >= 0 else _Weak(leaf)
            return _Weak(leaf) if type(leaf).__weakrefoffset__ else leaf

        with unobserved():
            batch = Outline((args, kwargs), keep)
            caller = calling_line()
            own_caller = own_calling_line()
        self._calls.append(_Evaluation(module, name, batch, caller, own_caller, current_autocast()))

    def recordings(self, model_index: ModelIndex) -> list[RecordedCall]:
        """A recording of each module's last call, if that call's arguments are still alive."""
        recordings = []
        for call in {evaluation.name: evaluation for evaluation in list(self._calls)}.values():
            with suppress(ReferenceError):
                args, kwargs = call.batch.rebuild(_dereference)
                recording = replace(
                    recording_of_now(model_index, call.module),
                    module=call.name,
                    args=args,
                    kwargs=kwargs,
                    caller=call.caller,
                    own_caller=call.own_caller,
                    in_eval=list(model_index.names.values()),
                    autocast=call.autocast,
                    grad_enabled=False,
                )
                recordings.append(recording)
        return recordings


def _dereference(leaf: Any) -> Any:
    """The value behind a kept leaf. Raises ReferenceError if the value has been freed."""
    if type(leaf) is not _Weak:
        return leaf
    if (value := leaf()) is None:
        raise ReferenceError
    return value
