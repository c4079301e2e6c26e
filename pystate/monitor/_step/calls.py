"""Begins and ends each outermost call of the model: one that no other module call encloses."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pystate._common import torch_internals
from pystate._common.wrappers import is_redirection, unwrapped
from pystate._instrument.intercept import (
    Bypass,
    is_real_call,
    never_compiled,
    passes_to_the_compiler,
)
from pystate.kernels._unwrap import unobserved
from pystate.monitor._step.evaluations import Evaluation, RecentEvaluations
from pystate.monitor._step.idle import Opener
from pystate.monitor._step.kept_call import KeptCall
from pystate.monitor._step.outputs import Outputs
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step
from pystate.monitor._step.stopwatch import Activity

# An intercepted call takes more of Python's stack, so modules nested deeper are not intercepted.
_MAX_DEPTH = 16
_call_numbers = count(1)


class PassListener(Protocol):
    def after_repeat(self, step: Step, numbers: range, had_backward: bool) -> None: ...


class ValidationListener(Protocol):
    def check(self, *, has_ended: bool) -> None: ...


class StepOwner(Protocol):
    """The owner of the running step."""

    step: Step

    @property
    def passes(self) -> PassListener: ...

    @property
    def validations(self) -> ValidationListener: ...

    def before_call(self, module: nn.Module | None) -> Step:
        """Return the step that the coming call belongs to, with its `calls` ready."""

    def after_inference(self) -> None: ...

    def after_exception(self, error: BaseException) -> None: ...


class _ThreadState(threading.local):
    """What one thread is doing inside the model."""

    depth = 0
    call: tuple[Step, KeptCall] | None = None
    validating: Evaluation | KeptCall | None = None


class Calls:
    """Listens to the model's calls, keeps what a replay needs, and scans what is due."""

    def __init__(self, run: Run, loop: StepOwner, outputs: Outputs) -> None:
        self.running: tuple[Step, KeptCall] | None = None
        """The step function's call and its step, while that is running."""
        self.last_call = 0
        """The number of the model's latest call. All watches share one counter."""
        self._run, self._loop, self._outputs = run, loop, outputs
        self._thread = _ThreadState()
        self._calling_threads: set[int] = set()

    def keep_step_function(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Step, KeptCall]:
        step, inventory = self._loop.before_call(None), self._run.inventory
        assert step.calls is not None
        scope = inventory.scope_of(inventory.model_index.model)
        grad_enabled = torch.is_grad_enabled()
        with unobserved():
            call = KeptCall(function, None, scope, inventory.gpus(), None, grad_enabled)
            step.calls.keep(call, args, kwargs)
            if step.is_sampled and call.number == 1:
                self._run.forms.sample(self.last_call + 1, None, args, kwargs)
        return step, call

    @passes_to_the_compiler
    def observe(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make one intercepted call. This is the listener of all the model's modules."""
        thread = self._thread
        depth = thread.depth
        is_outermost = not (depth or self._run.is_paused)
        if is_outermost and torch_internals.get_eval_frame_callback():
            self._run.inventory.saw_compiled_caller = True
        bypass = interceptors = None
        # Ctrl-C may come between any two calls, so the thread's state is reset by plain statements.
        try:
            thread.depth = depth + 1
            if is_outermost:
                bypass = self._begin(module, args, kwargs)
            elif depth == _MAX_DEPTH:
                bypass = self._bypass_all()
            if is_outermost and thread.validating is not None:
                call = self._surveying(module, thread.validating, call)
            interceptors = bypass and bypass.begin()
            output = call(*args, **kwargs)
        except BaseException as error:
            if is_outermost:
                self._fail(error)
            raise
        finally:
            thread.depth, kept, validating = depth, thread.call, thread.validating
            if is_outermost:
                thread.call = thread.validating = None
            if interceptors:
                bypass.end(interceptors)  # type: ignore[union-attr]
        if validating is not None and is_outermost and not self._run.is_paused:
            self._after_validating(validating, output)
        if kept is None or self._run.is_paused:
            return output
        if not is_outermost:
            self._outputs.of_inner_call(*kept, module, output)
        else:
            self._outputs.of_outermost_call(*kept, module, output)
            if not self._run.inventory.optimizers and self.running is None:
                self._loop.after_inference()
        return output

    @never_compiled
    def _begin(self, module: nn.Module, args: Any, kwargs: Any) -> Bypass | None:
        """Keep an outermost call if it is watched, and return the bypass to apply during it."""
        inventory, running = self._run.inventory, self.running
        name = inventory.identify(module)
        core = module if module in inventory.names and not inventory.wrappers else unwrapped(module)
        if "forward" in vars(core) and is_redirection(vars(core)["forward"]):
            self._thread.depth = 0  # The calls that the user's step makes are outermost.
            return None
        if name is None or not is_real_call():
            return inventory.scope_of(module).bypass
        self.last_call = next(_call_numbers)
        grad_enabled = torch.is_grad_enabled()
        validation, idle = self._run.validation, self._run.idle
        is_validation = bool(inventory.optimizers and running is None) and (
            not grad_enabled or (module is idle.trained_module and not module.training)
        )
        if validation.latest is not None and (not is_validation or validation.before_call()):
            self._loop.validations.check(has_ended=not is_validation)
        if inventory.optimizers and not (grad_enabled or module.training):
            if running is None:
                step = self._loop.step
                step.evaluations = step.evaluations or RecentEvaluations()
                step.follows_validation |= step.scope is None
                added = self._thread.validating = step.evaluations.add(module, name, args, kwargs)
                self._run.forms.first_calls.setdefault((name, False, added.shape), self.last_call)
            return inventory.scope_of(module).bypass

        step, parent = running or (self._loop.before_call(module), None)
        assert step.calls is not None
        # Beginning the step has just checked the scope of the whole model.
        scope = step.scope
        if scope is None or scope.root is not module or step.saw_module or running:
            scope = inventory.scope_of(module)
        with unobserved():
            kept = KeptCall(module, name, scope, inventory.gpus(), parent, grad_enabled)
            step.calls.keep(kept, args, kwargs, parent)
            self._run.forms.first_calls.setdefault((name, grad_enabled, kept.shape), self.last_call)
            if step.is_sampled and kept.number <= 2:
                self._run.forms.sample(self.last_call, name, args, kwargs)
            if step.wants_probe:
                step.probe = kept.to_recording(inventory.model_index, step.calls.first_buffers)
                step.wants_probe = False
        if grad_enabled:
            self._run.memory.call_marks.append(torch_internals.next_autograd_sequence_nr())
        step.saw_module = True
        step.saw_wrapper |= scope.has_ddp or DistributedDataParallel._active_ddp_module is not None
        if is_validation:
            kept.is_validation, self._thread.validating = True, kept
        elif grad_enabled and inventory.optimizers:
            opener, run = step.opener, self._run
            if run.stopwatch is not None:
                run.stopwatch.mark(Activity.COMPUTING, run.step_number)
            if (run.survey.wants_training or run.timelines) and (
                opener is None or opener.module is module
            ):
                updates = run.tally.updates
                run.survey.before_training(module, args, kwargs, updates, bool(run.timelines))
            fields = module, kept.lines, module.training, kept.number, kept.reached
            call = tuple.__new__(Opener, (*fields, step.losses[-1:]))
            if opener is None:
                step.opener = call
            elif opener.module is module and (opener.lines, opener.is_training) == (
                call.lines,
                call.is_training,
            ):
                step.opener, idle.count = call, idle.count + 1
                if idle.count > idle.usual or idle.wanted_looks or step.is_sampled:
                    numbers = range(opener.number, kept.number)
                    self._loop.passes.after_repeat(step, numbers, bool(opener.reached))
        self._thread.call = step, kept

        # A bypass would hide another thread's direct calls of the modules that it covers.
        if len(self._calling_threads) < 2:
            self._calling_threads.add(threading.get_ident())
        must_see_all = step.is_sampled or len(self._calling_threads) > 1
        return scope.bypass_of_compiled if must_see_all else scope.bypass

    @never_compiled
    def _surveying(self, module: nn.Module, validating: Evaluation | KeptCall, call: Any) -> Any:
        run, lines = self._run, validating.lines
        if lines in run.survey.settled or not run.survey.is_on or torch.is_grad_enabled():
            return call
        return partial(run.survey.validate, module, lines, run.tally.updates, call)

    @never_compiled
    def _after_validating(self, call: Evaluation | KeptCall, output: Any) -> None:
        if self._run.validation.after_call(call, output, self._run.tape):
            self._loop.validations.check(has_ended=False)

    @never_compiled
    def _fail(self, error: BaseException) -> None:
        if self.running is None and is_real_call():
            self._loop.after_exception(error)
        if self._thread.call is not None:
            Step.fail(*self._thread.call)

    @never_compiled
    def _bypass_all(self) -> Bypass:
        return Bypass(self._run.inventory.names)
