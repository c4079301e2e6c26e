"""The conditions that a watchpoint can look for."""

import copy
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar

from pystate.debugger._errors import DebuggerParamTypeError, DebuggerParamValueError
from pystate.kernels import Stats

# A threshold's name is a quantity followed by a comparison, as in "abs_mean_gt".
_COMPARISONS = {"gt": operator.gt, "lt": operator.lt, "ge": operator.ge}
_QUANTITIES: dict[str, Callable[[Any, dict[str, float]], float]] = {
    "abs_mean": lambda stats, _: stats.abs_mean,
    "max": lambda stats, _: stats.max,
    "min": lambda stats, _: stats.min,
    "mean": lambda stats, _: stats.mean,
    "max_min": lambda stats, _: stats.max - stats.min,
    "range_percentage": lambda stats, _: 100 * stats.range_count / stats.numel,
    "zero_percentage": lambda stats, _: 100 * stats.zero_count / stats.numel,
    "abs_mean_update_ratio": lambda stats, settings: _ratio(
        stats.mean_change, stats.previous_abs_mean + settings["epsilon"]
    ),
}


class ConditionBase:
    """The base class of the conditions that a `Watchpoint` takes.

    Use one of the provided subclasses: `check_watchpoints` cannot evaluate a direct subclass of
    your own. A condition with several thresholds is met as soon as one of them is crossed.

    Only the two overflow conditions can judge a tensor that holds a NaN or an inf. The others give
    a hit with an `error_code` for it. So does a condition that compares with the previous
    iteration, if that has no value for the tensor.
    """

    @property
    def name(self) -> str:
        """The kind of condition, such as "TensorTooLarge"."""
        raise NotImplementedError

    @property
    def condition_id(self) -> int:
        """MindInsight's number for this kind of condition."""
        raise NotImplementedError

    @property
    def param_dict(self) -> dict[str, float]:
        """The parameters that are set, by name.

        In the detail of a hit, it holds the tensor's actual value for each crossed threshold.
        """
        return {}

    def __str__(self) -> str:
        return str(self.param_dict)


class Condition(ConditionBase):
    """The implementation that the provided conditions share.

    The detail of a hit is a copy of the condition, with the tensor's values in `_actual`.
    """

    _id: ClassVar[int]
    _needs_previous = False  # whether it compares with the previous iteration
    _names: tuple[str, ...] = ()
    _settings: dict[str, float] = {}  # noqa: RUF012 (never changed in place)
    _actual: dict[str, float] | None = None

    @property
    def name(self) -> str:
        stock = next(kind for kind in type(self).__mro__ if "_id" in vars(kind))
        return stock.__name__.removesuffix("Condition")

    @property
    def condition_id(self) -> int:
        return self._id

    @property
    def param_names(self) -> list[str]:
        """The names of all parameters of this kind of condition, whether set or not."""
        return list(self._names)

    @property
    def param_dict(self) -> dict[str, float]:
        return dict(self._settings if self._actual is None else self._actual)

    def __str__(self) -> str:
        if self._actual is None:
            return super().__str__()
        if not self._actual:
            return "None."
        setting, actual = (
            ", ".join(f"{name} = {values[name]}" for name in self._actual)
            for values in (self._settings, self._actual)
        )
        return (
            f"The setting for watchpoint is {setting}. The actual value of the tensor is {actual}."
        )

    def _set(self, *, optional: bool = False, **values: Any) -> None:
        """Check and store the parameters. With `optional`, any one threshold is enough."""
        self._names = tuple(values)
        for name, value in values.items():
            if not (isinstance(value, numbers.Real) or (optional and value is None)):
                raise DebuggerParamTypeError(f"{name} is {value!r:.60}, but must be a number.")
        self._settings = {name: float(value) for name, value in values.items() if value is not None}
        if optional and not self._thresholds():
            names = ", ".join(name for name in values if name[-2:] in _COMPARISONS)
            raise DebuggerParamValueError(f"{type(self).__name__} needs at least one of {names}.")

    def _thresholds(self) -> dict[str, float]:
        return {name: value for name, value in self._settings.items() if name[-2:] in _COMPARISONS}

    def _query(self) -> dict[str, float]:
        """The fields of a Query that this condition needs to be set."""
        return {}

    def _judge(self, stats: Stats) -> "Condition | None":
        """The detail of a hit, or None if no threshold is crossed."""
        crossed = {}
        for name, threshold in self._thresholds().items():
            quantity, _, comparison = name.rpartition("_")
            actual = _QUANTITIES[quantity](stats, self._settings)
            if _COMPARISONS[comparison](actual, threshold):
                crossed[name] = actual
        return self._detail(crossed) if crossed else None

    def _detail(self, crossed: dict[str, float]) -> "Condition":
        detail = copy.copy(self)
        detail._actual = crossed
        return detail


class OperatorOverflowCondition(Condition):
    """Met where a NaN or an inf originates: by a non-finite result of finite inputs.

    The values of the operation's inputs must have been recorded. It is never met in a MindSpore
    dump.
    """

    _id = 2


class TensorOverflowCondition(Condition):
    """Met if the tensor holds any NaN or inf."""

    _id = 13


class TensorTooLargeCondition(Condition):
    """Met if any of the given statistics is above its threshold. None skips a statistic.

    Args:
        abs_mean_gt: The threshold for the mean of the absolute values.
        max_gt: The threshold for the maximum.
        min_gt: The threshold for the minimum.
        mean_gt: The threshold for the mean.

    Raises:
        DebuggerParamTypeError: A threshold is not a number.
        DebuggerParamValueError: No threshold is given.

    Example:
        >>> from pystate.debugger import TensorTooLargeCondition
        >>> TensorTooLargeCondition(max_gt=65504).param_dict
        {'max_gt': 65504.0}
    """

    _id = 15

    def __init__(
        self,
        abs_mean_gt: float | None = None,
        max_gt: float | None = None,
        min_gt: float | None = None,
        mean_gt: float | None = None,
    ) -> None:
        self._set(
            optional=True, abs_mean_gt=abs_mean_gt, max_gt=max_gt, min_gt=min_gt, mean_gt=mean_gt
        )


class TensorTooSmallCondition(Condition):
    """Met if any of the given statistics is below its threshold. None skips a statistic.

    Args:
        abs_mean_lt: The threshold for the mean of the absolute values.
        max_lt: The threshold for the maximum.
        min_lt: The threshold for the minimum.
        mean_lt: The threshold for the mean.

    Raises:
        DebuggerParamTypeError: A threshold is not a number.
        DebuggerParamValueError: No threshold is given.
    """

    _id = 16

    def __init__(
        self,
        abs_mean_lt: float | None = None,
        max_lt: float | None = None,
        min_lt: float | None = None,
        mean_lt: float | None = None,
    ) -> None:
        self._set(
            optional=True, abs_mean_lt=abs_mean_lt, max_lt=max_lt, min_lt=min_lt, mean_lt=mean_lt
        )


class TensorAllZeroCondition(Condition):
    """Met if at least a given percentage of the elements are zero.

    Args:
        zero_percentage_ge: The percentage, from 0 to 100.

    Raises:
        DebuggerParamTypeError: The percentage is not a number.
    """

    _id = 17

    def __init__(self, zero_percentage_ge: float) -> None:
        self._set(zero_percentage_ge=zero_percentage_ge)


class TensorChangeAboveThresholdCondition(Condition):
    """Met if the tensor has changed too much since the previous recorded iteration.

    The update ratio is `mean(abs(x - previous)) / (mean(abs(previous)) + epsilon)`.

    Args:
        abs_mean_update_ratio_gt: The condition is met if the update ratio is above this.
        epsilon: Added to the denominator, which may otherwise be zero.

    Raises:
        DebuggerParamTypeError: An argument is not a number.
    """

    _id = 18
    _needs_previous = True

    def __init__(self, abs_mean_update_ratio_gt: float, epsilon: float = 1e-9) -> None:
        self._set(abs_mean_update_ratio_gt=abs_mean_update_ratio_gt, epsilon=epsilon)


class TensorChangeBelowThresholdCondition(Condition):
    """Met if the tensor has changed too little since the previous recorded iteration.

    The update ratio is `mean(abs(x - previous)) / (mean(abs(previous)) + epsilon)`.

    Args:
        abs_mean_update_ratio_lt: The condition is met if the update ratio is below this.
        epsilon: Added to the denominator, which may otherwise be zero.

    Raises:
        DebuggerParamTypeError: An argument is not a number.
    """

    _id = 19
    _needs_previous = True

    def __init__(self, abs_mean_update_ratio_lt: float, epsilon: float = 1e-9) -> None:
        self._set(abs_mean_update_ratio_lt=abs_mean_update_ratio_lt, epsilon=epsilon)


class TensorUnchangedCondition(Condition):
    """Met if the tensor is close to its value in the previous recorded iteration.

    Every element must be within `atol + rtol * abs(previous)` of its previous value.

    Args:
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Raises:
        DebuggerParamTypeError: A tolerance is not a number.
    """

    _id = 20
    _needs_previous = True

    def __init__(self, rtol: float = 1e-5, atol: float = 1e-8) -> None:
        self._set(rtol=rtol, atol=atol)
        self._names += ("equal_nan",)

    def _query(self) -> dict[str, float]:
        return self._settings

    def _judge(self, stats: Stats) -> Condition | None:
        return self._detail({}) if stats.close else None


class TensorRangeCondition(Condition):
    """Met if too few or too many elements lie in a range, or if `max - min` is out of bounds.

    One crossed threshold is enough, and None skips a threshold. Percentages run from 0 to 100.

    Args:
        range_start_inclusive: The lower end of the range. Both percentages need it.
        range_end_inclusive: The upper end of the range. Both percentages need it.
        range_percentage_lt: Met if the percentage of elements in the range is below this.
        range_percentage_gt: Met if the percentage of elements in the range is above this.
        max_min_lt: Met if the maximum minus the minimum is below this.
        max_min_gt: Met if the maximum minus the minimum is above this.

    Raises:
        DebuggerParamTypeError: An argument is not a number.
        DebuggerParamValueError: No threshold is given, or a percentage is given without both ends
            of the range.
    """

    _id = 21

    def __init__(
        self,
        range_start_inclusive: float | None = None,
        range_end_inclusive: float | None = None,
        range_percentage_lt: float | None = None,
        range_percentage_gt: float | None = None,
        max_min_lt: float | None = None,
        max_min_gt: float | None = None,
    ) -> None:
        self._set(
            optional=True,
            range_start_inclusive=range_start_inclusive,
            range_end_inclusive=range_end_inclusive,
            range_percentage_lt=range_percentage_lt,
            range_percentage_gt=range_percentage_gt,
            max_min_lt=max_min_lt,
            max_min_gt=max_min_gt,
        )
        if self._counts_range() and (range_start_inclusive is None or range_end_inclusive is None):
            raise DebuggerParamValueError(
                "A range percentage needs range_start_inclusive and range_end_inclusive."
            )

    def _counts_range(self) -> bool:
        return any(name.startswith("range_percentage") for name in self._settings)

    def _query(self) -> dict[str, float]:
        if not self._counts_range():
            return {}
        return {
            "low": self._settings["range_start_inclusive"],
            "high": self._settings["range_end_inclusive"],
        }


def _ratio(change: float, size: float) -> float:
    """Divide as floating point does: by zero, the result is inf or NaN instead of an error."""
    return change / size if size else math.inf * change
