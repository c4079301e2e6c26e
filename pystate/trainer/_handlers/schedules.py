"""The handlers that move the learning rate."""

from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from pystate.monitor._incidents.response import take_dropped_mark
from pystate.trainer._core.best_metric import monitored
from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler
from pystate.trainer._torch_lib.base import NOTHING


class LRDecayHandler(Handler):
    """Moves the schedule at the end of each whole epoch, or of each step, as `interval` says."""

    interval = "epoch"

    def handle(self, ctx: Context) -> None:
        schedule = ctx.run.lr_decay
        if schedule is NOTHING or isinstance(schedule, ReduceLROnPlateau):
            return
        due = ctx.step.updated if self.interval == "step" else ctx._run_state.epoch_is_whole
        if due and self.interval == (ctx.run.lr_decay_interval or "epoch"):
            ctx.run.optimizer._opt_called = True  # or torch warns of a step that the scaler skipped
            schedule.step()


class StepLRDecayHandler(LRDecayHandler):
    """An update that the scaler skips, or that a watch drops, does not move the schedule."""

    interval = "step"
    _loss_scale = 0.0

    def start_pass(self, ctx: Context) -> None:
        self._was_skipped(ctx)  # Whatever has happened before is forgotten.

    def handle(self, ctx: Context) -> None:
        if ctx.step.updated and not self._was_skipped(ctx):
            super().handle(ctx)

    def _was_skipped(self, ctx: Context) -> bool:
        run, before = ctx.run, self._loss_scale
        # A scaler lowers its scale exactly when it has skipped.
        self._loss_scale = before if run.scaler is NOTHING else run.scaler.get_scale()
        is_dropped = run.optimizer is not NOTHING and take_dropped_mark(run.optimizer)
        return is_dropped or self._loss_scale < before


class PlateauHandler(Handler):
    """Moves a ReduceLROnPlateau, after validation."""

    def __init__(self, monitor: str | None = None) -> None:
        self.monitor = monitor

    def handle(self, ctx: Context) -> None:
        ctx.run.lr_decay.step(monitored(ctx, self.monitor, "lr_decay_options['monitor']"))


def doubt_about_interval(run: Any) -> str | None:
    """A sentence, if a schedule that looks made for steps would move by epochs by default."""
    if run.lr_decay is NOTHING or run.lr_decay_interval is not NOTHING:
        return None
    rates = [group["lr"] for group in run.optimizer.param_groups]
    starts_at_zero = bool(rates) and not any(rates) and getattr(run.lr_decay, "last_epoch", 1) == 0
    if not (starts_at_zero or _counts_steps(run.lr_decay)):
        return None
    effect = ": the first epoch runs at a rate of 0" if starts_at_zero else ""
    return (
        f"The schedule looks made to move at each step, but moves once an epoch{effect}. Pass "
        'build(lr_decay_interval="step"), or "epoch" if that is meant.'
    )


def _counts_steps(schedule: Any) -> bool:
    # transformers makes a LambdaLR around a partial of one of its functions.
    functions = [getattr(one, "func", one) for one in getattr(schedule, "lr_lambdas", ())]
    return (
        isinstance(schedule, OneCycleLR)
        or any(str(getattr(one, "__module__", "")).startswith("transformers.") for one in functions)
        or any(map(_counts_steps, getattr(schedule, "_schedulers", ())))
    )
