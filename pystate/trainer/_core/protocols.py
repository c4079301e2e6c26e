"""What users subclass: callbacks, metrics and data providers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pystate.callbacks import EvalPrediction
from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import BaseList, Count


class Callback:
    """Override the hooks of interest. Under several ranks, each runs on every rank."""

    def begin(self, ctx: Context) -> None:
        pass

    def end(self, ctx: Context) -> None:
        """Runs after an exception too."""

    def epoch_begin(self, ctx: Context) -> None:
        pass

    def epoch_end(self, ctx: Context) -> None:
        """Follows the epoch's validation."""

    def step_begin(self, ctx: Context) -> None:
        pass

    def step_end(self, ctx: Context) -> None:
        pass

    def validation_end(self, ctx: Context) -> None:
        """Follows a validation within an epoch, as `eval_every` makes."""

    def state_dict(self) -> dict[str, Any]:
        """What a Checkpoint should keep of this callback."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class LastCallback(Callback):
    """Runs after all the others, wherever it stands in the list."""


def _for_each(hook: str) -> Any:
    def call(self: "CallbackContainer", ctx: Context) -> None:
        for callback in self.flattened() if self else ():
            if (method := getattr(callback, hook, None)) is not None:
                method(ctx)

    return call


class CallbackContainer(BaseList[Callback], Callback):
    def __init__(self, callbacks: "Callback | Sequence[Callback] | None" = None) -> None:
        super().__init__(callbacks)
        for callback in self:
            if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
                raise TypeError(_describe_refused(callback))

    def flattened(self) -> list[Callback]:
        """In the order in which they run."""
        found = []
        for one in self:
            found += one.flattened() if type(one) is CallbackContainer else [one]
        return sorted(found, key=lambda one: isinstance(one, LastCallback))

    begin, end = _for_each("begin"), _for_each("end")
    epoch_begin, epoch_end = _for_each("epoch_begin"), _for_each("epoch_end")
    step_begin, step_end = _for_each("step_begin"), _for_each("step_end")
    validation_end = _for_each("validation_end")


_HOOKS = "begin", "end", "epoch_begin", "epoch_end", "step_begin", "step_end", "validation_end"


class Metric:
    """Implement `get`, which gives a batch's number, or a dict of numbers."""

    _number = Count()

    def __init__(self, name: str | None = None) -> None:
        self.name = f"metric_{self._number}" if name is None else name

    def get(self, ctx: Context) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must implement get(ctx).")

    def __call__(self, ctx: Context) -> dict[str, float]:
        return self._named(self.get(ctx))

    def _named(self, result: Any) -> dict[str, float]:
        if result is None:
            return {}
        if "name" not in vars(self):  # a subclass's __init__ has not called ours
            self.name = getattr(self, "name", None) or f"metric_{self._number}"
        values = result if isinstance(result, Mapping) else {self.name: result}
        return {name: _as_number(name, value) for name, value in values.items()}


class DatasetMetric(Metric):
    """One that needs all samples at once, such as an AUC. It runs in validation and `eval`.

    `function`, or a subclass's `compute`, gets an EvalPrediction of NumPy arrays.
    """

    def __init__(
        self, function: Callable[[EvalPrediction], Any] | None = None, name: str | None = None
    ) -> None:
        own = getattr(function, "__name__", "")
        super().__init__(name or (own if own.isidentifier() else None))
        self._function = function

    def get(self, ctx: Context) -> None:
        return None

    def compute(self, prediction: EvalPrediction) -> Any:
        if self._function is None:
            raise NotImplementedError(f"{type(self).__name__} must implement compute(prediction).")
        return self._function(prediction)


class MetricContainer(BaseList[Metric], Metric):
    """A plain function among the metrics is taken as a DatasetMetric."""

    def __init__(self, metrics: Any = None) -> None:
        super().__init__(metrics)
        for index, metric in enumerate(self):
            if isinstance(metric, type) or not callable(metric):
                raise TypeError(f"metrics holds {metric!r}, not a Metric or a function.")
            self[index] = metric if isinstance(metric, Metric) else DatasetMetric(metric)

    def get(self, ctx: Context) -> dict[str, float]:
        return {name: value for metric in self for name, value in metric(ctx).items()}

    def __call__(self, ctx: Context) -> dict[str, float]:
        return self.get(ctx)

    def over_datasets(self) -> list[DatasetMetric]:
        found: list[Metric] = []
        for one in self:
            found += one.over_datasets() if isinstance(one, MetricContainer) else [one]
        return [one for one in found if isinstance(one, DatasetMetric)]


class DataProvider:
    """Implement `get`, which gives a loader. It is asked for each epoch and phase."""

    def get(self, ctx: Context) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must implement get(ctx).")

    def __call__(self, ctx: Context) -> Any:
        return self.get(ctx)


class ConstantProvider(DataProvider):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def get(self, ctx: Context) -> Any:
        return self.dataset


M_SEQ = Metric | Sequence[Metric]


def _describe_refused(callback: Any) -> str:
    kind = callback if isinstance(callback, type) else type(callback)
    names = [one.__name__ for one in kind.__mro__]  # transformers has a class of this name too.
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
