"""Follows the model's calls during a step: keeps what a replay needs, and scans what is due."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.model_index import ModelIndex
from pystate._common.tracing import is_replaying
from pystate._common.wrappers import is_redirection, unwrapped
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.calls import Bypass, never_compiled, passes_to_the_compiler
from pystate.monitor._live.evaluations import RecentEvaluations
from pystate.monitor._live.intercepted_modules import InterceptedModules
from pystate.monitor._live.kept_calls import KeptCall, KeptCalls, to_recording
from pystate.monitor._live.losses import LossSource, LossValues
from pystate.monitor._live.model_calls import ModelCalls
from pystate.monitor._live.output_grads import Losses, OutputGrads
from pystate.monitor._live.outputs import (
    GradientHook,
    ReturnedLoss,
    add_gradient_hook,
    excerpt_of_output,
    float_outputs,
    gradient_anchor,
    outputs_and_losses,
)
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._live.scope import Scope
from pystate.monitor._live.step_scans import OUTPUT, OUTPUT_GRADIENT, StepScans

_call_numbers = count(1)
_NO_BYPASS = Bypass(())


class _ObserverThreadState(threading.local):
    """What one thread is doing inside the model."""

    is_inside = False  # This is true while the thread is inside an outermost call.
    scans_modules = False
    inner: KeptCall | None = None  # This is the model's call inside a step function.


class Observer:
    """Listens to the model's calls. An outermost call is one that no other module call encloses.

    `before` and `after` are called around each outermost call that is watched. `before` gets the
    module, or None for a step function, and returns whether the step is sampled. `raised` gets an
    exception that leaves a call. `in_backward` is called when backward reaches a call's output.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        training: bool,
        max_replay_bytes: float,
        before: Callable[[nn.Module | None], bool],
        after: Callable[[], None],
        raised: Callable[[BaseException], None],
        in_backward: Callable[[], None],
    ) -> None:
        self.scans = StepScans()
        self.calls = KeptCalls(max_replay_bytes)
        self.model_calls = ModelCalls(self.calls)
        self.losses = LossValues()
        self.index = InterceptedModules(model_index, self._observe)
        self.paused = self._is_detached = False
        self.step_is_open = self.saw_module = self.is_sampled = False
        self.saw_compiled_caller = False
        self.running: KeptCall | None = None
        """The step function's call, while that is running."""
        self.model_losses: Losses = []
        """The losses that the model has returned inside the running step function."""
        self.evaluations = RecentEvaluations()
        self.last_call = 0
        """The number of the model's latest call. All observers share one counter."""
        self.wants_probe = False
        self.probe: RecordedCall | None = None  # This is the step's first call of a module.
        self._model_index = model_index
        self._training = training
        self._before = before
        self._after = after
        self._raised = raised
        self._thread = _ObserverThreadState()
        self._output_grads = OutputGrads(self.calls, self.scans, in_backward)
        self._inner_output_grads = OutputGrads(self.model_calls.inner, self.scans, in_backward)
        self._step_root = model_index.model
        self._calling_threads: set[int] = set()

    @contextmanager
    def pause(self) -> Iterator[None]:
        try:
            self.paused = True
            yield
        finally:
            self.paused = self._is_detached

    def detach(self) -> None:
        self.paused = self._is_detached = True
        self.model_calls.keeps_previous = False
        self.model_calls.end_step()
        self.index.detach()
        self.evaluations.clear()
        self.clear_calls()

    def clear_calls(self) -> None:
        if self.calls:
            self.model_calls.end_step()
        self.model_calls.inner.clear()
        self.calls.clear()

    def step_scope(self) -> Scope:
        """The modules whose buffers may have changed since the last step."""
        return self.index.scope_of(
            self._step_root if self.step_is_open else self._model_index.model
        )

    def start(self, function: Callable[..., Any], args: Any, kwargs: Any) -> KeptCall:
        """Keep a call of a step function."""
        self._prepare_call(None)
        return self._keep(
            function, None, self.index.scope_of(self._model_index.model), args, kwargs
        )

    def await_outer_backward(self, call: KeptCall, result: Any) -> None:
        """Hook a step function's result if it ran no backward, since its caller may run one."""
        with unobserved():
            outputs = [] if call.saw_backward else float_outputs(result)
            self._output_grads.await_gradients(call, outputs, [], self.is_sampled)

    def finish_step(self, *, keep_calls: bool) -> None:
        """End the step. With `keep_calls`, its calls stay replayable until the next step begins."""
        self.step_is_open = self.saw_module = False
        self.evaluations.clear()
        if not keep_calls:
            self.clear_calls()

    @passes_to_the_compiler
    def _observe(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make one intercepted call. This is the listener of all the model's modules."""
        thread = self._thread
        if thread.is_inside or self.paused:
            output = call(*args, **kwargs)
            if thread.scans_modules:
                self._scan_module(self.index.names.get(module), output)
            return output

        # Ctrl-C may come between any two calls, so the flags are reset by plain statements.
        kept = interceptors = None
        if torch_internals.get_eval_frame_callback():
            self.saw_compiled_caller = True
        try:
            thread.is_inside = True
            kept, name, bypass = self._enter(module, args, kwargs)
            interceptors = bypass.begin()
            output = call(*args, **kwargs)
        except BaseException as error:
            if self.running is None and _is_real_call():
                self._raised(error)
            # A replay of the failed call would raise too, and hide the later calls.
            if kept is not None and kept is not self.running:
                self.calls.discard(kept)
            if thread.inner is not None:
                self.model_calls.inner.discard(thread.inner)
            raise
        finally:
            thread.is_inside = thread.scans_modules = False
            if interceptors:
                bypass.end(interceptors)
        if kept is not None and not self.paused:
            self._leave(kept, name, output)
        return output

    @never_compiled
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Begin an outermost call.

        Returns the kept call (None if the call is not watched), the module's name, and the bypass
        to apply during the call.
        """
        name = self.index.identify(module)
        kept = self.running
        self._thread.inner = None
        if is_redirection(vars(unwrapped(module)).get("forward")):
            self._thread.is_inside = False  # The calls that the user's step makes are outermost.
            return None, name, _NO_BYPASS
        evaluating = self._training and not (torch.is_grad_enabled() or module.training)
        if name is None or not _is_real_call():
            return None, name, self.index.scope_of(module).bypass
        self.last_call = next(_call_numbers)
        if kept is None and evaluating:
            self.evaluations.add(module, name, args, kwargs)
            return None, name, self.index.scope_of(module).bypass
        self.index.stop_awaiting_wrappers()
        if kept is None:
            self._prepare_call(module)
        scope = self.index.scope_of(module)
        if kept is None:
            kept = self._keep(module, name, scope, args, kwargs)
        elif not evaluating:
            self._thread.inner = self.model_calls.keep_inner(
                kept, module, name, (args, kwargs), scope, self.index.devices()
            )
        if self.wants_probe:
            self._keep_probe(module, name, scope, args, kwargs)
        self.saw_module = True
        self._thread.scans_modules = self.is_sampled
        # A bypass would hide another thread's direct calls of the modules that it covers.
        if len(self._calling_threads) < 2:
            self._calling_threads.add(threading.get_ident())
        must_see_all = self.is_sampled or len(self._calling_threads) > 1
        return kept, name, scope.bypass_of_compiled if must_see_all else scope.bypass

    def _prepare_call(self, module: nn.Module | None) -> None:
        self.evaluations.clear()
        self.is_sampled = self._before(module)
        if self.is_sampled and not self.step_is_open:
            self.index.refresh_thoroughly()

    def _keep(
        self, function: Any, name: str | None, scope: Scope, args: Any, kwargs: Any
    ) -> KeptCall:
        """Keep an outermost call, and begin a step if none is open."""
        buffers = None
        if not (self.step_is_open and self.calls):
            # In inference each call is a step, which must not pay for the rest of the model.
            self._step_root = self._model_index.model if self._training and name else scope.root
            is_step_root = self._step_root is scope.root
            self.clear_calls()
            self.calls.begin_step(scope if is_step_root else self.index.scope_of(self._step_root))
            self.step_is_open = True
            buffers = self.calls.first_buffers
        devices = self.index.devices()
        kept = self.calls.keep(function, name, (args, kwargs), scope, devices, buffers)
        self.calls.add(kept)
        if self.model_calls.inner:
            self.model_calls.fit_budget()
        return kept

    def _keep_probe(
        self, module: nn.Module, name: str, scope: Scope, args: Any, kwargs: Any
    ) -> None:
        """Record this call for the eager probe of a compiled model."""
        kept = self.calls.keep(module, name, (args, kwargs), scope, self.index.devices())
        with unobserved():
            self.probe = to_recording(kept, self._model_index, self.calls.first_buffers)
        self.wants_probe = False

    @never_compiled
    def _leave(self, kept: KeptCall, name: str, output: Any) -> None:
        """End an outermost call: scan its results, and hook them for their gradients."""
        with unobserved():
            tensors, scalars = outputs_and_losses(output)
            losses = [(ReturnedLoss(kept, scalar is scalars[0]), scalar) for scalar in scalars]
            if self.is_sampled:
                self._scan_module(name, output)
            if not self._training:
                self.scans.add_each("output", [("", tensor) for tensor in tensors])
            else:
                self._record_result(kept, tensors, losses)
            if kept is self.running:
                self.model_losses += [(key, loss.detach().clone()) for key, loss in losses]
                self._output_grads.await_backward(kept, tensors, losses)
                return
            if self._training:
                self.scans.add_each("loss", losses)
                self._output_grads.await_gradients(kept, tensors, losses, self.is_sampled)
        self._after()

    def _record_result(self, kept: KeptCall, tensors: list[Tensor], losses: Losses) -> None:
        """Record the loss and an excerpt of the output, and hook an inner call's outputs."""
        call = self._thread.inner if kept is self.running else kept
        if losses:
            returned, first_loss = losses[0]
            self.losses.add(LossSource.MODEL, first_loss, returned)
        if call is not None:
            call.excerpt = excerpt_of_output(tensors, [loss for _, loss in losses])
        if call is not None and call is not kept:
            self._inner_output_grads.await_gradients(call, tensors, losses, self.is_sampled)

    @never_compiled
    def _scan_module(self, name: str | None, output: Any) -> None:
        """Scan a module's outputs and, in training, hook them to scan their gradients."""
        if name is None or self.paused:
            return
        with torch_internals.DisableTorchFunction():
            for tensor in (output,) if type(output) is Tensor else float_outputs(output):
                if (dtype := tensor.dtype).is_floating_point or dtype.is_complex:
                    self.scans.add(OUTPUT, name, tensor)
                    if self._training and (anchor := gradient_anchor(tensor)) is not None:
                        add_gradient_hook(anchor, GradientHook(self._scan_gradient, name))

    def _scan_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self.paused:
            self.scans.add(OUTPUT_GRADIENT, name, gradient)


@never_compiled
def _is_real_call() -> bool:
    """Whether the current call is not traced, replayed or recomputed by checkpointing."""
    is_replayed = torch_internals.count_dispatch_modes() and is_replaying()
    return torch_internals.current_graph_task_id() == -1 and not (is_replayed or is_traced())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured: no kernel runs now, and no Python will run later."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_traced() -> bool:
    """Whether the tensors of a call that is made now would not hold a step's values."""
    return bool(
        torch_internals.are_transforms_active()
        or torch.jit.is_tracing()
        or is_capturing()
        or torch_internals.get_dispatch_mode(torch_internals.PROXY_MODE)
        or torch_internals.get_dispatch_mode(torch_internals.FAKE_MODE)
    )
