"""One run's figures, as a table and as JSON."""

import json
from dataclasses import asdict, dataclass, field

from benchmarks.machine import describe_machine, measure_bandwidth
from pystate._common.files import write_text

HEADINGS = "work", "pystate", "peer", "its time", "ratio (95% interval)", "target", "bandwidth"
_BANDWIDTHS = {"read": "Torch read memory", "copy": "Torch copied into new pages"}


@dataclass(frozen=True)
class Row:
    work: str
    kind: str
    """What `ratio` is: the peer's time over ours ("faster"), ours over the peer's ("takes"), or our
    overhead over the peer's ("adds"). "memory" has no peer, and "count" is in `rounds` steps."""
    ours: float  # seconds, bytes of memory, or a count
    target: float | None
    peer: str = ""
    theirs: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    rounds: int = 1
    bandwidth_share: float | None = None

    @property
    def missed(self):
        if self.target is None:
            return False
        value = self.ours if self.kind in ("memory", "count") else self.ratio
        return value < self.target if self.kind == "faster" else value > self.target

    def cells(self):
        if self.kind == "memory":
            return self.work, f"{self.ours / 1e6:.0f} MB", "", "", "", self.target_text(), ""
        if self.kind == "count":
            ours, theirs = (f"{x} in {self.rounds:,} steps" for x in (self.ours, self.theirs))
            theirs = theirs if self.peer else ""
            return self.work, ours, self.peer, theirs, "", self.target_text(), ""
        sign = "+" if self.kind == "adds" else ""
        return (
            self.work,
            duration(self.ours, sign),
            self.peer,
            duration(self.theirs, sign),
            self.ratio_text(),
            self.target_text(),
            "" if self.bandwidth_share is None else f"{self.bandwidth_share:.0%}",
        )

    def ratio_text(self):
        """A ratio of times is shown as a factor of at least 1, with "faster" or "slower"."""
        if self.kind != "adds" and self.interval and self.interval[0] < 1 < self.interval[1]:
            low, high = sorted(end if self.kind == "takes" else 1 / end for end in self.interval)
            return f"the same within noise ({_figure(low)}x to {_figure(high)}x its time)"
        words, is_inverted = self._wording(self.ratio)
        values = [self.ratio, *(self.interval or ())]
        ratio, *ends = (1 / value if is_inverted else value for value in values)
        spread = " to ".join(map(_figure, sorted(ends))) or "one round"
        return f"{_figure(ratio)}x {words} ({spread})"

    def target_text(self):
        if self.target is None:
            return ""
        if self.kind == "memory":
            text = f"<= {self.target / 1e6:.0f} MB"
        elif self.kind == "count":
            text = f"<= {self.target:g}"
        else:
            words, is_inverted = self._wording(self.target)
            factor = 1 / self.target if is_inverted else self.target
            text = f"{'>=' if words == 'faster' else '<='} {factor:.3g}x {words}"
        return f"{text} MISSED" if self.missed else text

    def _wording(self, ratio):
        """The words that follow the factor, and whether the factor is the ratio's reciprocal."""
        if self.kind == "adds":
            return "its overhead", False
        is_inverted = ratio < 1
        is_faster = is_inverted if self.kind == "takes" else not is_inverted
        return "faster" if is_faster else "slower", is_inverted


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    panels: dict[str, dict[str, float]] = field(default_factory=dict)  # of the chart
    bandwidths: dict[str, list[float]] = field(default_factory=dict)

    def bandwidth(self, kind):
        """Measured anew beside each race, as it drifts on a shared machine."""
        self.bandwidths.setdefault(kind, []).append(measure_bandwidth(kind))
        return self.bandwidths[kind][-1]

    def table(self):
        return [HEADINGS, *(row.cells() for row in self.rows)]

    def caption(self):
        machine = describe_machine()
        versions = ", ".join(f"{name} {own}" for name, own in machine["versions"].items() if own)
        speeds = [
            f" {_BANDWIDTHS[kind]} at {min(own) / 1e9:.1f} to {max(own) / 1e9:.1f} GB/s."
            for kind, own in self.bandwidths.items()
        ]
        return (
            f"{machine['processor']}, {machine['threads']} threads, {machine['kernels']} kernels; "
            f"{versions}.{''.join(speeds)}"
        )

    def save(self, path):
        rows = [asdict(row) | {"missed": row.missed} for row in self.rows]
        facts = {"machine": describe_machine(), "bandwidths": self.bandwidths}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(facts | {"rows": rows, "panels": self.panels}, indent=1) + "\n")


def duration(seconds, sign=""):
    scale, unit = next(u for u in ((1, "s"), (1e-3, "ms"), (0, "us")) if abs(seconds) >= u[0])
    return f"{sign if seconds > 0 else ''}{_figure(seconds / (scale or 1e-6))} {unit}"


def _figure(value):
    return f"{value:.0f}" if abs(value) >= 99.5 else f"{value:#.{2 if abs(value) < 0.9 else 3}g}"
