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
    """Stops training when a result has stopped improving.

    It checks the result after each epoch, and after each validation of `eval_every`.

    Args:
        monitor: The name of the result, such as "val_loss" or "val_accuracy".
        patience: Stop after this many checks in a row without an improvement. 0 acts like 1.
        min_delta: A result counts as an improvement only if it beats the best by more than this.
        mode: "min" or "max", whichever is better. None infers it from the name, and warns if the
            name is unknown.

    Attributes:
        best: The best result so far, or None.
        waited: The number of checks since the last improvement.

    Raises:
        ValueError: `patience` is negative, or `mode` is unknown.

    Example:
        >>> import torch
        >>> from pystate.trainer import EarlyStopping, Proxy
        >>> batches = [(torch.ones(4, 2), torch.zeros(4, 1))]
        >>> proxy = Proxy(torch.nn.Linear(2, 1))
        >>> proxy = proxy.build(loss=torch.nn.MSELoss(), optimizer="sgd", lr=0.0)  # never improves
        >>> len(proxy.train(batches, 100, batches, callbacks=EarlyStopping(patience=2)))
        3
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.monitor = monitor
        self.mode = choose_mode(mode, monitor, "EarlyStopping")
        self.patience = whole_number(patience, "EarlyStopping: patience", 0)
        self.min_delta = min_delta
        self.best: float | None = None
        self.waited = 0
        self._judged_step: int | None = None

    def begin(self, ctx: Context) -> None:
        """If `ctx` is training, check `monitor`, and start afresh unless the run is resumed."""
        if ctx._run_state.training:
            check_monitor(ctx, self.monitor, "EarlyStopping")
            if ctx.global_step == 0:
                self.best = None
                self.waited = 0
                self._judged_step = None
            self._stop_if_due(ctx)

    def validation_end(self, ctx: Context) -> None:
        """Compare the result in `ctx.epoch` with the best, and stop if patience has run out."""
        if ctx.global_step != self._judged_step:
            value = monitored(ctx, self.monitor, "EarlyStopping")
            self._judged_step = ctx.global_step
            if improves(value, self.best, self.mode, self.min_delta):
                self.best = value
                self.waited = 0
            else:
                self.waited += 1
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
    """Stops training after the optimizer step during which the time runs out.

    Args:
        seconds: The limit, in seconds or as a timedelta. It counts from the start of each `train`
            call, even a resumed one.

    Raises:
        ValueError: `seconds` is negative or NaN.
    """

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not self.seconds >= 0:
            raise ValueError(f"TimeLimit: seconds is {seconds!r}, but must be 0 or more.")
        self._deadline = math.inf

    def begin(self, ctx: Context) -> None:
        """Start the clock, as `ctx` starts to run."""
        self._deadline = time.monotonic() + self.seconds

    def step_end(self, ctx: Context) -> None:
        """Call `ctx.stop()` if the time has run out."""
        if time.monotonic() >= self._deadline:
            ctx.stop()

    epoch_end = step_end
