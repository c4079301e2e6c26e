"""The conditions' identities and parameters, and mindinsight's exceptions."""

import pytest

from pystate import debugger

RANGE = "range_start_inclusive range_end_inclusive range_percentage_lt range_percentage_gt"


@pytest.mark.parametrize(
    ("name", "number", "parameters", "given", "defaults"),
    [
        ("OperatorOverflow", 2, "", {}, {}),
        ("TensorOverflow", 13, "", {}, {}),
        ("TensorTooLarge", 15, "abs_mean_gt max_gt min_gt mean_gt", {"max_gt": 1}, {}),
        ("TensorTooSmall", 16, "abs_mean_lt max_lt min_lt mean_lt", {"min_lt": 1}, {}),
        ("TensorAllZero", 17, "zero_percentage_ge", {"zero_percentage_ge": 50}, {}),
        (
            *("TensorChangeAboveThreshold", 18, "abs_mean_update_ratio_gt epsilon"),
            *({"abs_mean_update_ratio_gt": 1}, {"epsilon": 1e-9}),
        ),
        (
            *("TensorChangeBelowThreshold", 19, "abs_mean_update_ratio_lt epsilon"),
            *({"abs_mean_update_ratio_lt": 1}, {"epsilon": 1e-9}),
        ),
        ("TensorUnchanged", 20, "rtol atol equal_nan", {}, {"rtol": 1e-5, "atol": 1e-8}),
        ("TensorRange", 21, f"{RANGE} max_min_lt max_min_gt", {"max_min_lt": 1}, {}),
    ],
)
def test_identity_and_parameters(name, number, parameters, given, defaults):
    condition = getattr(debugger, f"{name}Condition")(**given)
    assert (condition.name, condition.condition_id) == (name, number)
    assert (condition.param_names, condition.param_dict) == (parameters.split(), given | defaults)
    assert debugger.Watchpoint([], condition).condition is condition


def test_the_base_class_has_no_identity():
    assert debugger.ConditionBase().param_dict == {}
    for attribute in ("name", "condition_id"):
        with pytest.raises(NotImplementedError):
            getattr(debugger.ConditionBase(), attribute)


def test_the_exceptions_of_mindinsight(tmp_path):
    with pytest.raises(debugger.DebuggerParamValueError, match="needs at least one of"):
        debugger.TensorTooSmallCondition()
    with pytest.raises(debugger.DebuggerParamValueError, match="needs range_start_inclusive"):
        debugger.TensorRangeCondition(range_percentage_lt=5)
    with pytest.raises(debugger.DebuggerParamTypeError, match="max_gt is '1'"):
        debugger.TensorTooLargeCondition(max_gt="1")
    with pytest.raises(debugger.RankDirNotFound, match="holds no dump"):
        debugger.DumpAnalyzer(dump_dir=tmp_path)
    (tmp_path / "rank_0" / ".dump_metadata").mkdir(parents=True)
    with pytest.raises(debugger.DebuggerJsonFileParseError, match=r"data_dump\.json must give"):
        debugger.DumpAnalyzer(tmp_path)
