"""Shows progress on the main process: a bar in a terminal or notebook, or else plain lines."""

import sys
import time
from typing import Any

from tqdm import tqdm

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler
from pystate.trainer._torch_lib.base import NOTHING

_BAR_SECONDS, _LINE_SECONDS = 0.1, 60.0


class DisplayHandler(Handler):
    """Shows the progress and the running means on stderr, on the main process only.

    A terminal or a notebook gets a tqdm bar, and any other output gets a line once a minute. Each
    pass ends with a summary line.
    """

    _bar: Any = None
    _next = float("inf")  # The time of the next update.
    _started = 0.0

    def start_pass(self, ctx: Context) -> None:
        """Start the clock for the pass of `ctx`, and open a bar if one can be shown."""
        self.close()
        if ctx._run_state.ranks.rank > 0:
            return
        self._started = time.time()
        self._next = self._started + _LINE_SECONDS
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            done = ctx._run_state.batches_done if str(ctx.status) == "TRAIN" else 0
            total = ctx.step.total or None
            self._bar = tqdm(desc=_title(ctx), total=total, initial=done, leave=False)
            self._next = 0

    def handle(self, ctx: Context) -> None:
        """Show the progress in `ctx.step`, if an update is due."""
        step = ctx.step
        if step.time < self._next:
            return
        if self._bar is None:
            self._next = step.time + _LINE_SECONDS
            self._write_line(ctx)
        else:
            self._next = step.time + _BAR_SECONDS
            self._bar.set_postfix_str(_means(ctx), refresh=False)
            self._bar.update(step.current + 1 - self._bar.n)

    def end_pass(self, ctx: Context) -> None:
        """Close the bar, and write the summary line for the pass of `ctx`."""
        self.close()
        if ctx._run_state.ranks.rank == 0:
            self._write_line(ctx)

    def close(self) -> None:
        """Close the progress bar, if one is open."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._next = float("inf")

    def _write_line(self, ctx: Context) -> None:
        step = ctx.step
        done = ctx._run_state.batches_done if step.current is NOTHING else step.current + 1
        count = f"{done}" if step.total is NOTHING else f"{done}/{step.total}"
        spent = tqdm.format_interval(time.time() - self._started)
        tqdm.write(f"{_title(ctx)}  {count} batches  {spent}  {_means(ctx)}".rstrip(), sys.stderr)


def _title(ctx: Context) -> str:
    phase = str(ctx.status).lower()
    epoch = ctx.epoch
    if phase not in ("train", "val"):
        return phase
    of_total = "" if epoch.total is NOTHING else f"/{epoch.total}"
    return f"epoch {epoch.current + 1}{of_total} {phase}"


def _means(ctx: Context) -> str:
    return "  ".join(ctx.status.get_avg_loss_and_metrics(ctx))
