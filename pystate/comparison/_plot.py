"""Writes one self-contained HTML page that plots the error against depth."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pystate._common.files import write_text
from pystate._common.pages import LogAxis, render_page

_WIDTH, _HEIGHT = 720, 240
_LOWEST_ORDER = -2  # The axis is logarithmic, and smaller errors are drawn at its bottom.
_MAX_POINTS = 4000


class Point(NamedTuple):
    """The error of one compared tensor."""

    label: str
    phase: str
    error: float
    """The relative L2 error, in units of eps."""
    is_beyond_rounding: bool


def write_page(
    path: str | os.PathLike[str], title: str, text: str, points: Sequence[Point]
) -> None:
    orders = [math.log10(point.error) for point in points if 0 < point.error < math.inf]
    axis = LogAxis(_LOWEST_ORDER, math.ceil(max([1, *orders])) + 0.5, _HEIGHT)

    # Too many points are thinned out, but the first of each stretch beyond rounding is kept.
    stride = math.ceil(len(points) / _MAX_POINTS) or 1
    dots = [
        (round(_WIDTH * index / max(1, len(points) - 1), 1), axis.y_of(point.error), point)
        for index, point in enumerate(points)
        if index % stride == 0
        or (point.is_beyond_rounding and not points[index - 1].is_beyond_rounding)
    ]
    phases = list(dict.fromkeys(point.phase for point in points))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    template = Path(__file__).with_name("plot.html")
    page = render_page(
        template, title=title, text=text, dots=dots, ticks=axis.ticks(0), phases=phases
    )
    write_text(path, page)
