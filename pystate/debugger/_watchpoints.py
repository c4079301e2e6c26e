"""Watchpoints, their hits, and the error codes of a check that fails."""

from collections.abc import Iterable
from dataclasses import dataclass

from pystate.debugger._conditions import ConditionBase
from pystate.debugger._errors import list_of, of_type
from pystate.debugger._nodes import DebuggerTensor

HAS_NAN, HAS_INF, NO_PREVIOUS, NO_HISTORY, NO_VALUE = 1, 2, 4, 16, 32
_MESSAGES = {
    HAS_NAN: "Tensor contains NaN.",
    HAS_INF: "A tensor contains +/-INF.",
    NO_PREVIOUS: "The previous step value cannot be found.",
    NO_HISTORY: "Graph history file is not available.",
    NO_VALUE: "Tensor has no value.",
}


class Watchpoint:
    """A condition and the tensors to check it on, for `DumpAnalyzer.check_watchpoints`.

    Args:
        tensors: The tensors to check, such as those that `DumpAnalyzer.select_tensors` returns.
        condition: What to look for, such as `TensorOverflowCondition()`.

    Raises:
        DebuggerParamTypeError: `tensors` is not an iterable of DebuggerTensors, or `condition` is
            not a condition.
    """

    def __init__(self, tensors: Iterable[DebuggerTensor], condition: ConditionBase) -> None:
        checked = list_of("tensors", tensors, DebuggerTensor)
        self._tensors = tensors if isinstance(tensors, (list, tuple)) else checked
        self._condition = of_type("condition", condition, ConditionBase)

    @property
    def tensors(self) -> Iterable[DebuggerTensor]:
        """The tensors to check."""
        return self._tensors

    @property
    def condition(self) -> ConditionBase:
        """The condition to check them for."""
        return self._condition


@dataclass(frozen=True)
class WatchpointHit:
    """A tensor that meets a watchpoint's condition, or that could not be checked against it.

    `DumpAnalyzer.check_watchpoints` returns these. Print one for a full description.

    Attributes:
        tensor: The tensor that was checked.
        error_code: 0 if the condition is met. Otherwise the check failed, and this is a sum of
            flags: 1 (the tensor has a NaN), 2 (it has an inf), 4 (it has no previous value),
            16 (a MindSpore dump has no execution history) and 32 (it has no stored value).
    """

    tensor: DebuggerTensor
    error_code: int
    _condition: ConditionBase
    _detail: ConditionBase | None

    @property
    def error_msg(self) -> list[str]:
        """A message for each flag in `error_code`. It is empty if the condition is met."""
        return [message for bit, message in _MESSAGES.items() if self.error_code & bit]

    def get_threshold(self) -> ConditionBase:
        """Return the watchpoint's condition, with the thresholds that were set."""
        return self._condition

    def get_hit_detail(self) -> ConditionBase | None:
        """Return the values that met the condition, or None if the check failed.

        The result is a condition of the same class, whose `param_dict` holds the tensor's actual
        value for each threshold that was crossed.
        """
        return self._detail

    def __str__(self) -> str:
        event, detail = "triggered", f"Hit detail: {self._detail}"
        if self.error_code:
            event, detail = "check failed", f"Error detail: {self.error_msg}"
        head = f"Watchpoint {self._condition.name} {event} on tensor:"
        return f"{head}\n{self.tensor}\nThreshold: {self._condition}\n{detail}"
