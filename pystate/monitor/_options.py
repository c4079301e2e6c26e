"""The options of `watch`, in the form in which the monitor passes them around."""

from typing import Any, NamedTuple

from pystate.monitor._incidents.response import OnFault, OnSpike


class Options(NamedTuple):
    """The options of `watch` that affect each step, checked and with their defaults filled in."""

    on_fault: OnFault
    history: int
    probe_every: int | None
    ranges_every: int | None
    max_replay_bytes: float
    tape: bool
    group: Any
    on_spike: OnSpike
    max_skips: int | None
    max_alerts: int
