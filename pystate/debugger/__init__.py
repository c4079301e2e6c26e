"""Record a run, and check watchpoints over it afterwards. The names are mindinsight's."""

from pystate.debugger._analyzer import DumpAnalyzer
from pystate.debugger._conditions import (
    ConditionBase,
    OperatorOverflowCondition,
    TensorAllZeroCondition,
    TensorChangeAboveThresholdCondition,
    TensorChangeBelowThresholdCondition,
    TensorOverflowCondition,
    TensorRangeCondition,
    TensorTooLargeCondition,
    TensorTooSmallCondition,
    TensorUnchangedCondition,
)
from pystate.debugger._errors import (
    DebuggerJsonFileParseError,
    DebuggerParamTypeError,
    DebuggerParamValueError,
    DumpError,
    RankDirNotFound,
)
from pystate.debugger._nodes import DebuggerTensor, Node
from pystate.debugger._record import record
from pystate.debugger._summary import Summary
from pystate.debugger._watchpoints import Watchpoint, WatchpointHit

__all__ = [
    "ConditionBase",
    "DebuggerJsonFileParseError",
    "DebuggerParamTypeError",
    "DebuggerParamValueError",
    "DebuggerTensor",
    "DumpAnalyzer",
    "DumpError",
    "Node",
    "OperatorOverflowCondition",
    "RankDirNotFound",
    "Summary",
    "TensorAllZeroCondition",
    "TensorChangeAboveThresholdCondition",
    "TensorChangeBelowThresholdCondition",
    "TensorOverflowCondition",
    "TensorRangeCondition",
    "TensorTooLargeCondition",
    "TensorTooSmallCondition",
    "TensorUnchangedCondition",
    "Watchpoint",
    "WatchpointHit",
    "record",
]
