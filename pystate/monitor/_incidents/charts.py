"""Lays out a report's curves and its map of gradients, from `Curves.as_data`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

_RATIOS = 1 / 30, 1 / 10, 1 / 3, 3, 10, 30  # The map's colours change at these, as its key says.
_PANELS = {"loss": "loss", "gradient_norm": "gradient norm", "rate": "learning rate"}
_WIDTH, _HEIGHT, _WIDE_RANGE = 720, 64, 30
_MOST_OPTIMIZERS, _MOST_COLUMNS = 4, 64
_FEWEST_GROUPS, _MOST_GROUPS, _MOST_LAYERS = 10, 40, 2500


class Panel(NamedTuple):
    label: str
    paths: list[str]
    """In SVG's notation, one for each optimizer."""
    lowest: float
    highest: float
    is_logarithmic: bool


class Mark(NamedTuple):
    kind: str
    step: int
    message: str
    x: float | None
    """None if it lies before the steps that are shown."""


class LayerRow(NamedTuple):
    name: str
    median: float
    shades: list[str]


class LayerMap(NamedTuple):
    optimizer: str
    first_step: int
    last_step: int
    groups: list[LayerRow]
    layers: list[LayerRow]
    """All of them, if the groups merge some."""
    left_out: int


class Charts(NamedTuple):
    optimizers: list[str]
    first_step: int
    last_step: int
    panels: list[Panel]
    marks: list[Mark]
    maps: list[LayerMap]
    own_x: float | None


def charts_of(curves: dict[str, Any], own_step: int | None) -> Charts:
    """`own_step` is that of the incident, if the page is of one."""
    tracks = curves["optimizers"][:_MOST_OPTIMIZERS]
    first = min((int(one["steps"].min()) for one in tracks), default=0)
    last = max((int(one["steps"].max()) for one in tracks), default=0)

    def x_of(step: int | None) -> float | None:
        if step is None or step < first:
            return None
        return round(_WIDTH * min(1, (step - first) / max(1, last - first)), 1)

    xs = [list(map(x_of, one["steps"].tolist())) for one in tracks]
    panels = [_panel(label, xs, [one[key] for one in tracks]) for key, label in _PANELS.items()]
    return Charts(
        optimizers=[one["name"] for one in tracks],
        first_step=first,
        last_step=last,
        panels=[one for one in panels if one is not None],
        marks=[Mark(kind, step, message, x_of(step)) for kind, step, message in curves["alerts"]],
        maps=[_layer_map(one) for one in tracks if one["layers"]],
        own_x=x_of(own_step),
    )


def _panel(label: str, xs: list[list[Any]], series: list[Values]) -> Panel | None:
    finite = np.concatenate([np.zeros(0), *(one[np.isfinite(one)] for one in series)])
    if not finite.size:
        return None
    lowest, highest = float(finite.min()), float(finite.max())
    is_logarithmic = lowest > 0 and highest > _WIDE_RANGE * lowest
    scale = math.log if is_logarithmic else float
    bottom, top = scale(lowest), scale(highest)

    def path(places: list[float], values: Values) -> str:
        parts, command = [], "M"
        for x, value in zip(places, values.tolist(), strict=True):
            if math.isfinite(value):
                share = (top - scale(value)) / (top - bottom) if top > bottom else 0.5
                # A line of no length shows a value that stands alone between two gaps.
                parts.append(f"{command}{x} {_HEIGHT * share:.1f}{'h0' if command == 'M' else ''}")
            command = "L" if math.isfinite(value) else "M"
        return "".join(parts)

    return Panel(label, list(map(path, xs, series)), lowest, highest, is_logarithmic)


def _layer_map(track: dict[str, Any]) -> LayerMap:
    names, norms = track["layers"], track["layer_norms"]
    steps, groups = track["steps"][-norms.shape[1] :], _groups_of(names)
    with np.errstate(all="ignore"):
        merged = [_row(name, np.linalg.norm(norms[rows], axis=0)) for name, rows in groups.items()]
        layers = list(map(_row, names[:_MOST_LAYERS], norms)) if len(groups) < len(names) else []
    left_out = max(0, len(names) - _MOST_LAYERS)
    return LayerMap(track["name"], int(steps[0]), int(steps[-1]), merged, layers, left_out)


def _groups_of(names: Sequence[str]) -> dict[str, list[int]]:
    """The places of the layers, by the deepest ancestors of which there are few enough."""
    groups: dict[str, list[int]] = {}
    for depth in count(1):
        finer = defaultdict(list)
        for place, name in enumerate(names):
            finer[".".join(name.split(".")[:depth])].append(place)
        if len(finer) > _MOST_GROUPS:
            return groups if len(groups) >= _FEWEST_GROUPS else _with_neighbours_merged(finer)
        groups = finer
        if groups.keys() == set(names):
            break
    return groups


def _with_neighbours_merged(groups: dict[str, list[int]]) -> dict[str, list[int]]:
    names, size = list(groups), math.ceil(len(groups) / _MOST_GROUPS)
    runs = (names[start : start + size] for start in range(0, len(names), size))
    return {
        " to ".join(dict.fromkeys([run[0], run[-1]])): [x for name in run for x in groups[name]]
        for run in runs
    }


def _row(name: str, norms: Values) -> LayerRow:
    """A column of several steps shows their largest norm, so that no spike is lost."""
    usable = norms[np.isfinite(norms) & (norms > 0)]
    median = float(np.median(usable)) if usable.size else 0.0
    starts = range(0, len(norms), math.ceil(len(norms) / _MOST_COLUMNS))
    columns = np.maximum.reduceat(norms, starts)
    levels = np.searchsorted(_RATIOS, columns / (median or 1))
    shades = [
        "z" if norm == 0 else f"g{level}" if math.isfinite(norm) else "x"
        for norm, level in zip(columns.tolist(), levels.tolist(), strict=True)
    ]
    return LayerRow(name, median, shades)
