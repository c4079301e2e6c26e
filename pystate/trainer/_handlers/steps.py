"""The handlers for one batch: forward, loss, backward, clipping and the optimizer step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler, HandlerContainer
from pystate.trainer._data import batches
from pystate.trainer._data.weighting import (
    TorchLoss,
    empty_loss,
    is_summed,
    loss_and_divisor,
    loss_weight,
    weight_of_step,
)
from pystate.trainer._handlers.gradients import clip, gradients_of, has_gradients
from pystate.trainer._torch_lib.base import NOTHING


def ends_accumulation(ctx: Context) -> bool:
    """Whether the optimizer steps after this batch."""
    step = ctx.step
    done = step.current + 1
    return bool(done % ctx.run.grad_acc == 0 or done == step.total)


class ForwardHandler(Handler):
    """Parses the batch, moves it to the device, and runs the model.

    It sets `x`, `y_true`, `extra` and `y_pred` in `ctx.step`. The model gets the input as one
    argument, except that a dict is passed by keyword if `forward` names its keys. If the parser
    gives no target, the input's "labels", "label", "targets", "target" or "y" is used.
    """

    # A cache of the last dict batch's keys, and of the keys to pass by keyword.
    _keys: tuple[Any, Any] = None, None
    _is_on_gpu = False

    def start_pass(self, ctx: Context) -> None:
        self._keys = None, None
        self._is_on_gpu = ctx.device.type == "cuda"
        if self._is_on_gpu:
            ctx._run_state.labels.start_pass(ctx.dataset)

    def handle(self, ctx: Context) -> None:
        step, device = ctx.step, ctx.device
        step.x, y_true, step.extra = ctx.run.data_parser(ctx)
        x = batches.to_device(step.x, device)
        has_target = y_true is not NOTHING
        step.y_true = batches.to_device(y_true, device) if has_target else batches.targets_in(x)
        if self._is_on_gpu:
            given = y_true if has_target else batches.targets_in(step.x)
            ctx._run_state.labels.follow(step.batch, given, step.y_true)
        if type(x) is Tensor or not isinstance(x, Mapping):
            step.y_pred = ctx.model(x)
            return
        if self._keys[0] != set(x):
            self._keys = set(x), batches.keyword_filter(ctx.model, x)
        passed = self._keys[1]
        if passed is None:
            step.y_pred = ctx.model(x)
        else:
            step.y_pred = ctx.model(**{key: x[key] for key in passed})


class LossHandler(Handler):
    """Computes `ctx.step.loss`, and its weight `ctx.step.weight`.

    It calls `ctx.run.loss`, or without a loss function takes the loss that the model returned. A
    batch of weight 0, such as one with no targets, gets a loss of 0.
    """

    _divisor: float | None = None

    def handle(self, ctx: Context) -> None:
        """Compute the loss and the weight of the batch in `ctx.step`.

        Raises:
            ValueError: The loss function did not return a tensor of one element, or there is no
                loss in training.
        """
        step, function = ctx.step, ctx.run.loss
        output = step.y_pred
        self._divisor = None
        if function is NOTHING:
            loss = batches.loss_in(output)
        elif isinstance(function, TorchLoss):
            output = output if type(output) is Tensor else getattr(output, "logits", output)
            loss = function(output, step.y_true)
        else:
            loss, self._divisor = loss_and_divisor(
                function, output, step.y_true, ctx._run_state.labels
            )
        step.loss = loss
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return self._refuse(ctx, loss)
        step.weight = weight = 0 if step.filler else self.weight_of(ctx)
        if weight == 0:
            step.loss = empty_loss(step.y_pred, loss)

    def weight_of(self, ctx: Context) -> float:
        """Return how many items `ctx.step.loss` is a mean over.

        These are target tokens for cross-entropy and for a model's own loss, elements for torch's
        elementwise losses, and otherwise samples. Override this for a loss that is averaged in
        another way.
        """
        if self._divisor is not None:
            return self._divisor
        return loss_weight(ctx.step.loss, ctx.run.loss, ctx.model, ctx.step, ctx._run_state.labels)

    def _refuse(self, ctx: Context, loss: Any) -> None:
        """Raise for an unusable loss. Outside training, it is fine to have no loss at all."""
        if ctx.run.loss is not NOTHING:
            given = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"The loss must be a tensor of one number, but it gave {given:.80}.")
        if str(ctx.status) == "TRAIN":
            raise ValueError(
                "There is no loss. Pass one to build(loss=...), or have the model return it."
            )


class BackwardHandler(Handler):
    """Runs backward on `ctx.step.loss`, scaled for gradient accumulation and for fp16.

    After the last batch of a step, the gradients are those of one large batch with all of the
    step's samples, from all ranks. The step's total weight is known only at its end, so each loss
    is scaled by an estimate, and the gradients are corrected once if that was wrong.
    """

    def handle(self, ctx: Context) -> None:
        run = ctx.run
        step = ctx.step
        run_state = ctx._run_state
        accumulation = run_state.accumulation
        ranks = run_state.ranks
        loss = step.loss
        weight = step.weight
        if weight is NOTHING:
            weight = weight_of_step(step)
        if run.grad_acc == 1 and ranks.shares == 1:
            (loss if run.scaler is NOTHING else run.scaler.scale(loss)).backward()
            if weight == 0 and not run_state.replaying:
                run.optimizer.zero_grad()
            return

        # The estimate is that each of the planned batches weighs one `unit`.
        if not accumulation.unit and (weight or ranks.shares > 1):
            accumulation.unit = (ranks.largest(weight) if ranks.shares > 1 else weight) or 1
        summed = is_summed(run.loss)
        planned = self._planned_batches(ctx)
        if weight == 0:
            loss = loss * 0
        elif not summed:
            loss = loss / (planned * accumulation.unit / weight)
        (loss if run.scaler is NOTHING else run.scaler.scale(loss)).backward()
        if not run_state.replaying:
            accumulation.weight = accumulation.weight + weight
            accumulation.batches = accumulation.batches + 1
            if ends_accumulation(ctx):
                self._correct(ctx, planned, summed)

    def _planned_batches(self, ctx: Context) -> int:
        accumulation = ctx._run_state.accumulation
        if accumulation.batches == 0 and not ctx._run_state.replaying:
            left = NOTHING if ctx.step.total is NOTHING else ctx.step.total - ctx.step.current
            accumulation.planned = min(ctx.run.grad_acc, left or ctx.run.grad_acc)
        return accumulation.planned

    def _correct(self, ctx: Context, planned: int, summed: bool) -> None:
        """Rescale the gradients from the estimated total weight to the real one."""
        accumulation, ranks = ctx._run_state.accumulation, ctx._run_state.ranks
        total = ranks.total(accumulation.weight) if ranks.shares > 1 else accumulation.weight
        if total == 0:
            ctx.run.optimizer.zero_grad()  # Then momentum and weight decay change nothing either.
        else:
            # The ranks' gradients have been averaged, not added.
            factor = ranks.shares if summed else ranks.shares * planned * accumulation.unit / total
            if factor != 1:
                for gradient in gradients_of(ctx.run.optimizer):
                    gradient.mul_(factor)
        # All ranks must use the same unit. This step's mean weight needs no further collective.
        mean_weight = total / (ranks.shares * accumulation.batches) or accumulation.unit
        accumulation.unit = mean_weight if ranks.shares > 1 else 0
        accumulation.weight = 0
        accumulation.batches = 0


class OptimizerHandler(HandlerContainer):
    """Runs its children, then steps the optimizer if the batch ends a gradient accumulation.

    It steps after every `grad_acc` batches and after an epoch's last batch, through the GradScaler
    if there is one. It then clears the gradients, sets `ctx.step.updated` and counts the step in
    `ctx.global_step`.

    Args:
        handlers: The children, usually a `BackwardHandler`: a handler, a sequence, or None.
    """

    def handle(self, ctx: Context) -> None:
        for handler in self:
            handler(ctx)
        if not ends_accumulation(ctx):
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
    """Clips the gradients before an optimizer step, after unscaling them under fp16.

    `Proxy.build(max_grad_norm=...)` adds it. The norm before clipping is stored in
    `ctx.step.grad_norm`.

    Args:
        max_norm: The largest total L2 norm of the optimizer's gradients.
    """

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def handle(self, ctx: Context) -> None:
        if ends_accumulation(ctx) and has_gradients(ctx):
            ctx.run.scaler.unscale_(ctx.run.optimizer)
            ctx.step.grad_norm = clip(ctx, self.max_norm)


class AutocastHandler(HandlerContainer):
    """Runs its children under `torch.autocast`. `Proxy.build(precision=...)` adds it.

    Args:
        handlers: The children: a handler, a sequence of them, or None.

    Attributes:
        precision: "fp16", or the default "bf16".
    """

    precision = "bf16"

    def handle(self, ctx: Context) -> None:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        with torch.autocast(ctx.device.type, dtype):
            super().handle(ctx)
