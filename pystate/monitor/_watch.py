"""The object that `watch` returns."""

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pystate._common.distributed import own_rank
from pystate._common.files import write_text
from pystate.monitor._alerts.alert import Alert
from pystate.monitor._coverage import Coverage, coverage_of
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._incidents.report import render
from pystate.monitor._incidents.summary import describe_ranges, flat_metrics
from pystate.monitor._live.outputs import is_inexact
from pystate.monitor._live.raised import frames_of
from pystate.monitor._live.step_scans import StepRanges
from pystate.monitor._steps import StepMonitor

T = TypeVar("T")


class Watch:
    """What `watch` returns."""

    def __init__(self, monitor: StepMonitor) -> None:
        self._monitor = monitor

    @property
    def step(self) -> int:
        """The optimizer steps so far; in inference, the calls. Set it when a run is resumed."""
        return self._monitor.reviewer.step

    @step.setter
    def step(self, value: int) -> None:
        self._monitor.reviewer.step = value

    @property
    def history(self) -> deque[StepRanges]:
        """One entry for each of the latest steps, with the module ranges of its latest sample."""
        return self._monitor.reviewer.history.steps

    @history.setter
    def history(self, value: deque[StepRanges]) -> None:
        self._monitor.reviewer.history.steps = value

    @property
    def faults(self) -> int:
        return self._monitor.investigator.faults

    @property
    def incidents(self) -> list[Incident]:
        """Those of the first `max_incidents` faults."""
        return self._monitor.investigator.incidents

    @property
    def alerts(self) -> list[Alert]:
        """What has gone wrong while all was finite; at most `max_alerts` of each kind."""
        return self._monitor.reviewer.alerter.log.alerts

    def run(self, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `step(*args, **kwargs)`, which does forward, loss and backward and returns the loss.

        On a fault it is called again, so that a culprit outside the model is found too.
        """
        return self._monitor.run(step, args, kwargs)

    def check(self, loss: T) -> T:
        """Have a loss that is computed outside the model count. Returns it."""
        if not (is_inexact(loss) or isinstance(loss, float)):
            raise TypeError(f"check takes a floating-point loss, but got {loss!r:.60}.")
        self._monitor.check(loss)
        return loss

    def capture(self) -> Path:
        """Save the current step like an incident, and return its folder. No other rank waits."""
        return self._monitor.reviewer.snapshots.capture(self.step)

    def coverage(self) -> Coverage:
        """Print and return what is watched, and what is not. Only its first rank prints."""
        found = coverage_of(self._monitor)
        if own_rank() == found.ranks[0]:
            print(found)
        return found

    def summary(self) -> None:
        """Print each module's range in the latest samples, and whether it fits fp16 and fp8."""
        print(describe_ranges(self._monitor.samples()))

    def metrics(self) -> dict[str, float]:
        """The latest update's levels and the latest sample's largest magnitudes, for any logger."""
        sample = flat_metrics(self.history[-1]) if self.history else {}
        return {"step": self.step, **self._levels_and_counts(), **sample}

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the run's curves, its alerts and the modules' ranges as one HTML page."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        reviewer = self._monitor.reviewer
        note, curves = reviewer.faults.compiled_note(), reviewer.update_meter.curves.as_data()
        write_text(path, render(None, self._monitor.samples(), curves, [note] if note else []))

    def close(self) -> None:
        """Judge the weights and what has happened since the last step, and stop watching."""
        self._monitor.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None = None, *_: object) -> None:
        if kind is None:
            self.close()
        self._detach(error)

    def _levels_and_counts(self) -> dict[str, float]:
        """A level that was not seen is left out."""
        last = self._monitor.reviewer.update_meter.curves.latest
        levels = last and {"loss": last.loss, "grad_norm": last.gradient_norm, "lr": last.rate}
        seen = {key: value for key, value in (levels or {}).items() if value is not None}
        return {"faults": self.faults, "alerts": len(self.alerts), **seen}

    def _detach(self, error: BaseException | None = None) -> None:
        try:
            if error is not None:
                self._monitor.examine(error, frames_of(error))
        finally:
            self._monitor.detach()
