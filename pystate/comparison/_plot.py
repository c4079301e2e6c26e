"""One self-contained HTML page that plots the error against depth."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pystate._common.files import write_text
from pystate._common.pages import render_page

_WIDTH, _HEIGHT, _LOWEST_ORDER, _MOST_POINTS = 720, 240, -2, 4000


class Point(NamedTuple):
    label: str
    phase: str
    error: float
    """In units of eps."""
    is_beyond_rounding: bool


def write_page(
    path: str | os.PathLike[str], title: str, text: str, points: Sequence[Point]
) -> None:
    orders = [math.log10(one.error) for one in points if 0 < one.error < math.inf]
    top = math.ceil(max([1, *orders])) + 0.5

    def height(error: float) -> float:
        order = min(max(math.log10(error), _LOWEST_ORDER), top) if error else _LOWEST_ORDER
        return round(_HEIGHT * (top - order) / (top - _LOWEST_ORDER), 1)

    stride = math.ceil(len(points) / _MOST_POINTS) or 1
    dots = [
        (round(_WIDTH * place / max(1, len(points) - 1), 1), height(one.error), one)
        for place, one in enumerate(points)
        if place % stride == 0
        or (one.is_beyond_rounding and not points[place - 1].is_beyond_rounding)
    ]
    steps = range(0, math.floor(top) + 1, math.ceil(top / 6))
    ticks = [(f"1e{order}", height(10.0**order)) for order in steps]
    phases = list(dict.fromkeys(one.phase for one in points))
    facts = {"title": title, "text": text, "dots": dots, "ticks": ticks, "phases": phases}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_text(path, render_page(Path(__file__).with_name("plot.html"), **facts))
