"""What is known about a fault, and how it reads."""

import linecache
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pystate._common.model_index import owner_of
from pystate._common.text import listing
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.shadow import OriginKind
from pystate.monitor._incidents.provenance import describe_differences, provenance_of
from pystate.monitor._incidents.saved_step import read_step, replay_saved, rerun_saved
from pystate.monitor._live.damage import Damage, describe_damage
from pystate.monitor._replay.result import ReplayResult
from pystate.monitor._replay.rows import find_spike_rows

SPIKE, CAPTURE = "spike", "capture"
_VERDICTS = {
    "clean": "The replay was clean: the fault did not repeat. Suspect code that runs between the "
    "calls that are watched, state that is not replayed, a faulty kernel, or the hardware.",
    "outside": "The calls that were replayed did not make it. It arose in code that was not, such "
    "as a loss outside the model, or a method other than forward. To have the whole step blamed, "
    "start the script with `pystate run`, or give watch tape=True.",
    "failed": "The replay failed, so the operation is not known: {}",
    "skipped": "It was not replayed: {}",
}
# Each of these takes the place of its verdict's words, if the details hold its key.
_SPECIAL_VERDICTS = {
    ("clean", "other_weights"): "The replay was clean, which on other weights says nothing.",
    ("clean", "dropped_calls"): "The calls that were kept replayed clean, so the fault may have "
    "arisen in one that was dropped. Raise max_replay_bytes.",
    ("clean", "was_alone"): "This rank's own calls replayed clean, so the fault may have come from "
    "another rank. After an exception, each rank looks into its own step.",
    ("outside", "lacks_step"): "The calls that were saved did not make it. {lacks_step}",
    ("clean", "lacks_step"): "The calls that were saved replayed clean. {lacks_step}",
    ("clean", "spoilt_later"): "The replay was clean: its backward gave finite gradients. Look "
    "first at code that changes them before the optimizer's step, such as clipping, as that is not "
    "replayed. Else suspect state that is not replayed, a faulty kernel, or the hardware.",
    ("outside", "was_taped"): "The calls that were replayed did not make it. It arose where the "
    "tape cannot see: in TorchScript, under torch.func, in another thread, or outside torch.",
}
# These details tell of the run, and so still hold after another replay.
_OF_THE_RUN = (
    *("live", "parameter", "ranks", "dropped_calls", "was_alone", "was_taped", "exception"),
    *("progress", "divergence", "run_advice", "backward_advice", "model_class", "versions"),
)
_SOURCES = "code", "own_line"


@dataclass(frozen=True)
class Incident:
    """A fault and its culprit, or a saved spike or capture. `str()` gives the report."""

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

    @cached_property
    def batch(self) -> Any:
        """What the call in which it arose was given; None for a fault in the optimizer.

        That is its one argument, a dict of its keywords, a tuple of its arguments, or else the
        pair of that tuple and that dict. Tensors are on the CPU.
        """
        return None if self.path is None else as_batch(read_step(self.path)["batch"])

    @property
    def model_class(self) -> str | None:
        """With its module, as in "torchvision.models.resnet.ResNet". Format 1 does not hold it."""
        return self.details.get("model_class")

    @property
    def versions(self) -> dict[str, str]:
        """Of Python and the libraries, in the run where it arose."""
        return dict(self.details.get("versions", {}))

    @property
    def is_finite(self) -> bool:
        """It is no fault: its `kind` is "spike" or "capture"."""
        return self.kind in (SPIKE, CAPTURE)

    def __getstate__(self) -> dict[str, Any]:
        """A batch may be large, and need not be fit for pickle."""
        return {name: value for name, value in vars(self).items() if name != "batch"}

    def replay(
        self,
        model: nn.Module,
        step: Callable[..., Any] | None = None,
        optimizer: Optimizer | None = None,
    ) -> "Incident":
        """Load the saved weights into `model`, and look for the fault again.

        `step` is needed if the fault arose under your own call of `run`, without the tape.
        `optimizer` is needed if it arose in the optimizer's step.
        Of a spike or a capture, the gradient norm and the rows that carry it are measured.
        """
        if self.path is None:
            raise ValueError("This incident was not saved, so there is nothing to replay it from.")
        if self.is_finite:
            return _measured_again(self, self.path, model)
        finding, notes, other_weights = replay_saved(self.path, self.damage, model, step, optimizer)
        is_input_unused = finding.origin is None and self.phase == "input"
        kept = self.details if is_input_unused else _OF_THE_RUN
        details = {key: self.details[key] for key in kept if key in self.details}
        details |= {"other_weights": other_weights} if other_weights else {}
        details["lacks_step"] = self.details.get("unsaved_step")
        blank = replace(self, op=None, file=None, line=None, kind=None, rows=None, details=details)
        notes += describe_differences(self.details, provenance_of(model))
        again = with_finding(reduce(with_note, notes, blank), finding)
        # The file that holds the culprit may not be on this machine.
        if again.file and (again.file, again.line) == (self.file, self.line):
            again.details.update({x: self.details[x] for x in _SOURCES if x in self.details})
        return again

    def __str__(self) -> str:
        details = self.details
        place = self.file and f"{self.file}:{self.line}"
        rows = self.rows and listing(self.rows, 12)
        table = {
            "at": place and "\n".join(filter(None, [place, details.get("code", "")[:160]])),
            "called at": "\n".join(filter(None, details.get("own_line", ()))),
            "alert": _wrap(details.get("message", "")),
            "derivative": details.get("inner_op") and f"failed in {details['inner_op']}",
            "operands": "\n".join(details.get("operands", ())),
            "result" if self.op else "values": details.get("result"),
            "batch rows": rows,
            "damaged": _wrap(describe_damage(self.damage)),
            "raised": _wrap(details.get("exception", "")),
            "replay": _wrap(self.explanation),
            "live scans": self.verdict != "found" and "\n".join(details.get("live", ())),
            "last steps": details.get("divergence") and details.get("progress"),
            "note": "\n".join(
                map(_wrap, (*details.get("divergence", ()), *details.get("notes", ())))
            ),
            "usual fix": _wrap(advice_for(self) or ""),
            "saved in": self.path and str(self.path),
        }
        lines = [
            f"  {label:<11}" + str(text).replace("\n", "\n" + " " * 13)
            for label, text in table.items()
            if text
        ]
        return "\n".join(filter(None, [details.get("other_weights"), self.headline, *lines]))

    @property
    def explanation(self) -> str:
        """The verdict in words, unless the culprit was found."""
        if self.is_finite:
            return str(self.details.get("measured", ""))
        facts = self.details | {"spoilt_later": {x for x, _ in self.damage} == {"gradient"}}
        for (verdict, key), words in _SPECIAL_VERDICTS.items():
            if self.verdict == verdict and facts.get(key):
                return words.format_map(facts)
        return _VERDICTS.get(self.verdict, "").format(self.details.get("reason"))

    @property
    def headline(self) -> str:
        when = f"Step {self.step}" + (f", rank {self.rank}" if self.details.get("ranks") else "")
        if self.is_finite:
            return f"{when}: {'a spike' if self.kind == SPIKE else 'captured on demand'}."
        place = f"module {self.module}" if self.module and self.module[0].isdigit() else self.module
        where = "outside the model" if place is None else f"in {place or 'the model'}"
        if self.phase == "input":
            return f"{when}: {self.details.get('source', 'an input')} was not finite to begin with."
        if self.phase == "optimizer":
            where = f"updating {self.details.get('parameter')}"
        if self.op is not None:
            subject = f"the backward of {self.op}" if self.phase == "backward" else self.op
            if self.details.get("is_custom"):
                subject = f"{self.op}, during backward"
            return f"{when}: {self.kind} in {subject}, {where}."
        if self.kind == diagnosis.BAD_INPUT:
            return f"{when}: {self.details.get('source')} was not finite before the update."
        if self.verdict == "outside":
            return f"{when}: a value became non-finite outside the calls that were replayed."
        place = "" if self.module is None else f", {where}"
        if self.phase == "backward":  # Its cause may lie in forward all the same.
            return f"{when}: a gradient was not finite{place}."
        return f"{when}: a value became non-finite in {self.phase}{place}."


class NonFiniteError(RuntimeError):
    """A NaN or inf has reached something that counts or lasts. `incident` says how."""

    __module__ = "pystate"  # for tracebacks

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident


def advice_for(incident: Incident) -> str | None:
    """What was measured at the culprit comes first, and what is usual for its kind comes last."""
    details = incident.details
    if incident.is_finite:
        return None
    if details.get("advice"):
        return str(details["advice"])
    if details.get("run_advice") and incident.kind != diagnosis.BAD_INPUT:
        return str(details["run_advice"])
    is_overflow = incident.kind in (None, diagnosis.OVERFLOW)
    if details.get("backward_advice") and incident.phase == "backward" and is_overflow:
        return str(details["backward_advice"])
    if details.get("is_masked") and incident.phase == "forward":
        return advice.MASKED
    dtype = (details.get("result") or "").partition(" ")[0]
    phase = "forward" if details.get("is_custom") else incident.phase
    return advice.usual_fix(incident.kind, phase, incident.op or "", dtype)


def as_batch(call: tuple[Any, Any] | None) -> Any:
    """From a call's arguments and keywords."""
    args, kwargs = call or ((), {})
    if args and kwargs:
        return tuple(args), dict(kwargs)
    return next(iter(args)) if len(args) == 1 else tuple(args) or dict(kwargs) or None


def with_finding(incident: Incident, finding: ReplayResult) -> Incident:
    """`incident` holds what the live scans suggest, which stands unless the replay knows better."""
    origin, details = finding.origin, dict(incident.details)
    if origin is None or origin.origin_kind is OriginKind.REMOTE:
        verdict = "clean" if finding.failure is None else "failed"
        return replace(incident, verdict=verdict, details=details | {"reason": finding.failure})
    if origin.origin_kind is OriginKind.OUTSIDE:
        return replace(incident, verdict="outside", module=None)

    details |= {"operands": origin.operands, "result": origin.result, "trail": origin.trail}
    is_masked = origin.is_masked or (origin.is_unused and finding.target == "gradient")
    details |= {"advice": origin.advice, "is_masked": is_masked}
    found = replace(incident, verdict="found", kind=origin.kind, rows=origin.rows or None)
    if origin.site is None:
        details["source"] = source = origin.source or "an input"
        found = replace(found, kind=diagnosis.BAD_INPUT, file=None, line=None, details=details)
        if finding.target == "update":
            return found
        module = None if source.startswith(("the ", "a ")) else owner_of(source)
        return replace(found, phase="input", module=module)

    site, (file, line) = origin.site, origin.site.line
    details |= {"inner_op": origin.inner_op, "code": source_line(file, line)}
    details["is_custom"] = site.is_custom
    own_file, own_line = site.own_line
    if own_file not in (None, file):
        details["own_line"] = [f"{own_file}:{own_line}", source_line(own_file, own_line)[:160]]
    found = replace(found, op=site.op, file=file, line=line, details=details)
    found = replace(found, kind=origin.kind or diagnosis.INF_AS_VALUE)
    if finding.target == "update":
        return found
    return replace(found, phase="backward" if site.backward else "forward", module=site.module)


def _measured_again(incident: Incident, folder: Path, model: nn.Module) -> Incident:
    again, other_weights = rerun_saved(folder, model)
    spike_rows = find_spike_rows(again.batches, incident.details.get("healthy_row"))
    measured = f"The gradient norm is {again.norm_of(again.norms):.3g}, with any loss scale in it."
    if again.failure is not None:
        measured = f"It failed: {again.failure}"
    elif not again.norms:
        measured = "Forward ran, but the step holds no backward."
    details = incident.details | {"measured": measured, "other_weights": other_weights}
    is_telling = spike_rows is not None and (incident.kind == SPIKE or spike_rows.stand_out)
    rows = spike_rows.rows or None if spike_rows is not None and is_telling else None
    verdict = "found" if again.failure is None else "failed"
    notes = describe_differences(incident.details, provenance_of(model))
    return reduce(with_note, notes, replace(incident, verdict=verdict, rows=rows, details=details))


def with_note(incident: Incident, note: str) -> Incident:
    notes = [*incident.details.get("notes", ()), note]
    return replace(incident, details=incident.details | {"notes": notes})


def source_line(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""


def _wrap(text: str) -> str:
    return textwrap.fill(text, 86, break_long_words=False, break_on_hyphens=False)
