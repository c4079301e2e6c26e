"""A finding that is no fault, and the list that holds them."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pystate._common.distributed import own_rank
from pystate.monitor._incidents.incident import SPIKE as SPIKE
from pystate.monitor._live.curves import Curves
from pystate.monitor._live.notices import Notices

NO_GRADIENT = "no gradient"
NOT_IN_OPTIMIZER = "not in optimizer"
ZERO_GRADIENT = "zero gradient"
UPDATE_LOST = "update lost"
BAD_STATE = "bad state"
REPLICAS_DIFFER = "replicas differ"
NOT_REPRODUCIBLE = "not reproducible"
KINDS = (
    *(SPIKE, NO_GRADIENT, NOT_IN_OPTIMIZER, ZERO_GRADIENT),
    *(UPDATE_LOST, BAD_STATE, REPLICAS_DIFFER, NOT_REPRODUCIBLE),
)


@dataclass(frozen=True)
class Alert:
    """A sign that a run is going wrong, although all is finite. `str()` gives it in words."""

    kind: str
    step: int
    """The optimizer steps that were completed before it."""
    names: list[str]
    """The parameters, modules or tensors, with the gravest first."""
    message: str
    """What was measured, the cause where it is known, and what to do."""
    rows: list[int] | None = None
    """Of a spike's batch, if these carry it."""
    path: Path | None = None
    """The folder that a spike was saved in."""
    rank: int = field(default_factory=own_rank)
    """Where a spike's batch, the odd replica or the suspect device is; or else the own."""

    def __str__(self) -> str:
        text = f"Step {self.step}, {self.kind}: {self.message}"
        text = textwrap.fill(
            text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return text if self.path is None else f"{text}\n  Saved in {self.path}"


class SpikeError(RuntimeError):
    """The loss or the gradient norm has leapt, and the update was not applied. See `alert`."""

    __module__ = "pystate"  # for tracebacks

    def __init__(self, alert: Alert) -> None:
        super().__init__(alert)
        self.alert = alert


class AlertLog:
    """Each kind has the cap to itself, so that many spikes cannot hide a stall."""

    def __init__(self, most: int, notices: Notices, curves: Curves) -> None:
        self.alerts: list[Alert] = []
        self.most, self.notices, self._curves = most, notices, curves
        self._counts: Counter[str] = Counter()

    def has_room(self, kind: str) -> bool:
        return self._counts[kind] < self.most

    def add(self, alert: Alert, *, warns: bool = True) -> None:
        if not self.has_room(alert.kind):
            return
        self._counts[alert.kind] += 1
        self.alerts.append(alert)
        self._curves.marks.append((alert.kind, alert.step, alert.message))
        if warns:
            last = "" if self.has_room(alert.kind) else "\n  That makes max_alerts of this kind."
            self.notices.warn(f"{alert.kind}/{alert.step}/{alert.names[:1]}", f"{alert}{last}")
