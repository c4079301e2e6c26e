"""Follows the model's calls during a step: keeps what a replay needs, and scans what is due."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from pystate._common.anatomy import Anatomy, unwrapped, wrapped_by
from pystate._common.distributed import is_dtensor
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.calls import Interception, never_compiled, passes_to_the_compiler
from pystate.monitor._live.kept_calls import KeptCall, KeptCalls, to_recording
from pystate.monitor._live.outputs import (
    GradientHook,
    add_gradient_hook,
    float_outputs,
    gradient_anchor,
    outputs_and_losses,
    seed_anchors,
)
from pystate.monitor._live.recording import Recording
from pystate.monitor._live.scope import Devices, Scope
from pystate.monitor._live.step_scans import OUTPUT, OUTPUT_GRADIENT, StepScans
from pystate.monitor._live.wrappers import report_existing_wrappers, report_new_wrappers

_SEED_SAMPLE = 1 << 16  # So many elements are read of a large gradient that a loss accounts for.


class _Thread(threading.local):
    is_inside = False  # It is inside an outermost call.
    scans_modules = False


class Observer:
    """`before` and `after` are called around each outermost call that counts.

    `before` returns whether the step is sampled.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        training: bool,
        max_replay_bytes: float,
        before: Callable[[], bool],
        after: Callable[[], None],
    ) -> None:
        self.scans, self.calls = StepScans(), KeptCalls(max_replay_bytes)
        self.wrappers: set[nn.Module] = set()
        """DDP or torch.compile around the model or its parts, once they have been called."""
        self.paused = False
        self.step_is_open = self.saw_module = self.is_sampled = False
        self.running: KeptCall | None = None  # This is the step function's, while it runs.
        self.model_losses: list[Tensor] = []  # These are from the calls inside it.
        self.wants_probe = False
        self.probe: Recording | None = None  # This is the step's first call of a module.
        self._anatomy, self._training = anatomy, training
        self._before, self._after = before, after
        self._thread = _Thread()
        self._interception = Interception(self._observe)
        self._outer_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._new_wrappers: RemovableHandle | None = None
        self._has_searched = True  # No call has been seen since the last search for wrappers.

    def attach(self) -> None:
        report_existing_wrappers(self._adopt)
        self._new_wrappers = report_new_wrappers(self._adopt)
        self._index()

    def detach(self) -> None:
        self.paused = True
        self._stop_awaiting_wrappers()
        for module in self._interception.modules():
            self._interception.remove(module)
        self.calls.clear()
        self.calls.buffer_saver.forget()

    def refresh(self) -> None:
        """Follow any change to the model, in a step in which no call was seen."""
        self.step_scope = self._scope_of(self._anatomy.model)

    def search_for_wrappers(self) -> None:
        """An update without any call may mean that the model has been compiled in mid-run."""
        self._stop_awaiting_wrappers()
        if not self._has_searched:
            self._has_searched = True
            report_existing_wrappers(self._adopt)

    def start(self, function: Callable[..., Any], args: Any, kwargs: Any) -> KeptCall:
        """Keep a call of a step function."""
        self.is_sampled = self._before()
        return self._keep(function, None, self._scope_of(self._anatomy.model), args, kwargs)

    def finish_step(self, *, keep_calls: bool) -> None:
        """With `keep_calls`, they can still be replayed until the next call begins a step."""
        self.step_is_open = self.saw_module = False
        if not keep_calls:
            self.calls.clear()

    def measure_seeds(self, scans: dict[Any, Any]) -> None:
        """Give the calls the magnitudes of the gradients that were too large to keep."""
        for (call, index), found in scans.items():
            if isinstance(call.seeds.get(index), float):
                call.seeds[index] = float(found.abs_max)

    def _index(self) -> None:
        self._anatomy.refresh()
        self._names = dict(self._anatomy.names)
        for module in self._interception.modules():
            if module not in self._names and module not in self._outer_wrappers:
                self._interception.remove(module)
        for module in self._names:
            self._interception.add(module)
        self.step_scope = Scope(self._anatomy.model, self._names)
        """The modules whose buffers the step could have changed."""
        self._scopes = {self._anatomy.model: self.step_scope}
        self._devices = Devices(self._anatomy)

    def _adopt(self, wrapper: nn.Module, inner: nn.Module) -> None:
        core = unwrapped(inner)
        if any(core is module for module in self._anatomy.names):
            self._outer_wrappers.add(wrapper)
            self._interception.add(wrapper)

    def _stop_awaiting_wrappers(self) -> None:
        if self._new_wrappers is not None:
            self._new_wrappers.remove()
            self._new_wrappers = None

    def _scope_of(self, module: nn.Module) -> Scope:
        if (scope := self._scopes.get(module)) is not None and not scope.is_current():
            self._index()
        if module not in self._scopes:
            self._scopes[module] = Scope(module, self._names)
        return self._scopes[module]

    def _name_of(self, module: nn.Module) -> str | None:
        """A wrapper that is not part of the model goes by the name of what it wraps."""
        inner: nn.Module | None = module
        while inner is not None and inner not in self._names:
            self.wrappers.add(inner)
            inner = wrapped_by(inner)
        return None if inner is None else self._names[inner]

    @passes_to_the_compiler
    def _observe(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if thread.is_inside or self.paused:
            output = call(*args, **kwargs)
            if thread.scans_modules:
                self._scan_module(self._names.get(module), output)
            return output

        # Ctrl-C may come between any two calls, so the flags are reset by plain statements.
        kept = taken_off = None
        try:
            thread.is_inside = True
            kept, name, bypass = self._enter(module, args, kwargs)
            taken_off = bypass.begin()
            output = call(*args, **kwargs)
        except BaseException:
            # Its replay would raise too, and hide the later calls.
            if kept is not None and kept is not self.running:
                self.calls.discard(kept)
            raise
        finally:
            thread.is_inside = thread.scans_modules = False
            if taken_off:
                bypass.end(taken_off)
        if kept is not None and not self.paused:
            self._leave(kept, name, output)
        return output

    @never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Returns the kept call (None if it is passed over), the module's name and its bypass."""
        self._stop_awaiting_wrappers()
        # A DDP that was made in mid-run is not intercepted, but it is still known by this.
        ddp = DistributedDataParallel._active_ddp_module
        if ddp is not None and ddp._modules.get("module") is module:
            self.wrappers.add(ddp)
        name, kept = self._name_of(module), self.running
        evaluating = self._training and not (torch.is_grad_enabled() or module.training)
        if name is None or _is_recomputed_or_traced() or (kept is None and evaluating):
            return None, name, self._scope_of(module).bypass
        if kept is None:
            self.is_sampled = self._before()
        scope = self._scope_of(module)
        if kept is None:
            kept = self._keep(module, name, scope, args, kwargs)
        if self.wants_probe:
            self._keep_probe(module, name, scope, args, kwargs)
        self.saw_module, self._has_searched = True, False
        self._thread.scans_modules = self.is_sampled
        return kept, name, scope.bypass_when_sampled if self.is_sampled else scope.bypass

    def _keep(
        self, function: Any, name: str | None, scope: Scope, args: Any, kwargs: Any
    ) -> KeptCall:
        buffers = None
        if not (self.step_is_open and self.calls):
            if self.is_sampled and self._anatomy.refresh():  # Such as a whole table replaced.
                self._index()
            # In inference each call is a step, which must not pay for the rest of the model.
            is_all = not self._training or name == "" or name is None
            self.step_scope = scope if is_all else self._scope_of(self._anatomy.model)
            self.calls.begin_step(self.step_scope)
            self.step_is_open, buffers = True, self.calls.first_buffers
        devices = self._devices.current()
        kept = self.calls.keep(function, name, (args, kwargs), scope, devices, buffers)
        self.calls.add(kept)
        return kept

    def _keep_probe(
        self, module: nn.Module, name: str, scope: Scope, args: Any, kwargs: Any
    ) -> None:
        kept = self.calls.keep(module, name, (args, kwargs), scope, self._devices.current())
        assert kept.inputs is not None
        with unobserved():
            self.probe = to_recording(kept, self._anatomy, kept.inputs.buffers.by_name)
        self.wants_probe = False

    @never_compiled
    def _leave(self, kept: KeptCall, name: str, output: Any) -> None:
        with unobserved():
            tensors, losses = outputs_and_losses(output)
            if self.is_sampled:
                self._scan_module(name, output)
            if not self._training:
                self.scans.add_each("output", [("", one) for one in tensors])
            if kept is self.running:
                self.model_losses += [loss.detach().clone() for loss in losses]
                for anchor in seed_anchors(tensors):
                    add_gradient_hook(anchor, GradientHook(self._note_backward, kept))
                return
            if self._training:
                self._await_seeds(kept, tensors, losses)
        self._after()

    def _await_seeds(self, kept: KeptCall, tensors: list[Tensor], losses: list[Tensor]) -> None:
        hook, loss_anchors = None, set()
        for loss in losses:
            self.scans.add("loss", "", loss)
            loss_anchors.add(id(gradient_anchor(loss)))
        for index, anchor in enumerate(seed_anchors(tensors)):
            hook = GradientHook(self._keep_seed, kept, index, id(anchor) in loss_anchors)
            add_gradient_hook(anchor, hook)
        self.calls.expect_backward(kept, hook)

    @never_compiled
    def _scan_module(self, name: str | None, output: Any) -> None:
        if name is None or self.paused:
            return
        with DisableTorchFunction():
            for tensor in (output,) if type(output) is Tensor else float_outputs(output):
                if (dtype := tensor.dtype).is_floating_point or dtype.is_complex:
                    self.scans.add(OUTPUT, name, tensor)
                    if self._training and (anchor := gradient_anchor(tensor)) is not None:
                        add_gradient_hook(anchor, GradientHook(self._scan_gradient, name))

    def _scan_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self.paused:
            self.scans.add(OUTPUT_GRADIENT, name, gradient)

    def _note_backward(self, kept: KeptCall, _: object = None) -> None:
        if self.paused:
            return
        kept.saw_backward = True
        self.calls.saw_backward |= kept in self.calls

    def _keep_seed(
        self, kept: KeptCall, index: int, is_loss: bool, gradient: Tensor | None
    ) -> None:
        if gradient is None or self.paused or _is_batched(gradient):
            return
        self._note_backward(kept)
        kept.loss_got_gradient |= is_loss
        if kept not in self.calls or self.calls.keep_seed(kept, index, gradient):
            return
        kept.seeds[index] = 0.0  # The magnitude takes its place once the scan is read.
        with unobserved():
            # The replay makes this gradient again from the model's own loss. Reading all of it,
            # as for logits, could cost as much as all the parameters' gradients together.
            can_sample = has_memory(gradient) and gradient.is_contiguous()
            if kept.loss_got_gradient and not self.is_sampled and can_sample:
                gradient = gradient.detach().view(-1)[:: gradient.numel() // _SEED_SAMPLE | 1]
            self.scans.add("seed", (kept, index), gradient)


def _is_recomputed_or_traced() -> bool:
    """Such a call is a checkpoint in backward, or its tensors do not hold a step's values."""
    keys = torch._C._TorchDispatchModeKey
    return bool(
        torch._C._current_graph_task_id() != -1
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(keys.PROXY)
        or torch._C._get_dispatch_mode(keys.FAKE)
    )


def _is_batched(gradient: Tensor) -> bool:
    """As for a Jacobian. It is no step's gradient, and cannot be used outside its vmap."""
    functorch = torch._C._functorch
    return not is_dtensor(gradient) and bool(
        functorch.is_legacy_batchedtensor(gradient)
        or functorch.is_functorch_wrapped_tensor(gradient)
    )
