"""The public `Alert` and `SpikeError`."""

import textwrap
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pystate._common.distributed import own_rank


@dataclass(frozen=True)
class Alert:
    """A sign that a run is going wrong, such as a loss spike or a weight that does not learn.

    `watch` warns about each alert and appends it to `Watch.alerts`. Unlike a fault, an alert does
    not affect training, unless it is a spike and `on_spike` is "skip" or "raise". `str(alert)`
    formats it for printing. The entries of `Watch.notes` are of this class too.

    Attributes:
        kind: One of:
            "spike": the loss or the gradient norm rose far above its recent range.
            "diverging": the loss has climbed steadily, far above where it began.
            "steps dropped": the script or a GradScaler drops most steps, for a NaN or inf.
            "validation": a loss or an output was not finite in a validation pass.
            "no gradient": a trainable parameter has had no gradient for many updates.
            "not in optimizer": a parameter gets gradients, but no watched optimizer holds it.
            "zero gradient": a parameter's gradient has been all zeros for many updates.
            "update lost": the updates of an fp16 or bf16 weight are lost to rounding.
            "bad state": optimizer state or a running variance is invalid, as after a bad load.
            "replicas differ": a replicated weight differs between ranks.
            "not reproducible": two replays agree with each other, but not with the live step.
            "stale gradients": an update applies gradients that were not cleared.
            "no update": there are gradients, but the weights do not change.
            "schedule": a scheduler is never stepped, or too often, or drives another optimizer.
            "clipping": clipping comes at the wrong time, or is given no parameters.
            "wrong mode": training runs in `eval()`, or a validation does not.
            "not loaded": a checkpoint's weights or optimizer state have not arrived.
            "repeated data": ranks, workers, epochs or a validation repeat the same data.
            "loss inputs": a loss is given the wrong kind, shape or shift of values.
            "not learning": the loss is no better than a constant prediction's.
            "hang": the ranks are in a deadlock, or nothing has moved for long.
            "slow rank": one rank keeps the others waiting in step after step.
            "memory growth": tensors or their graphs pile up, on a device or on the host.
        step: The step in which it happened, as `Watch.step` counts.
        names: The parameters, modules or tensors involved, the most affected first. May be empty.
        message: What was measured, the cause if it is known, and what to do.
        rows: The indices of the batch rows that caused it, or None if it was not traced to any.
        path: The folder in which the step was saved, for `load_incident`. None if it was not saved.
        rank: The rank with the spike's batch, the differing replica or the suspect device, or
            the one that the others wait for. Defaults to this process's rank.
        severity: How grave it is, beside others of its kind. For a spike, that is how many times
            its usual level the loss or the norm was.
        file: The file of the line that made the mistake, or None if the alert names no line.
        line: That line's number.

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
    severity: float = field(default=0, repr=False, compare=False)
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        text = f"Step {self.step}, {self.kind}: {self.message}"
        wrap = partial(textwrap.fill, width=100, break_long_words=False, break_on_hyphens=False)
        first, *others = text.splitlines()
        lines = (wrap(x, initial_indent="  ", subsequent_indent="    ") for x in others)
        text = "\n".join([wrap(first, subsequent_indent="  "), *lines])
        return text if self.path is None else f"{text}\n  Saved in {self.path}"


class Note(Alert):
    """A finding that is often meant, or that recurs and does no harm. It gives no warning."""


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


class Outlier(NamedTuple):
    """A loss or gradient norm above its limit. `usual` is the recent median."""

    label: str
    value: float
    usual: float
    limit: float
