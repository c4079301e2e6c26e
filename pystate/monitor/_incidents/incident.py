"""What is known about a fault, and how it reads."""

import linecache
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pystate._common.anatomy import owner_of
from pystate._common.text import listing
from pystate.monitor._blame import diagnosis
from pystate.monitor._blame.shadow import Nature
from pystate.monitor._incidents.saved_step import replay_saved
from pystate.monitor._live.damage import Damage, describe_damage
from pystate.monitor._replay.step import Finding

_VERDICTS = {
    "clean": "The replay was clean: the fault did not repeat. Suspect code that runs between the "
    "calls that are watched, state that is not replayed, a faulty kernel, or the hardware.",
    "outside": "It came from outside the model, whose own operations are sound. Run the step "
    "through watch's run(), or give transformers' Trainer a WatchCallback(trainer), so that the "
    "loss is replayed too.",
    "failed": "The replay failed, so the operation is not known: {}",
    "skipped": "It was not replayed: {}",
}
_PARTLY_CLEAN = (
    "The calls that were kept replayed clean, so the fault may have arisen in one that was "
    "dropped. Raise max_replay_bytes."
)


@dataclass(frozen=True)
class Incident:
    """A fault, and its culprit. `str()` gives the report."""

    step: int
    """The optimizer steps that were completed before it; in inference, the calls."""
    rank: int
    phase: str
    """"input", "forward", "backward" or "optimizer"."""
    module: str | None
    """Its name in `named_modules()`; None outside the model."""
    op: str | None
    """In backward, the forward operation whose derivative failed."""
    file: str | None
    line: int | None
    path: Path | None = None
    """The folder that it was saved in, if it was."""
    verdict: str = "found"
    """Of the replay: "found", "outside", "clean", "failed" or "skipped"."""
    kind: str | None = None
    rows: list[int] | None = None
    """Of the batch, where they can be told."""
    damage: list[Damage] = field(default_factory=list, repr=False)
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    """The rest of the report. Its keys may change."""

    def replay(
        self,
        model: nn.Module,
        step: Callable[..., Any] | None = None,
        optimizer: Optimizer | None = None,
    ) -> "Incident":
        """Load the saved weights into `model`, and look for the fault again.

        `step` is needed if the fault arose under `run`, and `optimizer` if it arose in its step.
        """
        if self.path is None:
            raise ValueError("This incident was not saved, so there is nothing to replay it from.")
        finding, notes = replay_saved(self.path, self.damage, model, step, optimizer)
        details = {
            k: v
            for k, v in self.details.items()
            if k in ("live", "parameter", "ranks", "dropped_calls")
        }
        blank = replace(self, op=None, file=None, line=None, kind=None, rows=None, details=details)
        blank = reduce(with_note, notes, blank)
        if finding.origin is None and self.phase == "input":
            blank = replace(blank, details=self.details)
        return with_finding(blank, finding)

    def __str__(self) -> str:
        details = self.details
        place = self.file and f"{self.file}:{self.line}"
        rows = self.rows and listing(self.rows, 12)
        table = {
            "at": place and "\n".join(filter(None, [place, details.get("code", "")[:160]])),
            "derivative": details.get("inner_op") and f"failed in {details['inner_op']}",
            "operands": "\n".join(details.get("operands", ())),
            "result" if self.op else "values": details.get("result"),
            "batch rows": rows,
            "damaged": _wrap(describe_damage(self.damage)),
            "replay": _wrap(self.explanation),
            "live scans": self.verdict != "found" and "\n".join(details.get("live", ())),
            "note": "\n".join(map(_wrap, details.get("notes", ()))),
            "usual fix": _wrap(advice_for(self) or ""),
            "saved in": self.path and str(self.path),
        }
        lines = [
            f"  {label:<11}" + str(text).replace("\n", "\n" + " " * 13)
            for label, text in table.items()
            if text
        ]
        return "\n".join([self.headline, *lines])

    @property
    def explanation(self) -> str:
        """The verdict in words, unless the culprit was found."""
        if self.verdict == "clean" and self.details.get("dropped_calls"):
            return _PARTLY_CLEAN
        return _VERDICTS.get(self.verdict, "").format(self.details.get("reason"))

    @property
    def headline(self) -> str:
        when = f"Step {self.step}" + (f", rank {self.rank}" if self.details.get("ranks") else "")
        place = f"module {self.module}" if self.module and self.module[0].isdigit() else self.module
        where = "outside the model" if place is None else f"in {place or 'the model'}"
        if self.phase == "input":
            return f"{when}: {self.details.get('source', 'an input')} was not finite to begin with."
        if self.phase == "optimizer":
            where = f"updating {self.details.get('parameter')}"
        if self.op is None:
            known = self.module is not None or self.verdict == "outside"
            return f"{when}: a value became non-finite in {self.phase}{f', {where}' * known}."
        subject = f"the backward of {self.op}" if self.phase == "backward" else self.op
        return f"{when}: {self.kind} in {subject}, {where}."


class NonFiniteError(RuntimeError):
    """A NaN or inf has reached something that counts or lasts. `incident` says how."""

    __module__ = "pystate"  # for tracebacks

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident


def advice_for(incident: Incident) -> str | None:
    dtype = (incident.details.get("result") or "").partition(" ")[0]
    return diagnosis.usual_fix(incident.kind, incident.phase, incident.op or "", dtype)


def with_finding(incident: Incident, finding: Finding) -> Incident:
    """`incident` holds what the live scans suggest, which stands unless the replay knows better."""
    origin, details = finding.origin, dict(incident.details)
    if origin is None or origin.nature is Nature.REMOTE:
        verdict = "clean" if finding.failure is None else "failed"
        return replace(incident, verdict=verdict, details=details | {"reason": finding.failure})
    if origin.nature is Nature.OUTSIDE:
        return replace(incident, verdict="outside", module=None)

    details |= {"operands": origin.operands, "result": origin.result, "trail": origin.trail}
    found = replace(incident, verdict="found", kind=origin.kind, rows=origin.rows or None)
    if origin.site is None:
        details["source"] = source = origin.source or "an input"
        module = None if source.startswith(("the ", "a ")) else owner_of(source)
        return replace(
            found, phase="input", module=module, kind=diagnosis.BAD_INPUT, details=details
        )

    site, (file, line) = origin.site, origin.site.line
    details |= {"inner_op": origin.inner_op, "code": source_line(file, line)}
    found = replace(found, op=site.op, file=file, line=line, details=details)
    found = replace(found, kind=origin.kind or diagnosis.INF_AS_VALUE)
    if finding.target == "update":
        return found
    return replace(found, phase="backward" if site.backward else "forward", module=site.module)


def with_note(incident: Incident, note: str) -> Incident:
    notes = [*incident.details.get("notes", ()), note]
    return replace(incident, details=incident.details | {"notes": notes})


def source_line(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""


def _wrap(text: str) -> str:
    return textwrap.fill(text, 86, break_long_words=False, break_on_hyphens=False)
