"""Summarises the modules' value ranges, as a table or as metrics for a logger."""

from collections.abc import Iterable

import torch

from pystate._common.text import dtype_name, table
from pystate.monitor._records.scans import Range, StepRanges

_NARROW_DTYPES = {"fp16": torch.float16, "fp8": torch.float8_e4m3fn}


def merge_ranges(tables: Iterable[dict[str, Range]]) -> dict[str, Range]:
    """Combine the ranges of several steps into one range for each module."""
    merged: dict[str, Range] = {}
    for ranges in tables:
        for name, new in ranges.items():
            old = merged.get(name, new._replace(nonfinite=0))
            low = min(new.min_nonzero, old.min_nonzero)
            high = max(new.max_finite, old.max_finite)
            merged[name] = Range(low, high, new.nonfinite + old.nonfinite, new.dtype)
    return merged


def describe_ranges(history: list[StepRanges]) -> str:
    outputs = merge_ranges(sample.outputs for sample in history)
    gradients = merge_ranges(sample.gradients for sample in history)
    if not outputs:
        return "No module has been scanned yet."
    rows = [("module", "dtype", "smallest", "largest", "gradient", *_NARROW_DTYPES)]
    for name, span in outputs.items():
        gradient = f"{gradients[name].max_finite:.2e}" if name in gradients else ""
        numbers = f"{span.min_nonzero:.2e}", f"{span.max_finite:.2e}", gradient
        verdicts = [_fit(span, dtype) for dtype in _NARROW_DTYPES.values()]
        rows.append((name or "(model)", dtype_name(span.dtype), *numbers, *verdicts))
    return table(rows)


def flat_metrics(ranges: StepRanges) -> dict[str, float]:
    tables = {"output": ranges.outputs, "gradient": ranges.gradients}
    return {
        f"{kind}_max/{name or 'model'}": span.max_finite
        for kind, by_module in tables.items()
        for name, span in by_module.items()
    }


def _fit(span: Range, dtype: torch.dtype) -> str:
    """Say whether the range's largest magnitude lies among the normal numbers of `dtype`."""
    limits = torch.finfo(dtype)
    if span.max_finite > limits.max:
        return "overflows"
    return "underflows" if 0 < span.max_finite < limits.tiny else "fits"
