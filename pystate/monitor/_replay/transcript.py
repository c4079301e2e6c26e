"""Writes a tape while a step is replayed, so that an incident can be saved without the code.

Only the model's modules will be there in another process. So the calls inside any other module
are noted one by one, and its weights are held like a batch.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pystate._common import torch_internals
from pystate._common.model_index import ModelIndex
from pystate._common.nested import tensors_in
from pystate._common.wrappers import wrapped_by
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._live.recording import current_autocast
from pystate.monitor._tape import boundaries
from pystate.monitor._tape.entries import ExternalValue, TapeEntry, results_in
from pystate.monitor._tape.portable import NotPortable, to_data
from pystate.monitor._tape.recorder import TapeRecorder, this_thread
from pystate.monitor._tape.registry import TensorRegistry

# Of a larger module outside the model, such as a teacher, only the results are held.
_LARGEST_OPENED_BYTES = 16 << 20


class _CopyingRegistry(TensorRegistry):
    def __init__(self, max_bytes: float, blame: BlameTracer, originals: dict[int, Any]) -> None:
        super().__init__(max_bytes)
        self._origin_tracker, self._originals = blame.origin_tracker, originals

    def _keep_object(self, value: Any, entry: TapeEntry) -> Any:
        if (
            not isinstance(value, nn.Parameter)
            or self._origin_tracker.source_of(value)[0] == "weight"
        ):
            return value
        held = self._hold(value.detach())
        held.requires_grad = value.requires_grad
        self._set(value, held)
        entry.sources.append(held)
        return held

    def _hold(self, value: Any) -> ExternalValue:
        held = super()._hold(value)
        if (source := self._origin_tracker.source_of(value))[0] != "other":
            held.source = source
        if id(value) in self._originals:  # The incident holds the batch anyway.
            held.values, held.is_copy = self._originals[id(value)], True
        self._copy(held)
        return held


class Transcriber(TapeRecorder):
    """`originals` has the saved batch's tensors, by the ids of the copies that the replay uses."""

    def __init__(
        self,
        blame: BlameTracer,
        model_index: ModelIndex,
        max_bytes: float,
        originals: dict[int, Any],
    ) -> None:
        super().__init__(_CopyingRegistry(max_bytes, blame, originals))
        self._blame, self._model_index, self._own = (
            blame,
            model_index,
            set(map(id, model_index.names)),
        )

    @contextmanager
    def writing(self) -> Iterator[None]:
        before, this_thread.recorder = this_thread.recorder, self
        try:
            with boundaries.eager_calls:
                self.put_on()
                yield
        finally:
            self.take_off()
            this_thread.recorder = before

    def finish(self, returned: Any, suspects: list[Any], losses: list[Any]) -> dict[str, Any] | str:
        """The tape as plain data, or the reason why it cannot be saved."""
        try:
            with unobserved():
                self.losses = list(filter(None, map(self.registry.result_for, losses)))
            return to_data(self.cut(returned, suspects, has_raised=True), self._model_index)
        except NotPortable as reason:
            return str(reason)

    def opens(self, callee: Any, arguments: Any) -> bool:
        if not isinstance(callee, nn.Module):
            return isinstance(callee, boundaries.CompiledFunction)
        if id(callee) in self._own:
            return wrapped_by(callee) is not None or not _runs_its_own_forward(callee)
        with torch_internals.DisableTorchFunction():
            weights = list(callee.parameters())
            inputs = [*weights, *tensors_in(arguments)]
            nbytes = sum(one.numel() * one.element_size() for one in weights)
            return (
                (nbytes <= _LARGEST_OPENED_BYTES and not _may_take_the_fast_path(callee))
                or (torch.is_grad_enabled() and any(one.requires_grad for one in inputs))
                or not self._own.isdisjoint(map(id, callee.modules()))
            )

    def begin_call(self, callee: Any, call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if isinstance(callee, nn.Module) and id(callee) not in self._own:
            return call, None
        call, entry = super().begin_call(callee, call, args, kwargs)
        if entry is not None and isinstance(callee, nn.Module) and callee.training:
            self.add_root(entry)  # It may change buffers, although no loss depends on it.
        if entry is not None and entry.forward is not None:
            call = _noting_the_wrapper(entry, call)
        return call, entry

    def _position(self) -> dict[str, Any]:
        return dict(zip(("module", "line", "own_line"), self._blame.position(), strict=True))


def _may_take_the_fast_path(module: nn.Module) -> bool:
    """Under a function mode, torch's attention would leave it, and give other results."""
    return any(isinstance(x, nn.MultiheadAttention) and not x.training for x in module.modules())


def _runs_its_own_forward(module: nn.Module) -> bool:
    own = inspect.unwrap(type(module).forward)
    forward = inspect.unwrap(vars(module).get("forward", own))
    return getattr(forward, "__func__", forward) is own


def _noting_the_wrapper(entry: TapeEntry, call: Callable[..., Any]) -> Callable[..., Any]:
    """accelerate wraps a forward in autocast, and casts its results. A new model has no wrapper."""

    def noting(*args: Any, **kwargs: Any) -> Any:
        with _AutocastProbe(entry):
            result = call(*args, **kwargs)
        with unobserved():
            entry.dtypes = [(n, x.dtype) for n, x in results_in(result) if isinstance(x, Tensor)]
        return result

    return noting


class _AutocastProbe(TorchFunctionMode):
    """Gives the entry the autocast of its first operation."""

    def __init__(self, entry: TapeEntry) -> None:
        super().__init__()
        self._entry: TapeEntry | None = entry

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        autocast, result = current_autocast(), func(*args, **kwargs or {})
        if self._entry is not None and isinstance(result, Tensor):
            self._entry.autocast, self._entry = autocast, None
        return result
