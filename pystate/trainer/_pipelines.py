"""Assembles the train, eval and predict pipelines, and inserts the handlers that options need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pystate.trainer._core.context import STOCK_HANDLERS, Context
from pystate.trainer._core.handler import Handler, HandlerContainer
from pystate.trainer._handlers import loops, results, schedules, steps
from pystate.trainer._handlers.display import DisplayHandler
from pystate.trainer._torch_lib.base import NOTHING

STOCK_HANDLERS |= {
    "Handler": Handler,
    "Container": HandlerContainer,
    **{
        kind.__name__.removesuffix("Handler"): kind
        for kind in (
            loops.EpochIterationHandler,
            loops.IterationHandler,
            loops.DatasetHandler,
            loops.StatusHandler,
            loops.BeginHandler,
            loops.EndHandler,
            loops.StepBeginHandler,
            loops.StepEndHandler,
            loops.EpochBeginHandler,
            loops.EpochEndHandler,
            steps.ForwardHandler,
            steps.LossHandler,
            steps.BackwardHandler,
            steps.OptimizerHandler,
            schedules.LRDecayHandler,
            results.MetricsHandler,
            results.AverageHandler,
            DisplayHandler,
        )
    },
}


def training(h: Any) -> Any:
    """The training pipeline. `h` is the HandlerContext, which holds the handler classes."""
    batch = [h.StepBegin(), h.Forward(), h.Loss(), h.Optimizer([h.Backward()]), h.Metrics()]
    validation_batch = [h.Forward(), h.Loss(), h.Metrics(), h.Average("avg"), h.Display()]
    epoch = [
        h.EpochBegin(),
        h.Status("train"),
        h.Dataset(),
        h.Average("clear"),
        h.Iteration([*batch, h.Average("avg"), h.Display(), h.StepEnd()]),
        h.LRDecay(),
        h.Status("val"),
        h.Dataset(),
        h.Average("clear"),
        h.Iteration(validation_batch),
        h.EpochEnd(),
    ]
    return h.Container([h.Begin(), h.EpochIteration(epoch), h.End()])


def evaluation(h: Any, status: str) -> Any:
    """The pipeline for the status "eval" or "predict". `h` is the HandlerContext."""
    scoring = [h.Loss(), h.Metrics()] if status == "eval" else []
    batch = [h.StepBegin(), h.Forward(), *scoring, h.Display(), h.StepEnd()]
    return h.Container([h.Begin(), h.Status(status), h.Dataset(), h.Iteration(batch), h.End()])


def place_of(ctx: Context, pipeline: Any, name: str, option: str) -> tuple[Any, int]:
    """The first of `places_of`. If there is none, the error says that `option` needs one."""
    for parent, index in places_of(ctx, pipeline, name):
        return parent, index
    raise ValueError(f"{option} needs a {name} handler in the pipeline, but it has none.")


def apply_build_options(ctx: Context) -> None:
    """Make the pipelines match `precision`, `max_grad_norm` and `lr_decay_interval`."""
    run = ctx.run
    for pipeline in filter(None, (run.train, run.eval, run.predict)):
        _remove_build_handlers(pipeline)
        if run.precision:
            _add_autocast(ctx, pipeline)
    if run.max_grad_norm is not NOTHING:
        parent, index = place_of(ctx, run.train, "Backward", "max_grad_norm")
        parent.insert(index + 1, _from_build(steps.ClipHandler(run.max_grad_norm)))
    if run.lr_decay_interval == "step":
        parent, index = place_of(ctx, run.train, "Optimizer", "lr_decay_interval")
        parent.insert(index + 1, _from_build(schedules.StepLRDecayHandler()))


def _remove_build_handlers(pipeline: Any) -> None:
    """Remove the handlers that an earlier `apply_build_options` added, but not the user's."""
    for kind in (steps.ClipHandler, schedules.StepLRDecayHandler, steps.AutocastHandler):
        for parent, index in reversed(list(pipeline.places(kind))):
            if getattr(parent[index], "_from_build", False):
                children = parent[index] if kind is steps.AutocastHandler else []
                parent[index : index + 1] = children


def _add_autocast(ctx: Context, pipeline: Any) -> None:
    """Wrap the handlers from each Forward to the last Loss beside it in an AutocastHandler."""
    for parent, start in list(places_of(ctx, pipeline, "Forward")):
        losses = [i for container, i in places_of(ctx, parent, "Loss") if container is parent]
        stop = max([start, *losses])
        autocast = _from_build(steps.AutocastHandler(parent[start : stop + 1]))
        autocast.precision = ctx.run.precision
        parent[start : stop + 1] = [autocast]


@contextmanager
def inserted(parent: list[Any], index: int, handler: Any) -> Iterator[None]:
    """Keep a handler in a container for the duration of the block."""
    parent.insert(index, handler)
    try:
        yield
    finally:
        parent[:] = [child for child in parent if child is not handler]


def from_forward_to_optimizer(ctx: Context, option: str) -> tuple[Any, int, int]:
    """The container of the Optimizer handler, and the indices of Forward and Optimizer in it."""
    batch, stop = place_of(ctx, ctx.run.train, "Optimizer", option)
    start = next(
        i
        for i, child in enumerate(batch)
        if any(places_of(ctx, HandlerContainer([child]), "Forward"))
    )
    return batch, start, stop


@contextmanager
def wrapping_forward_and_backward(
    ctx: Context, make_container: Callable[[list[Any]], Any]
) -> Iterator[None]:
    """Within the block, the handlers from Forward to Backward share one container.

    That container stands just before the Optimizer handler.
    """
    batch, start, stop = from_forward_to_optimizer(ctx, "watch")
    optimizer = batch[stop]
    count = 1 + place_of(ctx, optimizer, "Backward", "watch")[1]
    before = batch[start:stop]
    inside = optimizer[:count]
    container = make_container([*before, *inside])
    batch[start:stop] = [container]
    optimizer[:count] = []
    try:
        yield
    finally:
        position = next(index for index, child in enumerate(batch) if child is container)
        batch[position : position + 1] = before
        optimizer[:0] = inside


def places_of(ctx: Context, pipeline: Any, name: str) -> Iterator[tuple[Any, int]]:
    """The container and index of each handler with this short name, such as "Forward".

    Both the stock class and the user's replacement for it in `ctx.handler` match.
    """
    configured = ctx.handler[name]
    kinds = (
        (STOCK_HANDLERS[name], configured) if isinstance(configured, type) else STOCK_HANDLERS[name]
    )
    return pipeline.places(kinds)  # type: ignore[no-any-return]


def _from_build(handler: Any) -> Any:
    """Mark a handler as added by `apply_build_options`, which may remove it again."""
    handler._from_build = True
    return handler
