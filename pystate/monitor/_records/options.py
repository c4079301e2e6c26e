"""The options of `watch`, in the form in which the monitor passes them around."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pystate._common.alert_kinds import SLOW_RANK, Ignored

OnFault = Literal["raise", "skip", "warn"]
OnSpike = Literal["warn", "skip", "raise", "ignore"]
OnHang = Literal["warn", "abort"]
DEFAULT_MAX_ALERTS = 10
_RARE_SAMPLES = 16


class Options(NamedTuple):
    """The options of `watch`, checked. Its docstring describes them.

    The defaults here are for a run without a model, which only looks for hangs.
    """

    out: Path | None
    on_fault: OnFault = "raise"
    max_incidents: int = 0
    max_weight_bytes: float = 0
    history: int = 0
    probe_every: int | None = None
    ranges_every: int | None = None
    max_replay_bytes: float = 0
    tape: bool = False
    group: Any = None
    on_spike: OnSpike = "ignore"
    max_skips: int | None = None
    max_alerts: int = DEFAULT_MAX_ALERTS
    ignored: Ignored = Ignored()
    on_hang: OnHang = "warn"
    hang_after: float | None = None
    stops_spikes: bool = False
    """Whether `on_spike` is "skip" or "raise"."""

    @property
    def times_ranks(self) -> bool:
        """The monitor's work in a sampled step falls unevenly on the ranks, so few may be."""
        return self.looks_for(SLOW_RANK) and (self.ranges_every or math.inf) >= _RARE_SAMPLES

    def looks_for(self, kind: str) -> bool:
        return self.max_alerts > 0 and not self.ignored.covers(kind)
