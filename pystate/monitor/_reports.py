"""Takes in what the user's code reports: a step function to run, or a loss to check."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._instrument.copies import is_inexact
from pystate._instrument.intercept import is_capturing, reporting_backward
from pystate.kernels._frames import calling_lines
from pystate.kernels._unwrap import unobserved
from pystate.monitor._faults.investigate import Investigator
from pystate.monitor._records.outputs import returned_losses
from pystate.monitor._step.calls import Calls, StepOwner
from pystate.monitor._step.kept_call import KeptCall
from pystate.monitor._step.losses import LossSource
from pystate.monitor._step.outputs import Outputs
from pystate.monitor._step.run import Run

T = TypeVar("T")


class ReportListener(StepOwner, Protocol):
    optimizer_count: int

    def after_checked_inference(self) -> None: ...

    def after_late_loss(self) -> None: ...


class Reports:
    """Adds their losses to the running step, and tells the loop when one of them ends it."""

    def __init__(
        self,
        run: Run,
        loop: ReportListener,
        calls: Calls,
        outputs: Outputs,
        investigator: Investigator,
    ) -> None:
        self._run, self._loop, self._calls, self._outputs = run, loop, calls, outputs
        self._investigator = investigator

    def run_step(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Call a step function, keep the call for a replay, and record the loss that it returns."""
        run, calls = self._run, self._calls
        if run.is_paused or calls.running is not None or is_capturing():
            return function(*args, **kwargs)

        step, call = running = calls.keep_step_function(function, args, kwargs)
        faults_before, earlier_losses = self._investigator.faults, set(map(id, step.losses))
        # The ranks are polled before the function returns its loss.
        is_polled_inside = run.meeting is not None and not run.meeting.is_at_update
        try:
            calls.running = running
            with (
                reporting_backward(self._before_inner_backward)
                if is_polled_inside
                else nullcontext()
            ):
                result = function(*args, **kwargs)
        except BaseException as error:
            self._loop.after_exception(error)
            step.fail(call)
            raise
        finally:
            calls.running = None

        has_stepped = self._loop.step is not step
        is_checked = has_stepped and any(watched.sees_loss for watched in run.inventory.optimizers)
        if self._investigator.faults != faults_before or run.is_paused or is_checked:
            return result
        if losses := returned_losses(result):  # The function may have repaired the model's loss.
            step.losses = [
                one
                for one in step.losses
                if one.source is not LossSource.MODEL or id(one) in earlier_losses
            ]
        counted = [
            loss
            for loss in losses
            if self._loop.optimizer_count or isinstance(loss, float) or not loss.ndim
        ]
        self.add_losses(counted, LossSource.STEP_FUNCTION)
        if has_stepped and self._loop.step.scope is None:
            self._loop.after_late_loss()
        elif not self._loop.optimizer_count:
            self._loop.after_inference()
        elif not call.reached:
            self._outputs.of_outermost_call(step, call, None, result)
        return result

    def check(self, loss: Any) -> None:
        if self._run.is_paused or is_capturing():
            return
        if self._is_of_validation(loss):
            return self.check_in_validation(loss)
        self.add_losses([loss], LossSource.CHECKED)
        if self._calls.running is None:
            self._loop.step.loss_line = calling_lines()[0]
            if not self._loop.optimizer_count:
                self._loop.after_checked_inference()

    def check_in_validation(self, loss: Any) -> None:
        """Anything but a floating-point loss that follows a validation call is passed over."""
        run = self._run
        is_loss = is_inexact(loss) or isinstance(loss, float)
        is_due = is_loss and run.validation.latest is not None and not run.is_paused
        if is_due and run.validation.add_loss(torch.as_tensor(loss)):
            self._loop.validations.check(has_ended=False)

    def _is_of_validation(self, loss: Any) -> bool:
        """Whether the last call was in eval mode, and no update can come from this loss."""
        call = self._run.validation.latest
        if isinstance(call, KeptCall):
            return not call.modes[0] and (call.grad_enabled or not torch.is_grad_enabled())
        with unobserved():
            has_graph = isinstance(loss, Tensor) and loss.requires_grad
        is_in_step = torch.is_grad_enabled() and self._loop.step.opener is not None
        return call is not None and not (has_graph or is_in_step)

    def _before_inner_backward(self, losses: list[Tensor]) -> None:
        if not self._run.is_paused and torch_internals.current_graph_task_id() == -1:
            with unobserved():
                for loss in filter(is_inexact, losses):
                    self._loop.step.add_loss(loss, LossSource.STEP_BACKWARD)

    def add_losses(self, losses: list[Any], source: LossSource) -> None:
        step = self._loop.step
        is_of_pass = source in (LossSource.CHECKED, LossSource.STEP_FUNCTION)
        reached = step.opener.reached if step.opener and is_of_pass else None
        for loss in losses:
            with unobserved():
                step.add_loss(loss, source, loss is losses[0], None, -1, 1, reached)
            if self._run.tape is not None:
                self._run.tape.add_loss(loss)
