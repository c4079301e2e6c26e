"""Looks into the forward passes that lead to no update, which the script may have dropped."""

import sys

from pystate.kernels._unwrap import unobserved
from pystate.monitor._checks.check import Event, View
from pystate.monitor._checks.runner import Checks
from pystate.monitor._step.clearing import clearing_since_backward
from pystate.monitor._step.idle import IdlePass
from pystate.monitor._step.losses import MAX_LOSSES, Loss
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._updaters import Updaters


class PassReview:
    """Each method is one way to learn that a pass has been idle."""

    def __init__(self, run: Run, checks: Checks, updaters: Updaters) -> None:
        self._run, self._checks, self._updaters = run, checks, updaters

    def after_repeat(self, step: Step, numbers: range, had_backward: bool) -> None:
        """The first call of the pass with these calls has come again."""
        if self._run.idle.is_due(step.is_sampled, may_accumulate=had_backward):
            self._look(step, numbers, False, None)

    def after_clearing(self, step: Step) -> None:
        """The gradients are gone as the next pass begins."""
        self._run.idle.count += 1
        if self._run.idle.is_due(step.is_sampled, may_accumulate=False):
            self._look(step, _latest_calls(step), True, None)

    def before_further_backward(self, step: Step) -> None:
        """A script that has cleared the gradients since the last has dropped the earlier passes."""
        run, step.has_ended_backward = self._run, False
        if step.opener is None or run.is_paused or run.inventory.layout.shards_weights:
            return
        with unobserved():
            clearing = clearing_since_backward(run.probes.values(), step.earlier_losses())
            if clearing is None:
                return
            step.clearings = (*step.clearings[-MAX_LOSSES:], clearing)
            may_wait = run.idle.count > run.idle.usual
            if (clearing.norms and not may_wait) or not clearing.is_confirmed():
                return
        step.losses, step.clearings = step.without_cleared(step.losses), ()
        is_new = step.looked_at != step.opener.number
        if is_new and run.idle.is_due(step.is_sampled, may_accumulate=False):
            with without_tape():
                self._look(step, range(step.opener.number), True, clearing.losses)

    def at_the_end(self, step: Step) -> None:
        """A script may stop at a NaN loss. One that the watch was shown is a fault instead."""
        if step.opener is not None and not (step.losses or step.opener.reached):
            last = IdlePass(_latest_calls(step), [], True, None)
            self._checks.look(View(self._run, Event.LAST_PASS, step=step, idle_pass=last))

    def _look(
        self, step: Step, numbers: range, is_cleared: bool, losses: list[Loss] | None
    ) -> None:
        with unobserved():
            norms = [probes.norms_after_backward() for probes in self._run.probes.values()]
        step.looked_at, idle_pass = numbers.stop, IdlePass(numbers, norms, is_cleared, losses)
        self._checks.look(View(self._run, Event.IDLE, step=step, idle_pass=idle_pass))
        if losses is None:  # Otherwise this is inside a backward pass.
            has_filled_grad = any(one and one.overall_largest != 0 for one in norms)
            self._updaters.look_for_updates_by_hand(has_filled_grad)


def _latest_calls(step: Step) -> range:
    return range(step.opener.number if step.opener else 0, sys.maxsize)
