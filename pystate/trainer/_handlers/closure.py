"""Supports optimizers that evaluate the loss again within a step, such as LBFGS."""

import inspect
from typing import Any

import torch
from torch import Tensor

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import C_SEQ, Handler, HandlerContainer
from pystate.trainer._data.weighting import is_summed, weight_of_step
from pystate.trainer._handlers.steps import ends_accumulation


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class ClosureHandler(Handler):
    """Keeps a step's batches, and gives the optimizer a closure that reruns `again` on them."""

    def __init__(self, again: C_SEQ) -> None:
        self._again = HandlerContainer(again)
        self._batches: list[dict[str, Any]] = []  # The fields of `ctx.step` for each batch.

    def handle(self, ctx: Context) -> None:
        self._batches.append(dict(vars(ctx.step)))
        if not ends_accumulation(ctx):
            return
        batches, self._batches = self._batches, []
        # The pipeline has already computed the first loss and its gradients, so the closure's first
        # call only returns that loss.
        first_loss = [self._loss_of(ctx, batches, rerun=False)]
        ctx._run_state.closure = lambda: (
            first_loss.pop() if first_loss else self._loss_of(ctx, batches)
        )

    def _loss_of(self, ctx: Context, batches: list[dict[str, Any]], rerun: bool = True) -> Tensor:
        """The loss over the batches of all ranks, so that every rank's line search is the same."""
        step, ranks = ctx.step, ctx._run_state.ranks
        if rerun:
            ctx.run.optimizer.zero_grad()
        weighted = []
        for fields in batches:
            vars(step).update(fields)
            if rerun:
                self._again(ctx)
            weighted.append((step.loss.item(), weight_of_step(step)))
        # The reported loss and metrics must be those from before the update.
        vars(step).update(batches[-1])
        if ranks.shares > 1:
            weighted = [pair for of_rank in ranks.all_gather(weighted) for pair in of_rank]
        total = sum(weight for _, weight in weighted)
        summed = is_summed(ctx.run.loss)
        loss = sum(
            value if summed else value * (weight / total) for value, weight in weighted if weight
        )
        return torch.tensor(loss, dtype=torch.float64)
