"""Record the tensors of a run, then read them or check watchpoints over them offline.

`record` writes a dump, and `DumpAnalyzer` reads it. The API follows `mindinsight.debugger`.
"""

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
