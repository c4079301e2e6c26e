"""The handlers that one call of `train` adds to the pipeline for as long as it runs."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pystate._common.randomness import keeping_random_state
from pystate.state import GradientState
from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import C_SEQ, Handler, HandlerContainer
from pystate.trainer._handlers.steps import ends_accumulation


class SyncHandler(Handler):
    """Tells DDP and GradientState whether to sync this batch's gradients across the ranks.

    It also registers itself with GradientState as the active dataloader.
    """

    remainder = -1  # This tells GradientState that the last batch has no duplicate samples.
    _state: Any = None

    def start_pass(self, ctx: Context) -> None:
        self._state = GradientState()
        self._step = ctx.step
        self._wrappers = [
            module for module in ctx.model.modules() if isinstance(module, DistributedDataParallel)
        ]
        self._syncing: bool | None = None
        self._state._add_dataloader(self)

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self._step.current + 1 == self._step.total)

    def handle(self, ctx: Context) -> None:
        if self._state is None:  # A custom Iteration handler has not called start_pass.
            self.start_pass(ctx)
        if (syncing := ends_accumulation(ctx)) != self._syncing:
            self._set(syncing)

    def end_pass(self, ctx: Context) -> None:
        self.close()

    def close(self) -> None:
        if self._state is not None:
            self._set(True)
            self._state._remove_dataloader(self)

    def _set(self, syncing: bool) -> None:
        self._syncing = self._state.sync_gradients = syncing
        for wrapper in self._wrappers:
            wrapper.require_backward_grad_sync = syncing


class CountHandler(Handler):
    """Counts the steps of a custom Optimizer handler: one for each gradient accumulation."""

    _steps = 0

    def start_pass(self, ctx: Context) -> None:
        self._steps = ctx.global_step

    def handle(self, ctx: Context) -> None:
        if ctx.global_step == self._steps:  # The stock handler has not counted this batch.
            ctx.step.updated = ends_accumulation(ctx)
            if ctx.step.updated:
                ctx._run_state.steps += 1
        self._steps = ctx.global_step


class ExchangeHandler(Handler):
    """Averages the gradients that DDP does not handle.

    These belong to a loss's parameters, or to parameters that were unfrozen after DDP was set up.
    """

    def __init__(self, model: DistributedDataParallel) -> None:
        self._known = {param for param in model.parameters() if param.requires_grad}

    def handle(self, ctx: Context) -> None:
        groups = ctx.run.optimizer.param_groups if ends_accumulation(ctx) else ()
        ranks = ctx._run_state.ranks
        unknown = [
            param
            for group in groups
            for param in group["params"]
            if param.requires_grad and param not in self._known
        ]
        has_grad = (
            ranks.all_gather([param.grad is not None for param in unknown]) if unknown else ()
        )
        for parameter, *by_rank in zip(unknown, *has_grad, strict=True):
            if any(by_rank):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad.div_(ranks.size))


class WatchHandler(HandlerContainer):
    """Runs its children as the step function of `ctx.run.watch`."""

    def handle(self, ctx: Context) -> None:
        # The first call of `step` is the real one. Any later call is a replay.
        live = [True]
        filler = ctx.step.filler

        # The batch is the only argument, so that a user's own step(batch) can replay an incident.
        def step(batch: Any) -> Any:
            if live:
                live.clear()
                return self._run(ctx)
            fields = dict(vars(ctx.step))
            ctx.step.batch = batch
            ctx.step.filler = filler
            ctx._run_state.replaying = True
            try:
                return self._run(ctx)
            finally:
                vars(ctx.step).update(fields)
                ctx._run_state.replaying = False

        ctx.run.watch.step = ctx.global_step
        ctx.run.watch.run(step, ctx.step.batch)

    def _run(self, ctx: Context) -> Any:
        super().handle(ctx)
        return ctx.step.loss


class EvalEveryHandler(Handler):
    """Runs the validation handlers in mid-epoch, and then restores the state of training."""

    def __init__(self, steps: int, validation: C_SEQ) -> None:
        self.steps = steps
        self._validation = HandlerContainer(validation)

    def handle(self, ctx: Context) -> None:
        step, run_state = ctx.step, ctx._run_state
        if not step.updated or run_state.steps % self.steps or step.current + 1 == step.total:
            return  # After the last batch, the epoch's own validation follows.
        fields = dict(vars(step))
        status = ctx.status
        dataset = ctx.dataset
        with keeping_random_state([ctx.device]):
            self._validation(ctx)
            ctx.run.callbacks.validation_end(ctx)
        vars(step).update(fields)
        ctx.status = status
        ctx.dataset = dataset
        status.set_model_mode(ctx)
