"""The handlers that the options of `train` add for as long as it runs."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pystate._common.randomness import keeping_random_state
from pystate.state import GradientState
from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import C_SEQ, Handler, HandlerContainer
from pystate.trainer._handlers.steps import ends_group


class SyncHandler(Handler):
    """Tells DDP and GradientState whether this batch's gradients are to be exchanged."""

    remainder = -1  # as a dataloader to GradientState: no sample is ever a duplicate
    _state: Any = None

    def start_pass(self, ctx: Context) -> None:
        self._state, self._step = GradientState(), ctx.step
        self._wrappers = [m for m in ctx.model.modules() if isinstance(m, DistributedDataParallel)]
        self._syncing: bool | None = None
        self._state._add_dataloader(self)

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self._step.current + 1 == self._step.total)

    def handle(self, ctx: Context) -> None:
        if self._state is None:  # under an Iteration of the user's own
            self.start_pass(ctx)
        if (syncing := ends_group(ctx)) != self._syncing:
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
    """Counts the steps for an Optimizer handler of the user's own: one for each group."""

    _steps = 0

    def start_pass(self, ctx: Context) -> None:
        self._steps = ctx.global_step

    def handle(self, ctx: Context) -> None:
        if ctx.global_step == self._steps:  # it has not called the stock one
            ctx.step.updated = ends_group(ctx)
            ctx._run_state.steps += ctx.step.updated
        self._steps = ctx.global_step


class ExchangeHandler(Handler):
    """Averages the gradients that DDP does not know of: a loss's, or those of a part that thaws."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._known = {one for one in model.parameters() if one.requires_grad}

    def handle(self, ctx: Context) -> None:
        groups, ranks = (
            ctx.run.optimizer.param_groups if ends_group(ctx) else (),
            ctx._run_state.ranks,
        )
        rest = [p for g in groups for p in g["params"] if p.requires_grad and p not in self._known]
        used = ranks.each([one.grad is not None for one in rest]) if rest else ()
        for parameter, *by_rank in zip(rest, *used, strict=True):
            if any(by_rank):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad.div_(ranks.size))


class WatchHandler(HandlerContainer):
    """Runs its children as the step function of `ctx.run.watch`."""

    def handle(self, ctx: Context) -> None:
        live, filler = [True], ctx.step.filler

        # The batch is its only argument, so that a user's own step(batch) can replay an incident.
        def step(batch: Any) -> Any:
            if live:
                live.clear()
                return self._run(ctx)
            fields = dict(vars(ctx.step))
            ctx.step.batch, ctx.step.filler, ctx._run_state.replaying = batch, filler, True
            try:
                return self._run(ctx)
            finally:
                vars(ctx.step).update(fields)
                ctx._run_state.replaying = False

        ctx.run.watch.run(step, ctx.step.batch)

    def _run(self, ctx: Context) -> Any:
        super().handle(ctx)
        return ctx.step.loss


class EvalEveryHandler(Handler):
    """Runs the epoch's validation handlers within the epoch too. Training does not notice."""

    def __init__(self, steps: int, validation: C_SEQ) -> None:
        self.steps = steps
        self._validation = HandlerContainer(validation)

    def handle(self, ctx: Context) -> None:
        step, run_state = ctx.step, ctx._run_state
        if not step.updated or run_state.steps % self.steps or step.current + 1 == step.total:
            return  # the epoch's own validation follows its last batch
        fields, status, dataset = dict(vars(step)), ctx.status, ctx.dataset
        with keeping_random_state([ctx.device]):
            self._validation(ctx)
            ctx.run.callbacks.validation_end(ctx)
        vars(step).update(fields)
        ctx.status, ctx.dataset = status, dataset
        status.set_model_mode(ctx)
