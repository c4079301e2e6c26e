"""The context: all the state that handlers and callbacks share. Unset fields read as NOTHING."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pystate.trainer._core.parsers import IndexParser
from pystate.trainer._core.run_state import RunState
from pystate.trainer._core.unread import UnreadLosses
from pystate.trainer._torch_lib.base import NOTHING, Base, MultiConst, logger

STOCK_HANDLERS: dict[str, type] = {}
"""The stock handler classes by short name, such as "Forward".

`_pipelines` fills this in, since the handlers import this module.
"""


class TempContext(Base):
    """The base class of a group of context fields that can be reset together."""

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        """Reset the declared fields to their defaults, and delete all others."""
        vars(self).clear()
        for kind in type(self).__mro__:
            # An unset field would read as NOTHING too, but through the slow `__getattr__`.
            vars(self).update(dict.fromkeys(getattr(kind, "__annotations__", ()), NOTHING))


class StepContext(TempContext):
    """The fields of the current batch, as `ctx.step`. They are reset for each pass over a loader.

    Attributes:
        batch: The batch as the loader gave it.
        x: The model's input, before it is moved to the device.
        y_true: The target, on the device.
        y_pred: The model's output.
        extra: The third value that the data parser returned.
        loss: The batch's loss, before any scaling for accumulation or fp16.
        weight: How many items the loss is a mean over, such as samples or target tokens.
        metrics: The batch's metrics by name.
        grad_norm: The gradient norm before clipping. It is set only if gradients are clipped.
        current: The index of the batch in this pass, from 0.
        total: This rank's number of batches in the pass. For a loader without a length, it is
            NOTHING until the last batch.
        progress: The pair `(current, total)`.
        time: The value of `time.time()` at the start of the batch.
        filler: Whether this rank has run out of data, and repeats a batch that does not count.
        updated: Whether this batch has ended an optimizer step.
    """

    batch: Any
    x: Any
    y_true: Any
    y_pred: Any
    extra: Any
    loss: Any
    weight: Any
    metrics: Any
    grad_norm: Any
    current: Any
    total: Any
    progress: Any
    time: Any
    filler: Any
    updated: Any

    def __getstate__(self) -> dict[str, Any]:
        # Tensors with an autograd graph cannot be copied.
        return vars(self) | {"y_pred": NOTHING, "loss": NOTHING}


class _Mean:
    """A field of `EpochContext` that first takes in the losses that are still on a GPU."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, epoch: Any, owner: type | None = None) -> Any:
        if epoch is None:
            return self
        epoch._unread.read()
        return vars(epoch).get(self._name, NOTHING)

    def __set__(self, epoch: Any, value: Any) -> None:
        epoch._unread.read()
        epoch.__dict__[self._name] = value


class EpochContext(TempContext):
    """The fields of the current epoch, as `ctx.epoch`.

    The means cover this rank's batches while a pass runs, and all ranks' once it has ended.

    Attributes:
        total: The number of epochs to run, or NOTHING if only `max_steps` limits the run.
        current: The index of the epoch, from 0.
        train_loss: The running mean of the training loss.
        train_metrics: The running means of the training metrics, by name.
        eval_loss: The mean loss of the latest validation or evaluation.
        eval_metrics: Its metrics by name. In validation, the names start with "val_".
    """

    total: Any
    current: Any
    train_loss: Any = _Mean()
    train_metrics: Any
    eval_loss: Any = _Mean()
    eval_metrics: Any

    def initialize(self) -> None:
        super().initialize()
        self._unread = UnreadLosses()

    def __getstate__(self) -> dict[str, Any]:
        self._unread.read()
        return vars(self)


class RunContext(TempContext):
    """The pipelines and the settings of a Proxy, as `ctx.run`. Set them with `Proxy.build`.

    Attributes:
        train: The pipeline that `Proxy.train` runs, a `HandlerContainer`.
        eval: The pipeline that `Proxy.eval` runs.
        predict: The pipeline that `Proxy.predict` runs.
        optimizer: The optimizer.
        loss: The loss function.
        grad_acc: The number of batches per optimizer step. The default is 1.
        lr: The rate that was passed to `build`. The current rate is in the optimizer.
        lr_decay: The learning-rate schedule.
        train_provider: The `DataProvider` of the training data.
        eval_provider: The `DataProvider` for validation, evaluation and prediction.
        data_parser: The `DataParser`. The default is an `IndexParser`.
        callbacks: A `CallbackContainer`.
        metrics: A `MetricContainer`.
        lr_decay_interval: "epoch" or "step". NOTHING acts as "epoch".
        lr_decay_monitor: The name of the result that a ReduceLROnPlateau follows.
        precision: "fp16" or "bf16", or NOTHING without mixed precision.
        max_grad_norm: The norm that the gradients are clipped to.
        scaler: The GradScaler, under fp16.
        watch: The `Watch` of the latest `train` call, if that call used one.
    """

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
        self.grad_acc = 1
        self.data_parser = IndexParser()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": NOTHING}  # a copy of the model is not watched


class HandlerContext(TempContext):
    """The handler classes that the pipelines are assembled from, as `ctx.handler`.

    A stock class is stored under its name without "Handler", such as `Forward` or `Loss`, and
    `HandlerContainer` as `Container`. To use your own class, assign it and call
    `Proxy.build_train`, `build_eval` or `build_predict`.
    """

    def initialize(self) -> None:
        super().initialize()
        self.from_dict(STOCK_HANDLERS)


class CustomContext(TempContext):
    """A place for your own fields, as `ctx.custom`. Checkpoints do not save it."""


class InnerContext(TempContext):
    """The trainer's internal fields, as `ctx.inner`.

    Attributes:
        training_modes: The modules that were already in eval mode when an evaluation began.
        means: The running sums behind the mean loss and metrics, for each status.
        ended: Whether the callbacks' `end` hook has run, or is not due.
    """

    training_modes: Any
    means: Any
    ended: Any


class Context(Base):
    """The state that handlers and callbacks share, which they receive as `ctx`.

    `Proxy` is a subclass. A field that is not set reads as NOTHING.

    Attributes:
        device: The device that batches are moved to.
        model: The model. While several ranks train, it may be a DDP wrapper around your model.
        status: The `Status` of the current phase. Its `str` is "TRAIN", "VAL", "EVAL" or "PREDICT".
        dataset: The loader of the current phase.
        run: The pipelines and settings, a `RunContext`.
        epoch: The current epoch, an `EpochContext`.
        step: The current batch, a `StepContext`.
        handler: The handler classes, a `HandlerContext`.
        custom: Your own fields, a `CustomContext`.
        inner: The trainer's internal fields, an `InnerContext`.
    """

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
        self.run = RunContext()
        self.epoch = EpochContext()
        self.step = StepContext()
        self.handler = HandlerContext()
        self.custom = CustomContext()
        self.inner = InnerContext()
        self._run_state = RunState()

    @property
    def global_step(self) -> int:
        """The number of optimizer steps so far, including those before a resume."""
        return self._run_state.steps

    @property
    def history(self) -> list[dict[str, float]]:
        """The results of each epoch so far, and the per-step rows of `log_every`."""
        return self._run_state.history

    def stop(self) -> None:
        """End training after this optimizer step. It is enough for one rank to call this."""
        self._run_state.request_stop()

    def ctx_check(self, items: str | Sequence[str], silent: bool = True) -> bool:
        """Return whether all the given fields are set, and log each one that is not.

        Args:
            items: A dotted path such as "step.loss", or a sequence of them.
            silent: True logs at DEBUG level, and False at WARNING level.
        """
        paths = [items] if isinstance(items, str) else items
        missing = [path for path in paths if not self.check(path)]
        for item in missing:
            logger.log(logging.DEBUG if silent else logging.WARNING, "ctx.%s is not set.", item)
        return not missing


# Without these, help() would show the docstring of each property's attrgetter.
Context.run.__doc__ = "The pipelines and settings, a `RunContext`."
Context.epoch.__doc__ = "The current epoch, an `EpochContext`."
Context.step.__doc__ = "The current batch, a `StepContext`."
Context.custom.__doc__ = "Your own fields, a `CustomContext`."
Context.inner.__doc__ = "The trainer's internal fields, an `InnerContext`."
Context.handler.__doc__ = "The handler classes, a `HandlerContext`."
