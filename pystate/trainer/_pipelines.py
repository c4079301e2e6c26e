"""Assembles the three pipelines, and fits the handlers of options into them."""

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
            *(loops.EpochIterationHandler, loops.IterationHandler),
            *(loops.DatasetHandler, loops.StatusHandler, loops.BeginHandler, loops.EndHandler),
            *(loops.StepBeginHandler, loops.StepEndHandler),
            *(loops.EpochBeginHandler, loops.EpochEndHandler),
            *(steps.ForwardHandler, steps.LossHandler, steps.BackwardHandler),
            *(steps.OptimizerHandler, schedules.LRDecayHandler),
            *(results.MetricsHandler, results.AverageHandler, DisplayHandler),
        )
    },
}


def training(h: Any) -> Any:
    batch = [h.StepBegin(), h.Forward(), h.Loss(), h.Optimizer([h.Backward()]), h.Metrics()]
    validation_batch = [h.Forward(), h.Loss(), h.Metrics(), h.Average("avg"), h.Display()]
    epoch = [
        *(h.EpochBegin(), h.Status("train"), h.Dataset(), h.Average("clear")),
        h.Iteration([*batch, h.Average("avg"), h.Display(), h.StepEnd()]),
        *(h.LRDecay(), h.Status("val"), h.Dataset(), h.Average("clear")),
        *(h.Iteration(validation_batch), h.EpochEnd()),
    ]
    return h.Container([h.Begin(), h.EpochIteration(epoch), h.End()])


def evaluation(h: Any, status: str) -> Any:
    scoring = [h.Loss(), h.Metrics()] if status == "eval" else []
    batch = [h.StepBegin(), h.Forward(), *scoring, h.Display(), h.StepEnd()]
    return h.Container([h.Begin(), h.Status(status), h.Dataset(), h.Iteration(batch), h.End()])


def place_of(ctx: Context, pipeline: Any, name: str, option: str) -> tuple[Any, int]:
    """Of the first handler of the stock class, or of the user's in its stead."""
    for parent, index in places_of(ctx, pipeline, name):
        return parent, index
    raise ValueError(f"{option} needs a {name} handler in the pipeline, but it has none.")


def fit_build_options(ctx: Context) -> None:
    """Make the pipelines match `precision`, `max_grad_norm` and `lr_decay_interval`."""
    run = ctx.run
    for pipeline in filter(None, (run.train, run.eval, run.predict)):
        for kind in (steps.ClipHandler, schedules.StepLRDecayHandler, steps.AutocastHandler):
            for parent, index in reversed(list(pipeline.places(kind))):
                if getattr(parent[index], "_fitted", False):
                    parent[index : index + 1] = (
                        parent[index] if kind is steps.AutocastHandler else []
                    )
        for parent, start in list(places_of(ctx, pipeline, "Forward")) if run.precision else ():
            stop = max([start, *(i for one, i in places_of(ctx, parent, "Loss") if one is parent)])
            autocast = _fitted(steps.AutocastHandler(parent[start : stop + 1]))
            autocast.precision, parent[start : stop + 1] = run.precision, [autocast]
    if run.max_grad_norm is not NOTHING:
        parent, index = place_of(ctx, run.train, "Backward", "max_grad_norm")
        parent.insert(index + 1, _fitted(steps.ClipHandler(run.max_grad_norm)))
    if run.lr_decay_interval == "step":
        parent, index = place_of(ctx, run.train, "Optimizer", "lr_decay_interval")
        parent.insert(index + 1, _fitted(schedules.StepLRDecayHandler()))


@contextmanager
def inserted(parent: list[Any], index: int, handler: Any) -> Iterator[None]:
    parent.insert(index, handler)
    try:
        yield
    finally:
        parent[:] = [one for one in parent if one is not handler]


def from_forward_to_optimizer(ctx: Context, option: str) -> tuple[Any, int, int]:
    """The container of both, and their positions in it."""
    batch, stop = place_of(ctx, ctx.run.train, "Optimizer", option)
    start = next(
        i for i, one in enumerate(batch) if any(places_of(ctx, HandlerContainer([one]), "Forward"))
    )
    return batch, start, stop


@contextmanager
def around_the_gradient(ctx: Context, make: Callable[[list[Any]], Any]) -> Iterator[None]:
    """Move all from Forward to Backward into one container, which stands before the optimizer."""
    batch, start, stop = from_forward_to_optimizer(ctx, "watch")
    optimizer = batch[stop]
    count = 1 + place_of(ctx, optimizer, "Backward", "watch")[1]
    before, inside = batch[start:stop], optimizer[:count]
    container = make([*before, *inside])
    batch[start:stop], optimizer[:count] = [container], []
    try:
        yield
    finally:
        at = next(index for index, one in enumerate(batch) if one is container)
        batch[at : at + 1], optimizer[:0] = before, inside


def places_of(ctx: Context, pipeline: Any, name: str) -> Iterator[tuple[Any, int]]:
    own = ctx.handler[name]
    kinds = (STOCK_HANDLERS[name], own) if isinstance(own, type) else STOCK_HANDLERS[name]
    return pipeline.places(kinds)  # type: ignore[no-any-return]


def _fitted(handler: Any) -> Any:
    handler._fitted = True
    return handler
