"""Records a tape while a step is replayed, so that an incident can be saved without the code.

Another process will have only the model's modules. So the calls inside any other module are
recorded one by one, and that module's weights are saved like a batch.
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
from pystate._common.wrappers import input_device_of, wrapped_by
from pystate._instrument.autocast import current_autocast
from pystate._instrument.intercept import never_compiled
from pystate.kernels._tape import link
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._records.relocation import as_placed_by
from pystate.monitor._tape import boundaries
from pystate.monitor._tape.entries import ExternalValue, TapeEntry, results_in
from pystate.monitor._tape.functions import Effect, traits_of
from pystate.monitor._tape.portable import NotPortable, to_data
from pystate.monitor._tape.recorder import TapeRecorder, this_thread
from pystate.monitor._tape.registry import TensorRegistry

# For a larger module outside the model, such as a teacher, only the results are saved.
_MAX_INLINED_BYTES = 16 << 20


class _CopyingRegistry(TensorRegistry):
    """Copies each external value at once, including the parameters that are not the model's."""

    def __init__(self, max_bytes: float, blame: BlameTracer, originals: dict[int, Any]) -> None:
        super().__init__(max_bytes)
        self._origin_tracker = blame.origin_tracker
        self._originals = originals

    def _keep_object(self, value: Any, entry: TapeEntry) -> Any:
        if (
            not isinstance(value, nn.Parameter)
            or self._origin_tracker.source_of(value)[0] == "weight"
        ):
            return value
        external = self._hold(value.detach())
        external.requires_grad = value.requires_grad
        link(self, value, external, self._on_release)
        entry.sources.append(external)
        return external

    def _hold(self, value: Any) -> ExternalValue:
        external = super()._hold(value)
        if (source := self._origin_tracker.source_of(value))[0] != "other":
            external.source = source
        if id(value) in self._originals:  # The incident holds the batch anyway.
            external.values = self._originals[id(value)]
            external.is_copy = True
        self._copy_if_it_fits(external)
        return external


class Transcriber(TapeRecorder):
    """Records a tape that calls only the model's modules and torch's operations.

    `originals` maps the id of each copy that the replay uses to the tensor in the saved batch.
    """

    def __init__(
        self,
        blame: BlameTracer,
        model_index: ModelIndex,
        max_bytes: float,
        originals: dict[int, Any],
    ) -> None:
        super().__init__(_CopyingRegistry(max_bytes, blame, originals))
        self._blame = blame
        self._model_index = model_index
        self._module_ids = set(map(id, model_index.names))

    @contextmanager
    def writing(self) -> Iterator[None]:
        previous = this_thread.recorder
        this_thread.recorder = self
        try:
            with boundaries.intercepting_eager_calls():
                self.activate()
                yield
        finally:
            self.deactivate()
            this_thread.recorder = previous

    def finish(self, returned: Any, suspects: list[Any], losses: list[Any]) -> dict[str, Any] | str:
        """Returns the tape as plain data, or the reason why it cannot be saved."""
        try:
            with unobserved():
                self.losses = list(filter(None, map(self.registry.result_for, losses)))
            return to_data(self.cut(returned, suspects, has_raised=True), self._model_index)
        except NotPortable as reason:
            return str(reason)

    @never_compiled
    def records_inside(self, callee: Any, args: Any, kwargs: Any) -> bool:
        if not isinstance(callee, nn.Module):
            return isinstance(callee, boundaries.CompiledFunction)
        if self._replicated_by(callee) is not None:
            return False
        if id(callee) in self._module_ids:
            return wrapped_by(callee) is not None or not _runs_its_own_forward(callee)
        with torch_internals.DisableTorchFunction():
            weights = list(callee.parameters())
            inputs = [*weights, *tensors_in((args, kwargs))]
            nbytes = sum(weight.numel() * weight.element_size() for weight in weights)
            return (
                (nbytes <= _MAX_INLINED_BYTES and not _may_take_the_fast_path(callee))
                or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs))
                or not self._module_ids.isdisjoint(map(id, callee.modules()))
            )

    def begin_call(self, callee: Any, call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if input_device_of(callee) is not None:
            self.activate()  # The moves must be on the tape.
            try:
                args, kwargs = as_placed_by(callee, (args, kwargs))
            finally:
                self.deactivate()
        if (replicated := self._replicated_by(callee)) is not None:
            # Its threads cannot be recorded, so it is saved as one call of the module inside.
            call, entry = super().begin_call(replicated, call, args, kwargs)
            if entry is not None:
                self.add_root(entry)
            return (call if entry is None else _recording_casts(entry, call)), entry
        if isinstance(callee, nn.Module) and id(callee) not in self._module_ids:
            return call, None  # Without an entry, its results count as external values.
        call, entry = super().begin_call(callee, call, args, kwargs)
        if entry is not None and isinstance(callee, nn.Module) and callee.training:
            self.add_root(entry)  # It may change buffers, although no loss depends on it.
        if entry is not None and entry.forward is not None:
            call = _recording_casts(entry, call)
        return call, entry

    def _replicated_by(self, callee: Any) -> nn.Module | None:
        """The module of the model that `callee` runs on several GPUs, if it is a DataParallel."""
        is_parallel = isinstance(callee, nn.DataParallel) and bool(callee.device_ids)
        return callee.module if is_parallel and id(callee.module) in self._module_ids else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Every entry is made in Python here, since its position comes from the replay."""
        if traits_of(func).effect is Effect.NONE:
            return func(*args, **kwargs or {})
        return self.record(func, args, kwargs)

    def _new_entry(self, func: Any, args: Any, kwargs: Any, state: dict[str, Any]) -> TapeEntry:
        entry = super()._new_entry(func, args, kwargs, state)
        entry.module, entry.line, entry.own_line = self._blame.position()
        return entry


def _may_take_the_fast_path(module: nn.Module) -> bool:
    """Under a function mode, torch's attention leaves its fast path and gives other results."""
    return any(
        isinstance(inner, nn.MultiheadAttention) and not inner.training
        for inner in module.modules()
    )


def _runs_its_own_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is that of its class, apart from any decorators."""
    class_forward = inspect.unwrap(type(module).forward)
    forward = inspect.unwrap(vars(module).get("forward", class_forward))
    return getattr(forward, "__func__", forward) is class_forward


def _recording_casts(entry: TapeEntry, call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `call`, so that it records the autocast state and the results' dtypes in `entry`.

    accelerate wraps a forward in autocast, and casts its results. The model in another process will
    not have that wrapper.
    """

    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        with _AutocastProbe(entry):
            result = call(*args, **kwargs)
        with unobserved():
            entry.dtypes = [
                (path, value.dtype)
                for path, value in results_in(result)
                if isinstance(value, Tensor)
            ]
        return result

    return call_and_record


class _AutocastProbe(TorchFunctionMode):
    """Stores in the entry the autocast state under which the call's first operation runs."""

    def __init__(self, entry: TapeEntry) -> None:
        super().__init__()
        self._entry: TapeEntry | None = entry

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        autocast = current_autocast()
        result = func(*args, **kwargs or {})
        if self._entry is not None and isinstance(result, Tensor):
            self._entry.autocast = autocast
            self._entry = None
        return result
