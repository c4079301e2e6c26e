"""Renders the self-contained HTML page of an incident, or of a healthy run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pystate._common.pages import LogAxis, render_page
from pystate._common.text import dtype_name
from pystate.monitor._incidents.charts import charts_of
from pystate.monitor._incidents.incident import Incident, advice_for
from pystate.monitor._incidents.summary import merge_ranges
from pystate.monitor._records.damage import describe_damage
from pystate.monitor._records.scans import Range, StepRanges

REPORT = "report.html"
_MAX_STEPS = 64
_ROWS_IN_VIEW = 40  # Further rows are folded away.
_MAX_ROWS = 2500
_MIN_ORDER, _MAX_ORDER = -3, 6  # Each order of magnitude in this range has a colour of its own.
_WIDTH, _HEIGHT = 720, 200


def render(
    incident: Incident | None,
    history: Sequence[StepRanges],
    curves: dict[str, Any] | None = None,
    notes: Sequence[str] = (),
) -> str:
    """Return the page's HTML. `incident` is None for a healthy run."""
    # A long history is thinned out from its end, so that the latest step is always shown.
    stride = max(1, math.ceil(len(history) / _MAX_STEPS))
    steps = list(history)[::-stride][::-1]
    ranges = merge_ranges(sample.outputs for sample in steps)
    largest_first = sorted(ranges, key=lambda name: -ranges[name].max_finite)
    # The subject is the module that gets a chart of its own.
    subject = next(iter(largest_first), None)
    if incident and incident.module in ranges:
        subject = incident.module
    chosen = list(dict.fromkeys([subject, *largest_first]))
    in_view = set(chosen[:_ROWS_IN_VIEW])
    folded = set(chosen[_ROWS_IN_VIEW:_MAX_ROWS])

    def rows(names: set[Any]) -> list[Any]:
        return [
            (name, ranges[name].max_finite, [_shade(sample.outputs.get(name)) for sample in steps])
            for name in ranges
            if name in names
        ]

    backward = incident is not None and incident.phase == "backward"
    tables = [(sample.step, sample.gradients if backward else sample.outputs) for sample in steps]
    details = incident.details if incident else {}
    return render_page(
        Path(__file__).with_name("report.html"),
        incident=incident,
        charts=curves and charts_of(curves, incident.step if incident else None),
        damage=incident and describe_damage(incident.damage),
        advice=incident and advice_for(incident),
        notes=[*details.get("divergence", ()), *details.get("notes", ()), *notes],
        steps=[sample.step for sample in steps],
        in_view=rows(in_view),
        folded=rows(folded),
        left_out=max(0, len(ranges) - _MAX_ROWS),
        orders=range(_MIN_ORDER, _MAX_ORDER + 1),
        subject=subject,
        charted="gradient" if backward else "output",
        chart=_chart([(step, table[subject]) for step, table in tables if subject in table]),
    )


def _shade(span: Range | None) -> str:
    """The CSS class of a cell: "n" for not scanned, "x" for non-finite, or else its magnitude's."""
    if span is None:
        return "n"
    if span.nonfinite:
        return "x"
    order = math.floor(math.log10(span.max_finite)) if span.max_finite else _MIN_ORDER
    return f"c{min(max(order, _MIN_ORDER), _MAX_ORDER) - _MIN_ORDER}"


def _chart(series: list[tuple[int, Range]]) -> dict[str, Any] | None:
    """Plot the largest magnitude over the steps, on a logarithmic axis up to the dtype's limit."""
    if not series:
        return None
    first, _ = series[0]
    last, last_span = series[-1]
    dtype = last_span.dtype
    limit = torch.finfo(dtype).max
    highs = [span.max_finite for _, span in series if span.max_finite]
    bottom = math.floor(math.log10(min([*highs, 1]))) - 0.3
    axis = LogAxis(bottom, math.log10(max([limit, *highs])) + 0.3, _HEIGHT)
    points = [
        {
            "x": round(_WIDTH * (step - first) / max(1, last - first), 1),
            "y": axis.y_of(limit if span.nonfinite and not span.max_finite else span.max_finite),
            "step": step,
            "range": span,
        }
        for step, span in series
    ]
    ticks = axis.ticks(math.ceil(bottom))
    name = dtype_name(dtype)
    return {
        "points": points,
        "ticks": ticks,
        "limit": limit,
        "top": axis.y_of(limit),
        "dtype": name,
    }
