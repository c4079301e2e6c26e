"""Counts what a watch has checked and found, for the line that ends `pystate run`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from pystate._common.text import counted

_NO_STEP = "No watched optimizer has stepped"


@dataclass(eq=False)
class Tally:
    """The counters are by kind. It holds nothing of the model, so it may outlive its watch."""

    updates: int = 0
    dropped: int = 0
    backward_passes: int = 0
    warnings: int = 0
    """The warnings that are neither an alert nor a blind spot, as of a coming overflow."""
    faults: Counter[str] = field(default_factory=Counter)
    crashes: Counter[str] = field(default_factory=Counter)
    alerts: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    blind_spots: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of_all(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = vars(cls())
        for tally in tallies:
            total = {name: count + vars(tally)[name] for name, count in total.items()}
        return cls(**total)

    def __str__(self) -> str:
        dropped = f", {self.dropped:,} of them dropped" if self.dropped else ""
        found = {
            "fault": self.faults,
            "crash": self.crashes,
            "alert": self.alerts,
            "note": self.notes,
            "blind spot": self.blind_spots,
        }
        parts = [_by_kind(noun, counts) for noun, counts in found.items() if counts]
        parts += [counted(self.warnings, "other warning")] if self.warnings else []
        findings = "; ".join(parts) or ("Nothing was found" if self.updates else _NO_STEP)
        return f"{counted(self.updates, 'update')} checked{dropped}. {findings}."


def _by_kind(noun: str, counts: Counter[str]) -> str:
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in counts.most_common())
    return f"{counted(counts.total(), noun)} ({kinds})"
