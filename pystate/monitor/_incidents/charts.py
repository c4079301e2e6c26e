"""Lays out a report's curves and its heat map of gradient norms, from `RunLog.curves`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pystate._common.pages import LogAxis

Values = NDArray[np.float64]

# A cell changes colour at these ratios to its row's median. The legend in report.html repeats them.
_RATIOS = 1 / 30, 1 / 10, 1 / 3, 3, 10, 30
_PANELS = {"loss": "loss", "gradient_norm": "gradient norm", "rate": "learning rate"}
_WIDTH, _HEIGHT = 720, 64
_LOG_AXIS_RATIO = 30  # A curve that spans more than this factor gets a logarithmic axis.
_MAX_OPTIMIZERS = 4
_MAX_COLUMNS = 64
_MIN_GROUPS, _MAX_GROUPS = 10, 40
_MAX_LAYERS = 2500


class Panel(NamedTuple):
    """The plot of one quantity, such as the loss, over the steps."""

    label: str
    paths: list[str]
    """One SVG path for each optimizer."""
    lowest: float
    highest: float
    is_logarithmic: bool


class Mark(NamedTuple):
    """An alert, as it is marked on the plots."""

    kind: str
    step: int
    message: str
    x: float | None
    """The horizontal position, or None if the alert came before the steps that are shown."""


class LayerRow(NamedTuple):
    """One row of the heat map. `shades` has a CSS class for each column."""

    name: str
    median: float
    shades: list[str]


class LayerMap(NamedTuple):
    """The heat map of one optimizer's gradient norms, by layer and step."""

    optimizer: str
    first_step: int
    last_step: int
    groups: list[LayerRow]
    layers: list[LayerRow]
    """A row for each single layer. It is empty if `groups` merges no layers."""
    left_out: int


class Charts(NamedTuple):
    """All that the template needs to draw a run. `own_x` is the position of the incident's step."""

    optimizers: list[str]
    first_step: int
    last_step: int
    panels: list[Panel]
    marks: list[Mark]
    notes: list[Mark]
    maps: list[LayerMap]
    own_x: float | None


def charts_of(curves: dict[str, Any], incident_step: int | None) -> Charts:
    """Lay out the charts. `incident_step` is None on the page of a healthy run."""
    tracks = curves["optimizers"][:_MAX_OPTIMIZERS]
    first = min((int(track["steps"].min()) for track in tracks), default=0)
    last = max((int(track["steps"].max()) for track in tracks), default=0)

    def x_of(step: int | None) -> float | None:
        if step is None or step < first:
            return None
        return round(_WIDTH * min(1, (step - first) / max(1, last - first)), 1)

    xs = [list(map(x_of, track["steps"].tolist())) for track in tracks]
    panels = [_panel(label, xs, [track[key] for track in tracks]) for key, label in _PANELS.items()]
    return Charts(
        optimizers=[track["name"] for track in tracks],
        first_step=first,
        last_step=last,
        panels=[panel for panel in panels if panel is not None],
        marks=[Mark(kind, step, message, x_of(step)) for kind, step, message in curves["alerts"]],
        notes=[Mark(kind, step, message, None) for kind, step, message in curves.get("notes", ())],
        maps=[_layer_map(track) for track in tracks if track["layers"]],
        own_x=x_of(incident_step),
    )


def _panel(label: str, xs: list[list[Any]], series: list[Values]) -> Panel | None:
    finite = np.concatenate([np.zeros(0), *(values[np.isfinite(values)] for values in series)])
    if not finite.size:
        return None
    lowest, highest = float(finite.min()), float(finite.max())
    is_logarithmic = lowest > 0 and highest > _LOG_AXIS_RATIO * lowest
    axis = LogAxis(math.log10(lowest), math.log10(highest), _HEIGHT) if is_logarithmic else None
    span = highest - lowest

    def y_of(value: float) -> float:
        if axis is not None:
            return axis.y_of(value)
        return _HEIGHT * ((highest - value) / span if span else 0.5)

    def path(positions: list[float], values: Values) -> str:
        parts, command = [], "M"
        for x, value in zip(positions, values.tolist(), strict=True):
            if math.isfinite(value):
                # A line of no length shows a value that stands alone between two gaps.
                parts.append(f"{command}{x} {y_of(value):.1f}{'h0' if command == 'M' else ''}")
            command = "L" if math.isfinite(value) else "M"
        return "".join(parts)

    return Panel(label, list(map(path, xs, series)), lowest, highest, is_logarithmic)


def _layer_map(track: dict[str, Any]) -> LayerMap:
    names, norms = track["layers"], track["layer_norms"]
    steps, groups = track["steps"][-norms.shape[1] :], _groups_of(names)
    with np.errstate(all="ignore"):
        merged = [_row(name, np.linalg.norm(norms[rows], axis=0)) for name, rows in groups.items()]
        layers = list(map(_row, names[:_MAX_LAYERS], norms)) if len(groups) < len(names) else []
    left_out = max(0, len(names) - _MAX_LAYERS)
    return LayerMap(track["name"], int(steps[0]), int(steps[-1]), merged, layers, left_out)


def _groups_of(names: Sequence[str]) -> dict[str, list[int]]:
    """Group the layers by their ancestors, at the deepest level that gives few enough groups.

    Each group's name maps to the indices of its layers.
    """
    groups: dict[str, list[int]] = {}
    for depth in count(1):
        finer = defaultdict(list)
        for index, name in enumerate(names):
            finer[".".join(name.split(".")[:depth])].append(index)
        if len(finer) > _MAX_GROUPS:
            return groups if len(groups) >= _MIN_GROUPS else _with_neighbours_merged(finer)
        groups = finer
        if groups.keys() == set(names):
            break
    return groups


def _with_neighbours_merged(groups: dict[str, list[int]]) -> dict[str, list[int]]:
    """Merge runs of neighbouring groups, so that at most `_MAX_GROUPS` remain."""
    names, size = list(groups), math.ceil(len(groups) / _MAX_GROUPS)
    runs = (names[start : start + size] for start in range(0, len(names), size))
    return {
        " to ".join(dict.fromkeys([run[0], run[-1]])): [i for name in run for i in groups[name]]
        for run in runs
    }


def _row(name: str, norms: Values) -> LayerRow:
    """Shade one row. A column that covers several steps shows their maximum, to keep spikes."""
    usable = norms[np.isfinite(norms) & (norms > 0)]
    median = float(np.median(usable)) if usable.size else 0.0
    starts = range(0, len(norms), math.ceil(len(norms) / _MAX_COLUMNS))
    columns = np.maximum.reduceat(norms, starts)
    levels = np.searchsorted(_RATIOS, columns / (median or 1))
    shades = list(map(_shade, columns.tolist(), levels.tolist()))
    return LayerRow(name, median, shades)


def _shade(norm: float, level: int) -> str:
    """The CSS class of a cell: "z" for zero, "x" for non-finite, or else that of its level."""
    if norm == 0:
        return "z"
    return f"g{level}" if math.isfinite(norm) else "x"
