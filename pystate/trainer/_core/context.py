"""Everything that handlers and callbacks share. What is not set reads as NOTHING."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pystate.trainer._core.parsers import IndexParser
from pystate.trainer._core.run_state import RunState
from pystate.trainer._torch_lib.base import NOTHING, Base, MultiConst, logger

STOCK_HANDLERS: dict[str, type] = {}
"""By their short names. The pipelines fill it, since every handler takes a Context."""


class TempContext(Base):
    """A group of fields, which `initialize` resets."""

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        vars(self).clear()
        for kind in type(self).__mro__:
            # Set, although they would read the same: a miss is slow.
            vars(self).update(dict.fromkeys(getattr(kind, "__annotations__", ()), NOTHING))


class StepContext(TempContext):
    batch: Any
    x: Any
    """Before it is moved to the device."""
    y_true: Any
    y_pred: Any
    extra: Any
    loss: Any
    weight: Any
    """What the loss is a mean over: the batch's samples, or its target tokens."""
    metrics: Any
    grad_norm: Any
    """Before clipping, if there is any."""
    current: Any
    total: Any
    """For a loader without a length, it is known at the last batch."""
    progress: Any
    time: Any
    filler: Any
    """Whether this rank has run out of data, and repeats a batch that does not count."""
    updated: Any
    """Whether this batch has ended a step of the optimizer."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"y_pred": NOTHING, "loss": NOTHING}  # a graph cannot be copied


class EpochContext(TempContext):
    total: Any
    current: Any
    train_loss: Any
    train_metrics: Any
    eval_loss: Any
    eval_metrics: Any


class RunContext(TempContext):
    train: Any
    eval: Any
    predict: Any
    optimizer: Any
    loss: Any
    grad_acc: Any
    lr: Any
    lr_decay: Any
    train_provider: Any
    eval_provider: Any
    data_parser: Any
    callbacks: Any
    metrics: Any
    lr_decay_interval: Any
    lr_decay_monitor: Any
    precision: Any
    max_grad_norm: Any
    scaler: Any
    watch: Any

    def initialize(self) -> None:
        super().initialize()
        self.grad_acc, self.data_parser = 1, IndexParser()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": NOTHING}  # a copy of the model is not watched


class HandlerContext(TempContext):
    """The classes that the pipelines are assembled from, by their short names."""

    def initialize(self) -> None:
        super().initialize()
        self.from_dict(STOCK_HANDLERS)


class CustomContext(TempContext):
    """For the user's own fields."""


class InnerContext(TempContext):
    """For pystate's."""

    training_modes: Any
    means: Any
    ended: Any


class Context(Base):
    if TYPE_CHECKING:
        run: RunContext
        epoch: EpochContext
        step: StepContext
        handler: Any
        custom: CustomContext
        inner: InnerContext
    else:
        run, epoch, step, handler, custom, inner = (MultiConst() for _ in range(6))

    def __init__(self) -> None:
        self.device: Any = NOTHING
        self.model: Any = NOTHING
        self.status: Any = NOTHING
        self.dataset: Any = NOTHING
        self.run, self.epoch, self.step = RunContext(), EpochContext(), StepContext()
        self.handler, self.custom, self.inner = HandlerContext(), CustomContext(), InnerContext()
        self._run_state = RunState()

    @property
    def global_step(self) -> int:
        """The optimizer steps of this training so far."""
        return self._run_state.steps

    @property
    def history(self) -> list[dict[str, float]]:
        """The results of each epoch so far; with `log_every`, also rows by step."""
        return self._run_state.history

    def stop(self) -> None:
        """End training after this optimizer step. One rank's call is enough."""
        self._run_state.request_stop()

    def ctx_check(self, items: str | Sequence[str], silent: bool = True) -> bool:
        """Whether each dotted path is set. One that is not is logged."""
        missing = [
            one for one in ([items] if isinstance(items, str) else items) if not self.check(one)
        ]
        for item in missing:
            logger.log(logging.DEBUG if silent else logging.WARNING, "ctx.%s is not set.", item)
        return not missing
