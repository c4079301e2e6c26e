"""Shows the checks what is not finite in a validation pass, of the model or of a copy."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from pystate.monitor._checks.check import Event, View
from pystate.monitor._checks.runner import Checks
from pystate.monitor._step.run import Run
from pystate.monitor._step.validation import CallOfCopy

T = TypeVar("T")
_MANY_CALLS = 16


class ValidationReview:
    """`owner` holds the running `step`."""

    def __init__(self, run: Run, owner: Any, checks: Checks) -> None:
        self._run, self._owner, self._checks = run, owner, checks

    def check(self, *, has_ended: bool) -> None:
        run = self._run
        results = run.validation.take_nonfinite()
        if has_ended and run.validation.latest is not None:
            if not run.tally.updates:
                run.validation.has_come_first = run.validation.calls_by_rows.total() >= _MANY_CALLS
            run.validation.end(run.tape)
        if results:
            self._checks.look(View(run, Event.VALIDATION, step=self._owner.step, results=results))

    def validating_a_copy(self, module: nn.Module, call: Callable[..., T]) -> Callable[..., T]:
        """Wrap an evaluation of a module that may be a copy of the model, such as an EMA."""
        run = self._run
        if run.is_paused or self._owner.step.opener is not None:
            return call

        def validate(*args: Any, **kwargs: Any) -> T:
            if run.validation.before_call():
                self.check(has_ended=False)
            output = call(*args, **kwargs)
            if run.validation.after_call(CallOfCopy(module), output, run.tape):
                self.check(has_ended=False)
            return output

        return validate
