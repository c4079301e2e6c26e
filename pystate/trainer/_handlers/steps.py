"""The handlers that take one batch from the model to the optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler, HandlerContainer
from pystate.trainer._data import batches
from pystate.trainer._data.weighting import (
    empty_loss,
    is_summed,
    loss_and_divisor,
    loss_weight,
    weight_of_step,
)
from pystate.trainer._handlers.gradients import clip, gradients_of, has_gradients
from pystate.trainer._torch_lib.base import NOTHING


def ends_group(ctx: Context) -> bool:
    """Whether the optimizer steps after this batch."""
    step = ctx.step
    done = step.current + 1
    return bool(done % ctx.run.grad_acc == 0 or done == step.total)


class ForwardHandler(Handler):
    """The model gets one argument; or a dict's items by keyword, if it is written for that."""

    _keys: tuple[Any, Any] = None, None  # a dict batch's keys, and those of them to pass

    def start_pass(self, ctx: Context) -> None:
        self._keys = None, None

    def handle(self, ctx: Context) -> None:
        step, device = ctx.step, ctx.device
        step.x, y_true, step.extra = ctx.run.data_parser(ctx)
        x = batches.to_device(step.x, device)
        known = y_true is not NOTHING
        step.y_true = batches.to_device(y_true, device) if known else batches.targets_in(x)
        if type(x) is Tensor or not isinstance(x, Mapping):
            step.y_pred = ctx.model(x)
            return
        if self._keys[0] != set(x):
            self._keys = set(x), batches.keyword_filter(ctx.model, x)
        passed = self._keys[1]
        step.y_pred = (
            ctx.model(x) if passed is None else ctx.model(**{key: x[key] for key in passed})
        )


class LossHandler(Handler):
    """Uses the loss function, or without one the loss that the model returns."""

    _divisor: float | None = None

    def handle(self, ctx: Context) -> None:
        step, function = ctx.step, ctx.run.loss
        output, self._divisor = step.y_pred, None
        if function is NOTHING:
            loss = batches.own_loss(output)
        elif isinstance(function, nn.modules.loss._Loss):
            output = output if type(output) is Tensor else getattr(output, "logits", output)
            loss = function(output, step.y_true)
        else:
            loss, self._divisor = loss_and_divisor(function, output, step.y_true)
        step.loss = loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return self._refuse(ctx, loss)
        step.weight = weight = 0 if step.filler else self.weight_of(ctx)
        if weight == 0:
            step.loss = empty_loss(step.y_pred, loss)

    def weight_of(self, ctx: Context) -> float:
        """What the loss is a mean over. Override this for one that is averaged in another way."""
        if self._divisor is not None:
            return self._divisor
        return loss_weight(ctx.step.loss, ctx.run.loss, ctx.model, ctx.step)

    def _refuse(self, ctx: Context, loss: Any) -> None:
        if ctx.run.loss is not NOTHING:
            given = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"The loss must be a tensor of one number, but it gave {given:.80}.")
        if str(ctx.status) == "TRAIN":
            raise ValueError(
                "There is no loss. Pass one to build(loss=...), or have the model return it."
            )


class BackwardHandler(Handler):
    """Leaves, after a group's last batch, the gradient of one batch that held all its samples.

    A group's total weight is known only at its end. So each loss is scaled as if all batches
    weighed one `unit`, and the sum is corrected once, if need be.
    """

    def handle(self, ctx: Context) -> None:
        run, step, run_state = ctx.run, ctx.step, ctx._run_state
        group, ranks, loss, weight = run_state.accumulation, run_state.ranks, step.loss, step.weight
        if weight is NOTHING:
            weight = weight_of_step(step)
        if run.grad_acc == 1 and ranks.shares == 1:
            (loss if run.scaler is NOTHING else run.scaler.scale(loss)).backward()
            if weight == 0 and not run_state.replaying:
                run.optimizer.zero_grad()
            return

        if not group.unit and (weight or ranks.shares > 1):
            group.unit = (ranks.largest(weight) if ranks.shares > 1 else weight) or 1
        summed = is_summed(run.loss)
        planned = self._planned_batches(ctx)
        if weight == 0:
            loss = loss * 0
        elif not summed:
            loss = loss / (planned * group.unit / weight)
        (loss if run.scaler is NOTHING else run.scaler.scale(loss)).backward()
        if not run_state.replaying:
            group.weight, group.batches = group.weight + weight, group.batches + 1
            if ends_group(ctx):
                self._correct(ctx, planned, summed)

    def _planned_batches(self, ctx: Context) -> int:
        group = ctx._run_state.accumulation
        if group.batches == 0 and not ctx._run_state.replaying:
            left = NOTHING if ctx.step.total is NOTHING else ctx.step.total - ctx.step.current
            group.planned = min(ctx.run.grad_acc, left or ctx.run.grad_acc)
        return group.planned

    def _correct(self, ctx: Context, planned: int, summed: bool) -> None:
        group, ranks = ctx._run_state.accumulation, ctx._run_state.ranks
        total = ranks.total(group.weight) if ranks.shares > 1 else group.weight
        if total == 0:
            ctx.run.optimizer.zero_grad()  # so that momentum and decay move nothing either
        else:
            # The ranks' gradients have been averaged, not added.
            factor = ranks.shares if summed else ranks.shares * planned * group.unit / total
            for gradient in gradients_of(ctx.run.optimizer) if factor != 1 else ():
                gradient.mul_(factor)
        # Ranks must use the same unit, and this one they all know already.
        shared = total / (ranks.shares * group.batches) or group.unit
        group.unit, group.weight, group.batches = shared if ranks.shares > 1 else 0, 0, 0


class OptimizerHandler(HandlerContainer):
    """Runs its children, and steps at the end of each group."""

    def handle(self, ctx: Context) -> None:
        for handler in self:
            handler(ctx)
        if not ends_group(ctx):
            ctx.step.updated = False
            return
        optimizer, scaler = ctx.run.optimizer, ctx.run.scaler
        if (closure := ctx._run_state.closure) is not None:
            optimizer.step(closure)
        elif scaler is NOTHING:
            optimizer.step()
        elif has_gradients(ctx):
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        ctx.step.updated = True
        ctx._run_state.steps += 1


class ClipHandler(Handler):
    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def handle(self, ctx: Context) -> None:
        if ends_group(ctx) and has_gradients(ctx):
            ctx.run.scaler.unscale_(ctx.run.optimizer)
            ctx.step.grad_norm = clip(ctx, self.max_norm)


class AutocastHandler(HandlerContainer):
    precision = "bf16"

    def handle(self, ctx: Context) -> None:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        with torch.autocast(ctx.device.type, dtype):
            super().handle(ctx)
