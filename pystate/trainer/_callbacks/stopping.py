"""Callbacks that end a run."""

import math
import time
from datetime import timedelta
from typing import Any

from pystate._common.checks import whole_number
from pystate.trainer._core.best_metric import check_monitor, choose_mode, improves, monitored
from pystate.trainer._core.context import Context
from pystate.trainer._core.protocols import Callback


class EarlyStopping(Callback):
    """Stops when `patience` validations in a row have not beaten the best by over `min_delta`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.monitor, self.mode = monitor, choose_mode(mode, monitor, "EarlyStopping")
        self.patience = whole_number(patience, "EarlyStopping: patience", 0)
        self.min_delta = min_delta
        self.best: float | None = None
        self.waited = 0
        self._judged_step: int | None = None

    def begin(self, ctx: Context) -> None:
        if ctx._run_state.training:
            check_monitor(ctx, self.monitor, "EarlyStopping")
            if ctx.global_step == 0:
                self.best, self.waited, self._judged_step = None, 0, None
            self._stop_if_due(ctx)

    def validation_end(self, ctx: Context) -> None:
        if ctx.global_step != self._judged_step:
            value, self._judged_step = (
                monitored(ctx, self.monitor, "EarlyStopping"),
                ctx.global_step,
            )
            better = improves(value, self.best, self.mode, self.min_delta)
            self.best, self.waited = (value, 0) if better else (self.best, self.waited + 1)
            self._stop_if_due(ctx)

    epoch_end = validation_end

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "waited", "_judged_step")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _stop_if_due(self, ctx: Context) -> None:
        if self.waited >= max(self.patience, 1):
            ctx.stop()


class TimeLimit(Callback):
    """Stops after the optimizer step in which the time runs out, counted from `train`'s start."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not self.seconds >= 0:
            raise ValueError(f"TimeLimit: seconds is {seconds!r}, but must be 0 or more.")
        self._deadline = math.inf

    def begin(self, ctx: Context) -> None:
        self._deadline = time.monotonic() + self.seconds

    def step_end(self, ctx: Context) -> None:
        if time.monotonic() >= self._deadline:
            ctx.stop()

    epoch_end = step_end
