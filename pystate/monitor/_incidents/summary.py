"""The modules' ranges over several steps, as a table or for a logger."""

from collections.abc import Iterable

import torch

from pystate._common.text import dtype_name, table
from pystate.monitor._live.step_scans import Range, StepRanges

_NARROW = {"fp16": torch.float16, "fp8": torch.float8_e4m3fn}


def overall(tables: Iterable[dict[str, Range]]) -> dict[str, Range]:
    found: dict[str, Range] = {}
    for name, one in (item for ranges in tables for item in ranges.items()):
        old = found.get(name, one._replace(nonfinite=0))
        low, high = min(one.min_nonzero, old.min_nonzero), max(one.max_finite, old.max_finite)
        found[name] = Range(low, high, one.nonfinite + old.nonfinite, one.dtype)
    return found


def describe_ranges(history: list[StepRanges]) -> str:
    outputs = overall(one.outputs for one in history)
    gradients = overall(one.gradients for one in history)
    if not outputs:
        return "No module has been scanned yet."
    rows = [("module", "dtype", "smallest", "largest", "gradient", *_NARROW)]
    for name, one in outputs.items():
        gradient = f"{gradients[name].max_finite:.2e}" if name in gradients else ""
        numbers = f"{one.min_nonzero:.2e}", f"{one.max_finite:.2e}", gradient
        verdicts = [_fit(one, dtype) for dtype in _NARROW.values()]
        rows.append((name or "(model)", dtype_name(one.dtype), *numbers, *verdicts))
    return table(rows)


def flat_metrics(ranges: StepRanges) -> dict[str, float]:
    tables = {"output": ranges.outputs, "gradient": ranges.gradients}
    return {
        f"{kind}_max/{name or 'model'}": one.max_finite
        for kind, by_module in tables.items()
        for name, one in by_module.items()
    }


def _fit(one: Range, dtype: torch.dtype) -> str:
    limits = torch.finfo(dtype)
    if one.max_finite > limits.max:
        return "overflows"
    return "underflows" if 0 < one.max_finite < limits.tiny else "fits"
