"""The handlers that step the learning-rate schedule."""

from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from pystate.monitor._watch import Host
from pystate.trainer._core.best_metric import monitored
from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler
from pystate.trainer._torch_lib.base import NOTHING


class LRDecayHandler(Handler):
    """Steps the learning-rate schedule after each completed epoch.

    It does nothing for a ReduceLROnPlateau, which `Proxy.train` steps after validation.

    Attributes:
        interval: "epoch" or "step". The handler acts only if `ctx.run.lr_decay_interval` matches.
    """

    interval = "epoch"

    def handle(self, ctx: Context) -> None:
        schedule = ctx.run.lr_decay
        if schedule is NOTHING or isinstance(schedule, ReduceLROnPlateau):
            return
        due = ctx.step.updated if self.interval == "step" else ctx._run_state.epoch_completed
        if due and self.interval == (ctx.run.lr_decay_interval or "epoch"):
            # Without this, torch warns about the order of calls if the scaler skipped the update.
            ctx.run.optimizer._opt_called = True
            schedule.step()


class StepLRDecayHandler(LRDecayHandler):
    """Steps the learning-rate schedule after each optimizer step.

    `Proxy.build(lr_decay_interval="step")` adds it. An update that the GradScaler skips, or that a
    watch drops, does not step the schedule.
    """

    interval = "step"
    _loss_scale = 0.0

    def start_pass(self, ctx: Context) -> None:
        """Record the loss scale of `ctx`, and forget any update that was skipped earlier."""
        self._was_skipped(ctx)

    def handle(self, ctx: Context) -> None:
        if ctx.step.updated and not self._was_skipped(ctx):
            super().handle(ctx)

    def _was_skipped(self, ctx: Context) -> bool:
        """Whether an update was skipped or dropped since the last call of this method."""
        run, before = ctx.run, self._loss_scale
        # A GradScaler lowers its scale exactly when it has skipped an update.
        self._loss_scale = before if run.scaler is NOTHING else run.scaler.get_scale()
        is_dropped = run.optimizer is not NOTHING and Host.has_dropped_update(run.optimizer)
        return is_dropped or self._loss_scale < before


class PlateauHandler(Handler):
    """Steps a ReduceLROnPlateau with the monitored result, after a validation."""

    def __init__(self, monitor: str | None = None) -> None:
        self.monitor = monitor

    def handle(self, ctx: Context) -> None:
        ctx.run.lr_decay.step(monitored(ctx, self.monitor, "lr_decay_options['monitor']"))


def interval_warning(run: Any) -> str | None:
    """The text of a warning, if a schedule that looks made for steps would default to epochs."""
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
    functions = [
        getattr(function, "func", function) for function in getattr(schedule, "lr_lambdas", ())
    ]
    modules = (str(getattr(function, "__module__", "")) for function in functions)
    return (
        isinstance(schedule, OneCycleLR)
        or any(module.startswith("transformers.") for module in modules)
        or any(map(_counts_steps, getattr(schedule, "_schedulers", ())))
    )
