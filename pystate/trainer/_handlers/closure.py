"""For an optimizer that evaluates the loss again within its step, as LBFGS does."""

import inspect
from typing import Any

import torch
from torch import Tensor

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import C_SEQ, Handler, HandlerContainer
from pystate.trainer._data.weighting import is_summed, weight_of_step
from pystate.trainer._handlers.steps import ends_group


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class ClosureHandler(Handler):
    """Keeps a group's batches, and gives the optimizer a closure that runs them through `again`."""

    def __init__(self, again: C_SEQ) -> None:
        self._again = HandlerContainer(again)
        self._group: list[dict[str, Any]] = []  # It has the step's fields for each batch.

    def handle(self, ctx: Context) -> None:
        self._group.append(dict(vars(ctx.step)))
        if not ends_group(ctx):
            return
        group, self._group = self._group, []
        # The pipeline has made the first evaluation, and left its gradients.
        made = [self._loss_of(ctx, group, runs=False)]
        ctx._run_state.closure = lambda: made.pop() if made else self._loss_of(ctx, group)

    def _loss_of(self, ctx: Context, group: list[dict[str, Any]], runs: bool = True) -> Tensor:
        """It is the same on all ranks, so that they all search alike."""
        step, ranks = ctx.step, ctx._run_state.ranks
        if runs:
            ctx.run.optimizer.zero_grad()
        weighted = []
        for fields in group:
            vars(step).update(fields)
            if runs:
                self._again(ctx)
            weighted.append((step.loss.item(), weight_of_step(step)))
        vars(step).update(group[-1])  # The loss and the metrics are those from before the update.
        if ranks.shares > 1:
            weighted = [pair for own in ranks.each(weighted) for pair in own]
        total, summed = sum(weight for _, weight in weighted), is_summed(ctx.run.loss)
        loss = sum(x if summed else x * (weight / total) for x, weight in weighted if weight)
        return torch.tensor(loss, dtype=torch.float64)
