"""The public `Alert` and `SpikeError`, the kinds of alert, and the log that collects alerts."""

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
    SPIKE,
    NO_GRADIENT,
    NOT_IN_OPTIMIZER,
    ZERO_GRADIENT,
    UPDATE_LOST,
    BAD_STATE,
    REPLICAS_DIFFER,
    NOT_REPRODUCIBLE,
)


@dataclass(frozen=True)
class Alert:
    """A sign that a run is going wrong, such as a loss spike or a weight that does not learn.

    `watch` warns about each alert and appends it to `Watch.alerts`. Unlike a fault, an alert does
    not affect training, unless it is a spike and `on_spike` is "skip" or "raise". `str(alert)`
    formats it for printing.

    Attributes:
        kind: One of:
            "spike": the loss or the gradient norm rose far above its recent range.
            "no gradient": a trainable parameter has had no gradient for many updates.
            "not in optimizer": a parameter gets gradients, but no watched optimizer holds it.
            "zero gradient": a parameter's gradient has been all zeros for many updates.
            "update lost": the updates of an fp16 or bf16 weight are lost to rounding.
            "bad state": optimizer state or a running variance is invalid, as after a bad load.
            "replicas differ": a replicated weight differs between ranks.
            "not reproducible": two replays agree with each other, but not with the live step.
        step: The number of optimizer steps, over all watched optimizers, before the alert.
        names: The parameters, modules or tensors involved, the most affected first. May be empty.
        message: What was measured, the cause if it is known, and what to do.
        rows: The indices of the batch rows that caused a spike. None for other kinds, and if the
            spike was not traced to any rows.
        path: The folder in which the step was saved, for `load_incident`. None if it was not saved.
        rank: The rank with the spike's batch, the differing replica or the suspect device.
            Defaults to this process's rank.

    Example:
        >>> from pystate import Alert
        >>> print(Alert("zero gradient", step=15, names=["fc.weight"], message="fc is stuck."))
        Step 15, zero gradient: fc is stuck.
    """

    kind: str
    step: int
    names: list[str]
    message: str
    rows: list[int] | None = None
    path: Path | None = None
    rank: int = field(default_factory=own_rank)

    def __str__(self) -> str:
        text = f"Step {self.step}, {self.kind}: {self.message}"
        text = textwrap.fill(
            text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return text if self.path is None else f"{text}\n  Saved in {self.path}"


class SpikeError(RuntimeError):
    """The error that `watch` raises when the loss or the gradient norm spikes.

    It is raised from `optimizer.step()`, before the update is applied, if `on_spike` is "raise".
    With `on_spike="skip"`, it is raised once `max_skips` consecutive updates have been dropped.

    Args:
        alert: The `Alert` that describes the spike. `str(error)` is the same as `str(alert)`.

    Attributes:
        alert: The same `Alert`.
    """

    __module__ = "pystate"  # Tracebacks show the public name.

    def __init__(self, alert: Alert) -> None:
        super().__init__(alert)
        self.alert = alert


class AlertLog:
    """Collects a watch's alerts, and warns about them.

    The limit applies to each kind separately, so that many spikes cannot hide a stall.
    """

    def __init__(self, max_per_kind: int, notices: Notices, curves: Curves) -> None:
        self.alerts: list[Alert] = []
        self.max_per_kind = max_per_kind
        self.notices = notices
        self._curves = curves
        self._counts: Counter[str] = Counter()

    def has_room(self, kind: str) -> bool:
        return self._counts[kind] < self.max_per_kind

    def add(self, alert: Alert, *, warns: bool = True) -> None:
        if not self.has_room(alert.kind):
            return
        self._counts[alert.kind] += 1
        self.alerts.append(alert)
        self._curves.marks.append((alert.kind, alert.step, alert.message))
        if warns:
            text = str(alert)
            if not self.has_room(alert.kind):
                text += "\n  No more alerts of this kind will be reported: max_alerts is reached."
            self.notices.warn(f"{alert.kind}/{alert.step}/{alert.names[:1]}", text)
