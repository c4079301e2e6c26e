"""The base classes that users subclass: callbacks, metrics and data providers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pystate.callbacks import EvalPrediction
from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import BaseList, Count


class Callback:
    """Hooks into a Proxy's `train`, `eval` or `predict`. Override the hooks that you need.

    Each hook receives the proxy as `ctx`, and runs on every rank. For transformers' Trainer, use
    `pystate.TrainerCallback` instead.

    Example:
        >>> import torch
        >>> from pystate.trainer import Callback, Proxy
        >>> class PrintSteps(Callback):
        ...     def epoch_end(self, ctx):
        ...         print(f"epoch {ctx.epoch.current}: {ctx.global_step} steps")
        >>> batches = [(torch.ones(4, 2), torch.zeros(4, 1))] * 3
        >>> proxy = Proxy(torch.nn.Linear(2, 1)).build(loss=torch.nn.MSELoss(), optimizer="sgd")
        >>> history = proxy.train(batches, 2, callbacks=PrintSteps())
        epoch 0: 3 steps
        epoch 1: 6 steps
    """

    def begin(self, ctx: Context) -> None:
        """Called with `ctx` at the start of `train`, `eval` or `predict`."""

    def end(self, ctx: Context) -> None:
        """Called with `ctx` at the end of `train`, `eval` or `predict`, even after an exception."""

    def epoch_begin(self, ctx: Context) -> None:
        """Called with `ctx` before each training epoch."""

    def epoch_end(self, ctx: Context) -> None:
        """Called with `ctx` after each training epoch and its validation."""

    def step_begin(self, ctx: Context) -> None:
        """Called with `ctx` before each batch, except the batches of a validation."""

    def step_end(self, ctx: Context) -> None:
        """Called with `ctx` after each batch, except the batches of a validation.

        `ctx.step.updated` says whether the batch has ended an optimizer step.
        """

    def validation_end(self, ctx: Context) -> None:
        """Called with `ctx` after each mid-epoch validation of `eval_every`.

        The validation at the end of an epoch is followed by `epoch_end` instead.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a `Checkpoint` should save for this callback."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned. A resume calls this before `begin`."""


class LastCallback(Callback):
    """A callback that runs after all the others, wherever it stands in the list."""


def _for_each(hook: str) -> Any:
    """Make the CallbackContainer method that calls `hook` on each callback."""

    def call(self: "CallbackContainer", ctx: Context) -> None:
        for callback in self.flattened() if self else ():
            if (method := getattr(callback, hook, None)) is not None:
                method(ctx)

    call.__doc__ = f"Call `{hook}(ctx)` on each callback that has this hook."
    return call


class CallbackContainer(BaseList[Callback], Callback):
    """A list of callbacks that acts as one callback.

    They run in order, except that a `Checkpoint` runs after all the others.

    Args:
        callbacks: A callback or a sequence of them. None makes an empty container.

    Raises:
        TypeError: An item is a class, or has none of the hooks of a `Callback`.
    """

    def __init__(self, callbacks: "Callback | Sequence[Callback] | None" = None) -> None:
        super().__init__(callbacks)
        for callback in self:
            if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
                raise TypeError(_describe_refused(callback))

    def flattened(self) -> list[Callback]:
        """Return the callbacks in the order in which they run, with nested containers expanded."""
        callbacks = []
        for callback in self:
            callbacks += callback.flattened() if type(callback) is CallbackContainer else [callback]
        return sorted(callbacks, key=lambda callback: isinstance(callback, LastCallback))

    begin = _for_each("begin")
    end = _for_each("end")
    epoch_begin = _for_each("epoch_begin")
    epoch_end = _for_each("epoch_end")
    step_begin = _for_each("step_begin")
    step_end = _for_each("step_end")
    validation_end = _for_each("validation_end")


_HOOKS = "begin", "end", "epoch_begin", "epoch_end", "step_begin", "step_end", "validation_end"


class Metric:
    """A metric that is computed for each batch. Subclass it and implement `get`.

    The reported result is the mean over the batches, weighted by their numbers of samples. For a
    metric that needs all samples at once, use `DatasetMetric`.

    Args:
        name: The key of the result, if `get` returns a single number. None gives a numbered name
            such as "metric_0".

    Example:
        >>> import torch
        >>> from pystate.trainer import Metric, Proxy
        >>> class Accuracy(Metric):
        ...     def get(self, ctx):
        ...         return (ctx.step.y_pred.argmax(1) == ctx.step.y_true).float().mean()
        >>> proxy = Proxy(torch.nn.Identity()).build(metrics=Accuracy("accuracy"))
        >>> proxy.eval([(torch.eye(2), torch.tensor([0, 0]))])
        {'accuracy': 0.5}
    """

    _number = Count()

    def __init__(self, name: str | None = None) -> None:
        self.name = f"metric_{self._number}" if name is None else name

    def get(self, ctx: Context) -> Any:
        """Return the value for the batch in `ctx.step`: a number, a dict of numbers, or None."""
        raise NotImplementedError(f"{type(self).__name__} must implement get(ctx).")

    def __call__(self, ctx: Context) -> dict[str, float]:
        return self._named(self.get(ctx))

    def _named(self, result: Any) -> dict[str, float]:
        """Convert what `get` or `compute` returned into floats by name."""
        if result is None:
            return {}
        if "name" not in vars(self):  # A subclass has not called Metric.__init__.
            self.name = getattr(self, "name", None) or f"metric_{self._number}"
        values = result if isinstance(result, Mapping) else {self.name: result}
        return {name: _as_number(name, value) for name, value in values.items()}


class DatasetMetric(Metric):
    """A metric that needs all samples at once, such as an AUC.

    It is computed at the end of each validation and each `eval`, but not on the training data. Pass
    a function, or subclass it and implement `compute`.

    Args:
        function: Takes an `EvalPrediction` of NumPy arrays, and returns a number or a dict of
            numbers.
        name: The key of the result, if that is a single number. None takes the function's name.
    """

    def __init__(
        self, function: Callable[[EvalPrediction], Any] | None = None, name: str | None = None
    ) -> None:
        function_name = getattr(function, "__name__", "")
        super().__init__(name or (function_name if function_name.isidentifier() else None))
        self._function = function

    def get(self, ctx: Context) -> None:
        """Ignore `ctx` and return None, since this metric has no value for a single batch."""
        return None

    def compute(self, prediction: EvalPrediction) -> Any:
        """Return a number or a dict of numbers for `prediction`, which holds all samples."""
        if self._function is None:
            raise NotImplementedError(f"{type(self).__name__} must implement compute(prediction).")
        return self._function(prediction)


class MetricContainer(BaseList[Metric], Metric):
    """A list of metrics that acts as one metric.

    Args:
        metrics: A `Metric`, a function, or a sequence of these. A function is wrapped in a
            `DatasetMetric`. None makes an empty container.

    Raises:
        TypeError: An item is a class, or cannot be called.
    """

    def __init__(self, metrics: Any = None) -> None:
        super().__init__(metrics)
        for index, metric in enumerate(self):
            if isinstance(metric, type) or not callable(metric):
                raise TypeError(f"metrics holds {metric!r}, not a Metric or a function.")
            self[index] = metric if isinstance(metric, Metric) else DatasetMetric(metric)

    def get(self, ctx: Context) -> dict[str, float]:
        """Return the values of all the metrics for the batch in `ctx.step`, by name."""
        return {name: value for metric in self for name, value in metric(ctx).items()}

    def __call__(self, ctx: Context) -> dict[str, float]:
        return self.get(ctx)

    def over_datasets(self) -> list[DatasetMetric]:
        """Return each `DatasetMetric` in this container and in nested ones."""
        metrics: list[Metric] = []
        for metric in self:
            metrics += metric.over_datasets() if isinstance(metric, MetricContainer) else [metric]
        return [metric for metric in metrics if isinstance(metric, DatasetMetric)]


class DataProvider:
    """Supplies a loader for each pass, so that the data can change from epoch to epoch.

    Subclass it, implement `get`, and pass an instance wherever a Proxy takes a loader.
    """

    def get(self, ctx: Context) -> Any:
        """Return an iterable of batches for the pass that `ctx` is about to start."""
        raise NotImplementedError(f"{type(self).__name__} must implement get(ctx).")

    def __call__(self, ctx: Context) -> Any:
        return self.get(ctx)


class ConstantProvider(DataProvider):
    """A data provider that always returns `dataset`, a loader or another iterable of batches."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def get(self, ctx: Context) -> Any:
        return self.dataset


M_SEQ = Metric | Sequence[Metric]


def _describe_refused(callback: Any) -> str:
    kind = callback if isinstance(callback, type) else type(callback)
    # Classes are compared by name, since transformers has its own TrainerCallback.
    names = [base.__name__ for base in kind.__mro__]
    if "TrainerCallback" not in names:
        return f"callbacks holds {callback!r}, not an instance of Callback."
    hint = " To watch a Proxy's run, pass train(watch=True)." if "WatchCallback" in names else ""
    return (
        f"callbacks holds {kind.__name__}, a TrainerCallback. That kind, with hooks such as "
        "on_step_end, is for transformers' Trainer or a CallbackHandler. A Proxy takes a "
        f"pystate.trainer.Callback, with hooks such as step_end(ctx).{hint}"
    )


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value + 0)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The metric {name!r} gave {value!r:.60}, which is not a number.") from None
