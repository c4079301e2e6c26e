"""Puts a whole run's figures into the manual: the table, and the README's chart."""

import math
import re
import textwrap

from benchmarks.race import OURS
from benchmarks.results import duration
from pystate._common.files import replacing, write_text

_MARKED = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.S)


def rewrite_table(results, page):
    head, *rows = results.table()
    lines = [f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows)]
    text = "\n".join([textwrap.fill(results.caption(), 100), "", *lines, ""])
    text = text.replace("MISSED", "**missed**").replace("<=", "≤").replace(">=", "≥")
    before, after = _MARKED.split(page.read_text("utf-8"))
    write_text(page, before + text + after)


def draw_chart(results, path):
    import matplotlib  # which gpu-check goes without
    from matplotlib.figure import Figure

    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        lines = math.ceil(len(results.panels) / 2)
        figure = Figure(figsize=(9, 1.45 * lines), layout="constrained")
        figure.get_layout_engine().set(hspace=0.12)
        for place, (title, seconds) in enumerate(results.panels.items(), 1):
            _draw_panel(figure.add_subplot(lines, 2, place), title, seconds)
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:], metadata={"Date": None, "Creator": None})


def _draw_panel(axes, title, seconds):
    names = sorted(seconds, key=seconds.get)
    colours = ["#0b6bcb" if name == OURS else "#b4bac1" for name in names]
    bars = axes.barh(names, [seconds[name] for name in names], 0.7, color=colours)
    axes.bar_label(bars, [duration(seconds[name]) for name in names], padding=3)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.2 * max(seconds.values())), ylim=(3.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
