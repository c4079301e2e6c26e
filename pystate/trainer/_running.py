"""Runs a pipeline, with the handlers that this call's options need."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from pystate import monitor
from pystate._common.checks import one_of
from pystate.state import GradientState, PartialState
from pystate.trainer._callbacks.checkpoint_state import resume
from pystate.trainer._core.best_metric import check_monitor
from pystate.trainer._core.context import Context
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._core.run_state import RunState
from pystate.trainer._handlers.ddp import data_parallel
from pystate.trainer._handlers.display import DisplayHandler
from pystate.trainer._handlers.per_run import (
    CountHandler,
    EvalEveryHandler,
    ExchangeHandler,
    PlateauHandler,
    SyncHandler,
    WatchHandler,
)
from pystate.trainer._handlers.steps import OptimizerHandler
from pystate.trainer._pipelines import around_the_gradient, inserted, place_of, places_of
from pystate.trainer._torch_lib.base import NOTHING


def new_run_state(model: Any, split_data: bool | str, max_steps: int | None = None) -> RunState:
    one_of(split_data, "split_data", (True, False, "already"))
    if getattr(model.forward, "takes_whole_batch", False):  # it cuts the batch itself
        split_data = False
    state = PartialState()
    ranks = TrainerRanks(state.process_index, state.num_processes, split_data)
    return RunState(ranks, math.inf if max_steps is None else max_steps)


def run_pipeline(ctx: Context, pipeline: Any) -> None:
    ctx.inner.ended = True
    try:
        pipeline(ctx)
    finally:
        for handler in pipeline.find_all((DisplayHandler, SyncHandler)):
            handler.close()
        if not ctx.inner.ended:
            ctx.inner.ended = True
            ctx.run.callbacks.end(ctx)


def run_training(ctx: Context, eval_every: int | None, resume_from: Any, watch: Any) -> None:
    run = ctx.run
    stock = OptimizerHandler in map(type, run.train.find_all(OptimizerHandler))
    if stock and run.optimizer is NOTHING:
        raise ValueError("There is no optimizer. Pass one, or a name, to build(optimizer=...).")
    scheduled = (getattr(run.lr_decay, "optimizer", None) or NOTHING).param_groups
    if stock and scheduled and scheduled is not run.optimizer.param_groups:
        raise ValueError(
            "The schedule belongs to another optimizer, so it would have no effect. Pass one for "
            "this optimizer, a name, or NOTHING to build(lr_decay=...)."
        )
    if eval_every is not None and run.eval_provider is NOTHING:
        raise ValueError("eval_every needs an eval_dataset.")
    run.optimizer.zero_grad()
    ctx.model.zero_grad()
    if resume_from is not None:
        resume(ctx, resume_from)

    with ExitStack() as stack:
        model = ctx.model
        wrapper = stack.enter_context(data_parallel(ctx))
        epoch, index = place_of(ctx, run.train, "Iteration", "train")
        batch = epoch[index]
        state = GradientState()
        stack.callback(setattr, state, "plugin_kwargs", state.plugin_kwargs)
        state.plugin_kwargs = {**state.plugin_kwargs, "num_steps": run.grad_acc}
        stack.enter_context(inserted(batch, 0, SyncHandler()))
        if wrapper is not None:
            for parent, index in list(places_of(ctx, batch, "Backward"))[-1:]:
                stack.enter_context(inserted(parent, index + 1, ExchangeHandler(wrapper)))
        if not stock:
            places = [(parent, index + 1) for parent, index in places_of(ctx, batch, "Optimizer")]
            places += [*places_of(ctx, batch, "StepEnd"), (batch, len(batch))]
            stack.enter_context(inserted(*places[0], CountHandler()))

        plateau = []
        if isinstance(run.lr_decay, ReduceLROnPlateau):
            check_monitor(ctx, run.lr_decay_monitor or None, "The schedule")
            plateau = [PlateauHandler(run.lr_decay_monitor or None)]
            stack.enter_context(inserted(*place_of(ctx, epoch, "EpochEnd", "A plateau"), *plateau))
        if eval_every is not None:
            validation = _validation_handlers(ctx, epoch) + plateau * (
                run.lr_decay_interval == "step"
            )
            place = place_of(ctx, batch, "StepEnd", "eval_every")
            stack.enter_context(inserted(*place, EvalEveryHandler(eval_every, validation)))
        run.watch = NOTHING
        if watch or isinstance(watch, Mapping):
            stack.enter_context(around_the_gradient(ctx, WatchHandler))
            options = watch if isinstance(watch, Mapping) else {}
            run.watch = stack.enter_context(_watch(ctx, model, options))
        ctx._run_state.training = True
        stack.callback(setattr, ctx._run_state, "training", False)
        run_pipeline(ctx, run.train)


def _watch(ctx: Context, model: Any, options: Mapping[str, Any]) -> monitor.Watch:
    watching = monitor.watch(model, ctx.run.optimizer, ctx.run.scaler or None, **options)
    watching.step = ctx.global_step
    watching._monitor.reviewer.faults.saves_step_functions = True
    return watching


def _validation_handlers(ctx: Context, epoch: list[Any]) -> list[Any]:
    starts = [i for i, one in enumerate(epoch) if getattr(one, "status", None) == "val"]
    places = places_of(ctx, epoch, "Iteration")
    loops = [i for parent, i in places if parent is epoch and starts and i > starts[0]]
    if not loops:
        raise ValueError("eval_every needs the validation handlers, but the pipeline has none.")
    return epoch[starts[0] : loops[0] + 1]
