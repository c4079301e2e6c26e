"""One run's figures, as a table and as JSON."""

import json
from dataclasses import asdict, dataclass, field

from benchmarks.machine import describe_machine, measure_bandwidth
from pystate._common.files import write_text

HEADINGS = "work", "pystate", "peer", "its time", "ratio (95% interval)", "target", "bandwidth"
_BANDWIDTHS = {"read": "Torch read memory", "copy": "Torch copied into new pages"}
_RATIOS = {"faster": "{}x faster", "takes": "{}x its time", "adds": "{}x its overhead"}


@dataclass(frozen=True)
class Row:
    work: str
    kind: str  # a key of _RATIOS; "memory", which has no peer; or "count", in `rounds` steps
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
        verdict = " MISSED" * self.missed
        if self.kind == "memory":
            target = f"<= {self.target / 1e6:.0f} MB{verdict}"
            return self.work, f"{self.ours / 1e6:.0f} MB", "", "", "", target, ""
        if self.kind == "count":
            ours, theirs = (f"{x} in {self.rounds:,} steps" for x in (self.ours, self.theirs))
            target = "" if self.target is None else f"<= {self.target:g}{verdict}"
            return self.work, ours, self.peer, theirs if self.peer else "", "", target, ""
        sign = "+" * (self.kind == "adds")
        spread = " to ".join(map(_figure, self.interval)) if self.interval else "one round"
        relation = ">=" if self.kind == "faster" else "<="
        return (
            *(self.work, duration(self.ours, sign), self.peer, duration(self.theirs, sign)),
            f"{_RATIOS[self.kind].format(_figure(self.ratio))} ({spread})",
            "" if self.target is None else f"{relation} {self.target:g}{verdict}",
            "" if self.bandwidth_share is None else f"{self.bandwidth_share:.0%}",
        )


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
    return f"{sign * (seconds > 0)}{_figure(seconds / (scale or 1e-6))} {unit}"


def _figure(value):
    return f"{value:.0f}" if abs(value) >= 99.5 else f"{value:#.{2 if abs(value) < 0.9 else 3}g}"
