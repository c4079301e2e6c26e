"""The options of `watch`, in the form in which the monitor passes them around."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pystate._common.alert_kinds import Ignored

OnFault = Literal["raise", "skip", "warn"]
OnSpike = Literal["warn", "skip", "raise", "ignore"]
OnHang = Literal["warn", "abort"]


class Options(NamedTuple):
    """The options of `watch`, checked. Its docstring describes them."""

    out: Path | None
    on_fault: OnFault
    max_incidents: int
    max_weight_bytes: float
    history: int
    probe_every: int | None
    ranges_every: int | None
    max_replay_bytes: float
    tape: bool
    group: Any
    on_spike: OnSpike
    max_skips: int | None
    max_alerts: int
    ignored: Ignored
    on_hang: OnHang
    hang_after: float | None
    stops_spikes: bool
    """Whether `on_spike` is "skip" or "raise"."""

    def looks_for(self, kind: str) -> bool:
        return self.max_alerts > 0 and not self.ignored.covers(kind)
