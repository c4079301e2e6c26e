"""One self-contained HTML page, of an incident or of a healthy run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pystate._common.pages import render_page
from pystate._common.text import dtype_name
from pystate.monitor._incidents.charts import charts_of
from pystate.monitor._incidents.incident import Incident, advice_for
from pystate.monitor._incidents.summary import overall
from pystate.monitor._live.damage import describe_damage
from pystate.monitor._live.step_scans import Range, StepRanges

REPORT = "report.html"
_MOST_STEPS, _ROWS_IN_VIEW, _MOST_ROWS = 64, 40, 2500
_LOWEST, _HIGHEST = -3, 6  # the orders of magnitude that have a colour of their own
_WIDTH, _HEIGHT = 720, 200


def render(
    incident: Incident | None,
    history: Sequence[StepRanges],
    curves: dict[str, Any] | None = None,
    notes: Sequence[str] = (),
) -> str:
    steps = list(history)[:: -max(1, math.ceil(len(history) / _MOST_STEPS))][::-1]
    ranges = overall(one.outputs for one in steps)
    by_concern = sorted(ranges, key=lambda name: -ranges[name].max_finite)
    subject = (
        incident.module if incident and incident.module in ranges else next(iter(by_concern), None)
    )
    chosen = list(dict.fromkeys([subject, *by_concern]))
    in_view, folded = set(chosen[:_ROWS_IN_VIEW]), set(chosen[_ROWS_IN_VIEW:_MOST_ROWS])

    def rows(names: set[Any]) -> list[Any]:
        return [
            (name, ranges[name].max_finite, [_shade(one.outputs.get(name)) for one in steps])
            for name in ranges
            if name in names
        ]

    backward = incident is not None and incident.phase == "backward"
    tables = [(one.step, one.gradients if backward else one.outputs) for one in steps]
    details = incident.details if incident else {}
    return render_page(
        Path(__file__).with_name("report.html"),
        incident=incident,
        charts=curves and charts_of(curves, incident.step if incident else None),
        damage=incident and describe_damage(incident.damage),
        advice=incident and advice_for(incident),
        notes=[*details.get("divergence", ()), *details.get("notes", ()), *notes],
        steps=[one.step for one in steps],
        in_view=rows(in_view),
        folded=rows(folded),
        left_out=max(0, len(ranges) - _MOST_ROWS),
        orders=range(_LOWEST, _HIGHEST + 1),
        subject=subject,
        charted="gradient" if backward else "output",
        chart=_chart([(step, table[subject]) for step, table in tables if subject in table]),
    )


def _shade(one: Range | None) -> str:
    if one is None:
        return "n"
    if one.nonfinite:
        return "x"
    order = math.floor(math.log10(one.max_finite)) if one.max_finite else _LOWEST
    return f"c{min(max(order, _LOWEST), _HIGHEST) - _LOWEST}"


def _chart(series: list[tuple[int, Range]]) -> dict[str, Any] | None:
    """The largest magnitude over the steps, on a logarithmic axis up to the dtype's limit."""
    if not series:
        return None
    dtype, (first, last) = series[-1][1].dtype, (series[0][0], series[-1][0])
    limit = torch.finfo(dtype).max
    highs = [one.max_finite for _, one in series if one.max_finite]
    bottom, top = (
        math.floor(math.log10(min([*highs, 1]))) - 0.3,
        math.log10(max([limit, *highs])) + 0.3,
    )

    def height(value: float) -> float:
        order = math.log10(value) if value else bottom
        return round(_HEIGHT * (top - order) / (top - bottom), 1)

    points = [
        {
            "x": round(_WIDTH * (step - first) / max(1, last - first), 1),
            "y": height(limit if one.nonfinite and not one.max_finite else one.max_finite),
            "step": step,
            "range": one,
        }
        for step, one in series
    ]
    orders = range(math.ceil(bottom), math.floor(top) + 1, math.ceil((top - bottom) / 6))
    ticks = [(f"1e{order}", height(10.0**order)) for order in orders]
    name = dtype_name(dtype)
    return {"points": points, "ticks": ticks, "limit": limit, "top": height(limit), "dtype": name}
