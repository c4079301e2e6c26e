"""Puts a whole run's figures into the manual: the tables, and the README's chart."""

import math
import re
import textwrap

from benchmarks.race import OURS
from benchmarks.results import duration
from pystate._common.files import replacing, write_text

# The ten figures that matter most: what each is called, and its row's work and peer.
HEADLINES = [
    ("`watch` on a t5-small training step", "watch, t5-small step, 4x128", "no monitor"),
    ("`watch` on a step that is all Python overhead", "watch, launch-bound Llama", "no monitor"),
    ("`pystate run` on that step", "pystate run, launch-bound Llama with clipping", "no monitor"),
    (
        "`watch` on a step of 0.2 ms, as in reinforcement learning",
        "watch, MLP of three layers",
        "no monitor",
    ),
    (
        "`DebugUnderflowOverflow` on a t5-small forward",
        "DebugUnderflowOverflow, t5-small forward, 4x128",
        "transformers",
    ),
    ("`scan` of 1M fp32 values", "scan, 1M fp32", "transformers"),
    (
        "`EvalLoopContainer` on 200 ragged batches",
        "EvalLoopContainer, 200 batches, 210 MB",
        "transformers",
    ),
    (
        "patched `Trainer.predict` with large outputs",
        "patched Trainer.predict, BERT-tiny, 2,000 batches, 37 labels",
        "unpatched",
    ),
    ("`compare` of two distilgpt2 models", "compare, distilgpt2 4x128", "the two forwards"),
    (
        "pystate's own trainer on a tiny model",
        "trainer, 1,000 steps of a small Linear",
        "bare loop",
    ),
]


def rewrite_manual(results, root):
    """The README and the benchmarks' page get the same headlines, so that they cannot disagree."""
    page = root / "docs" / "benchmarks.md"
    caption = textwrap.fill(results.caption(), 100)
    _replace_section(page, "figures", f"{caption}\n\n{_markdown(results.table())}")
    rows = {(row.work, row.peer): row for row in results.rows}
    headlines = [("work", "compared with", "pystate (95% interval)")]
    headlines += [(title, peer, rows[work, peer].ratio_text()) for title, work, peer in HEADLINES]
    for file in (page, root / "README.md"):
        _replace_section(file, "headlines", _markdown(headlines))
    draw_chart(results, root / "docs" / "benchmarks.svg")


def _markdown(table):
    head, *rows = table
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *rows))
    return text.replace("MISSED", "**missed**").replace("<=", "≤").replace(">=", "≥")


def _replace_section(file, name, text):
    section = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.S)
    before, after = section.split(file.read_text("utf-8"))
    write_text(file, before + text + after)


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
