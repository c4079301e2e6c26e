"""Runs a pipeline, with the handlers that this call's options need."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from pystate import monitor
from pystate._common.checks import one_of
from pystate._common.distributed import has_dtensors
from pystate.monitor._watch import Host
from pystate.state import GradientState, PartialState
from pystate.trainer._callbacks.resuming import resume
from pystate.trainer._core.best_metric import check_monitor
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import outermost_units
from pystate.trainer._core.handler import Handler
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._core.run_state import RunState
from pystate.trainer._handlers.closure import ClosureHandler, needs_closure
from pystate.trainer._handlers.curves import GradientLogHandler, LastRowHandler, StepRowHandler
from pystate.trainer._handlers.ddp import data_parallel, ranks_on_one_batch
from pystate.trainer._handlers.display import DisplayHandler
from pystate.trainer._handlers.gradients import can_torch_clip, parameters_of
from pystate.trainer._handlers.per_run import (
    CountHandler,
    EvalEveryHandler,
    ExchangeHandler,
    SyncHandler,
    WatchHandler,
)
from pystate.trainer._handlers.schedules import PlateauHandler, interval_warning
from pystate.trainer._handlers.steps import ClipHandler, OptimizerHandler
from pystate.trainer._pipelines import (
    from_forward_to_optimizer,
    inserted,
    place_of,
    places_of,
    wrapping_forward_and_backward,
)
from pystate.trainer._torch_lib.base import NOTHING

Addition = tuple[Any, int, Handler]
"""A container, a position in it, and the handler that is inserted there during training."""


def new_run_state(model: Any, split_data: bool | str, max_steps: int | None = None) -> RunState:
    one_of(split_data, "split_data", (True, False, "already"))
    if getattr(model.forward, "takes_full_batch", False):  # The model splits the batch itself.
        split_data = False
    state = PartialState()
    sharing_a_batch = ranks_on_one_batch(model, state.num_processes)
    if sharing_a_batch == "all" and split_data is True:
        split_data = False
    ranks = TrainerRanks(state.process_index, state.num_processes, split_data)
    ranks.allows_round_robin = sharing_a_batch != "some"
    return RunState(ranks, math.inf if max_steps is None else max_steps)


def run_pipeline(ctx: Context, pipeline: Any) -> None:
    """Run a pipeline. Even after an exception, close its handlers and call the `end` hooks."""
    ctx.inner.ended = True
    try:
        pipeline(ctx)
    finally:
        for handler in pipeline.find_all((DisplayHandler, SyncHandler)):
            handler.close()
        if not ctx.inner.ended:
            ctx.inner.ended = True
            ctx.run.callbacks.end(ctx)


def run_training(
    ctx: Context, eval_every: int | None, log_every: int | None, resume_from: Any, watch: Any
) -> None:
    """Check the settings, resume if asked, and run `run.train` with this call's handlers."""
    run, run_state = ctx.run, ctx._run_state
    has_stock_optimizer = OptimizerHandler in map(type, run.train.find_all(OptimizerHandler))
    _check_settings(ctx, has_stock_optimizer, eval_every)
    run_state.fsdp1_units = outermost_units(ctx.model)
    run_state.can_torch_clip = can_torch_clip(parameters_of(run.optimizer))
    run.optimizer.zero_grad()
    ctx.model.zero_grad()
    if resume_from is not None:
        resume(ctx, resume_from)

    with ExitStack() as stack:
        model = ctx.model
        wrapper = stack.enter_context(data_parallel(ctx))
        state = GradientState()
        stack.callback(setattr, state, "plugin_kwargs", state.plugin_kwargs)
        state.plugin_kwargs = {**state.plugin_kwargs, "num_steps": run.grad_acc}
        stack.callback(setattr, run_state, "closure", None)
        additions = chain(
            _step_handlers(ctx, wrapper, has_stock_optimizer),
            _validation_handlers(ctx, eval_every),
            _curve_handlers(ctx, log_every, eval_every) if log_every else (),
        )
        # The additions are generated lazily, so each index allows for the earlier insertions.
        for addition in additions:
            stack.enter_context(inserted(*addition))
        run.watch = NOTHING
        if watch or isinstance(watch, Mapping):
            stack.enter_context(wrapping_forward_and_backward(ctx, WatchHandler))
            options = watch if isinstance(watch, Mapping) else {}
            run.watch = stack.enter_context(_watch(ctx, model, options))
        run_state.training = True
        stack.callback(setattr, run_state, "training", False)
        run_pipeline(ctx, run.train)


def _check_settings(ctx: Context, has_stock_optimizer: bool, eval_every: int | None) -> None:
    """Raise if the settings cannot work together.

    `has_stock_optimizer` says that the pipeline steps `run.optimizer` with a plain
    OptimizerHandler.
    """
    run = ctx.run
    if has_stock_optimizer and run.optimizer is NOTHING:
        raise ValueError("There is no optimizer. Pass one, or a name, to build(optimizer=...).")
    scheduled_groups = (getattr(run.lr_decay, "optimizer", None) or NOTHING).param_groups
    if (
        has_stock_optimizer
        and scheduled_groups
        and scheduled_groups is not run.optimizer.param_groups
    ):
        raise ValueError(
            "The schedule belongs to another optimizer, so it would have no effect. Pass one for "
            "this optimizer, a name, or NOTHING to build(lr_decay=...)."
        )
    if has_stock_optimizer and run.scaler is not NOTHING and needs_closure(run.optimizer):
        raise ValueError(
            f"{type(run.optimizer).__name__} needs a closure, which the GradScaler of fp16 does "
            'not take. Pass build(precision="bf16"), or "fp32".'
        )
    if (
        has_stock_optimizer
        and needs_closure(run.optimizer)
        and (outermost_units(ctx.model) or has_dtensors(ctx.model))
    ):
        raise ValueError(
            f"{type(run.optimizer).__name__} needs the full weights on each rank, but this model "
            "is sharded. Use another optimizer, or a model that is not sharded."
        )
    if eval_every is not None and run.eval_provider is NOTHING:
        raise ValueError("eval_every needs an eval_dataset.")
    if warning := interval_warning(run):
        warnings.warn(warning, stacklevel=4)


def _loops(ctx: Context) -> tuple[Any, Any]:
    """The epoch loop and the training batch loop, as containers of handlers."""
    epoch, index = place_of(ctx, ctx.run.train, "Iteration", "train")
    return epoch, epoch[index]


def _step_handlers(ctx: Context, wrapper: Any, has_stock_optimizer: bool) -> Iterator[Addition]:
    """The handlers that sync gradients, count steps and supply a closure, where needed."""
    batch = _loops(ctx)[1]
    sync = SyncHandler()
    yield batch, 0, sync
    if wrapper is not None:
        for parent, index in list(places_of(ctx, batch, "Backward"))[-1:]:
            yield parent, index + 1, ExchangeHandler(wrapper)
    if not has_stock_optimizer:
        places = [(parent, index + 1) for parent, index in places_of(ctx, batch, "Optimizer")]
        places += [*places_of(ctx, batch, "StepEnd"), (batch, len(batch))]
        yield *places[0], CountHandler()
    elif needs_closure(ctx.run.optimizer):
        parent, start, stop = from_forward_to_optimizer(ctx, "A closure")
        optimizer = parent[stop]
        yield optimizer, len(optimizer), ClosureHandler([sync, *parent[start:stop], *optimizer])


def _validation_handlers(ctx: Context, eval_every: int | None) -> Iterator[Addition]:
    """The handlers for a ReduceLROnPlateau and for `eval_every`, where needed."""
    run = ctx.run
    epoch, batch = _loops(ctx)
    plateau = None
    if isinstance(run.lr_decay, ReduceLROnPlateau):
        check_monitor(ctx, run.lr_decay_monitor or None, "The schedule")
        plateau = PlateauHandler(run.lr_decay_monitor or None)
        yield *place_of(ctx, epoch, "EpochEnd", "A plateau"), plateau
    if eval_every is not None:
        validation = _validation_of(ctx, epoch)
        if plateau and run.lr_decay_interval == "step":
            validation.append(plateau)
        place = place_of(ctx, batch, "StepEnd", "eval_every")
        yield *place, EvalEveryHandler(eval_every, validation)


def _curve_handlers(ctx: Context, every: int, eval_every: int | None) -> Iterator[Addition]:
    """The handlers that record the history rows of `log_every`."""
    epoch, batch = _loops(ctx)
    backward = place_of(ctx, batch, "Backward", "log_every")
    parent, index = [backward, *batch.places((ExchangeHandler, ClipHandler))][-1]
    yield parent, index + 1, GradientLogHandler(every)
    rows = StepRowHandler(every, eval_every)
    yield *place_of(ctx, batch, "StepEnd", "log_every"), rows
    yield *place_of(ctx, epoch, "EpochEnd", "log_every"), LastRowHandler(rows)


def _watch(ctx: Context, model: Any, options: Mapping[str, Any]) -> monitor.Watch:
    watching = monitor.watch(model, ctx.run.optimizer, ctx.run.scaler or None, **options)
    Host(watching).start(ctx.global_step)
    return watching


def _validation_of(ctx: Context, epoch: list[Any]) -> list[Any]:
    """The epoch's validation handlers: from Status("val") through the next Iteration."""
    starts = [i for i, child in enumerate(epoch) if getattr(child, "status", None) == "val"]
    places = places_of(ctx, epoch, "Iteration")
    loops = [i for parent, i in places if parent is epoch and starts and i > starts[0]]
    if not loops:
        raise ValueError("eval_every needs the validation handlers, but the pipeline has none.")
    return epoch[starts[0] : loops[0] + 1]
