"""Records the per-step rows of the history, which `log_every` asks for."""

import math

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler
from pystate.trainer._core.run_state import OpenRow
from pystate.trainer._core.status import epoch_results
from pystate.trainer._handlers.gradients import as_float, gradient_norm, has_gradients
from pystate.trainer._handlers.results import with_weighted_loss
from pystate.trainer._handlers.steps import ends_accumulation
from pystate.trainer._torch_lib.base import NOTHING


class GradientLogHandler(Handler):
    """Records the learning rate and the gradient norm, before the update changes them."""

    def __init__(self, every: int) -> None:
        self.every = every

    def handle(self, ctx: Context) -> None:
        if not ends_accumulation(ctx) or (ctx.global_step + 1) % self.every:
            return
        run, values = ctx.run, ctx._run_state.open_row.values
        if run.optimizer is NOTHING:
            return
        values["lr"] = float(run.optimizer.param_groups[0]["lr"])
        if not has_gradients(ctx):
            values["grad_norm"] = 0.0
        elif ctx.step.grad_norm is not NOTHING:
            values["grad_norm"] = as_float(ctx.step.grad_norm)
        else:
            values["grad_norm"] = gradient_norm(ctx) / (run.scaler.get_scale() or 1)


class StepRowHandler(Handler):
    """Accumulates the loss, and appends a row to the history when one is due."""

    def __init__(self, every: int, eval_every: int | None) -> None:
        self.every = every
        self.eval_every = eval_every

    def handle(self, ctx: Context) -> None:
        step, row = ctx.step, ctx._run_state.open_row
        with_weighted_loss(ctx, row.add)
        if not step.updated:
            return
        if ctx.global_step % self.every == 0:
            row.values = {"loss": _mean_loss(ctx, row), **row.values, **_watched(ctx)}
            row.loss = row.weight = 0
        # The row of an epoch's last step waits for the validation, and LastRowHandler ends it.
        if step.current + 1 != step.total:
            self.end_row(ctx)

    def end_row(self, ctx: Context) -> None:
        row, steps = ctx._run_state.open_row, ctx.global_step
        if self.eval_every and steps % self.eval_every == 0:
            row.values |= epoch_results(ctx, train=False)
        if row.values:
            ctx.history.append({"step": steps, "epoch": ctx.epoch.current + 1, **row.values})
            row.values = {}


class LastRowHandler(Handler):
    """Appends the row of an epoch's last step, after the validation."""

    def __init__(self, rows: StepRowHandler) -> None:
        self._rows = rows

    def handle(self, ctx: Context) -> None:
        if ctx._run_state.epoch_completed:
            self._rows.end_row(ctx)


def _mean_loss(ctx: Context, row: OpenRow) -> float:
    ctx.epoch._unread.read()
    ranks = ctx._run_state.ranks
    loss, weight = row.loss, row.weight
    if ranks.shares > 1:
        loss, weight = map(sum, zip(*ranks.all_gather((loss, weight)), strict=True))
    return loss / weight if weight else math.nan


def _watched(ctx: Context) -> dict[str, float]:
    """The watch's metrics. Per-module ones are reduced to a maximum, as there may be thousands."""
    metrics: dict[str, float] = {}
    for name, value in (ctx.run.watch.metrics() or {}).items():
        key = f"watch/{name.partition('/')[0]}"
        metrics[key] = max(metrics.get(key, value), value)
    metrics.pop("watch/step", None)
    return metrics
