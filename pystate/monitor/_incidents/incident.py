"""`Incident`, which holds the diagnosis of a fault and formats its report, and `NonFiniteError`."""

import linecache
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pystate._common.alert_kinds import SPIKE
from pystate._common.model_index import owner_of
from pystate._common.text import listing, module_label
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.shadow import OriginKind
from pystate.monitor._incidents.provenance import describe_differences, provenance_of
from pystate.monitor._incidents.saved_step import (
    explain_saved,
    load_saved_state,
    read_step,
    replay_saved,
)
from pystate.monitor._incidents.verdicts import explain_verdict
from pystate.monitor._records.damage import Damage, describe_damage
from pystate.monitor._replay.result import ReplayResult

CAPTURE = "capture"
# These details describe the original run, so they still hold after another replay.
_RUN_DETAILS = (
    "live",
    "parameter",
    "ranks",
    "dropped_calls",
    "was_alone",
    "was_taped",
    "exception",
    "progress",
    "divergence",
    "run_advice",
    "live_advice",
    "backward_advice",
    "model_class",
    "versions",
)
_OTHER_DEVICE = "This replay ran {}. Their kernels, rounding and random numbers differ."
_SOURCE_DETAILS = "code", "own_line"


@dataclass(frozen=True)
class Incident:
    """The diagnosis of one fault: which operation produced a NaN or inf, where, and from what.

    You get one from `NonFiniteError.incident`, `Watch.incidents` or `load_incident`. `str()` gives
    the full report, and `headline` its summary in one line. A saved spike, or a step that
    `Watch.capture` saved, also loads as an incident, for which `is_finite` is True. A crash and a
    hang are incidents too, with no `op` and no `damage`.

    Attributes:
        step: The number of optimizer steps before the fault, or of calls in inference.
        rank: The rank on which the fault originated.
        phase: "forward", "backward", "optimizer", or "input" if the batch or a weight was
            non-finite already. With the verdict "outside", it is only where the damage was seen.
            For a hang it is "hang".
        module: The culprit's module, by its name in `named_modules()`. It is "" for the model
            itself, and None if the culprit lies outside the model or its module is unknown.
        op: The culprit operation, such as "aten.div.Tensor", or None if none was found. In
            backward, it is the forward operation whose derivative failed.
        file: The source file of the innermost call outside torch and pystate, or None if unknown.
        line: The line number in `file`, or None if unknown.
        path: The folder that the incident was saved in, or None if it was not saved.
        verdict: The outcome of the replay. "found": the culprit is known. "outside": the value
            came from code that was not replayed. "clean": the fault did not repeat. "failed": the
            replay could not finish. "skipped": there was no replay.
        kind: What went wrong, such as "overflow" or "0/0", or None if there is no culprit. It
            is "unknown" if the culprit could not be run again to tell. For an incident
            that is not a fault, it is "spike", "capture" or "hang". For a crash it is
            "out of range", "shape", "dtype", "device", "device-side assert", "out of memory" or
            "crash".
        rows: The indices of the batch's rows that were affected, or None if unknown.
        damage: What became non-finite, as `(target, name)` pairs such as
            `("gradient", "fc.weight")`.
        details: The remaining facts of the report. Its keys may change between releases.
        cannot_skip: Why `on_fault="skip"` could not drop the update, or None.
        cannot_go_on: Whether the replay broke off inside a sharded model, so that the run must end.
        first_rank: The first of the ranks that investigated the fault together, or None.

    Example:
        >>> import torch
        >>> import pystate
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
        >>> _ = torch.nn.init.constant_(model[0].weight, 1e30)
        >>> try:
        ...     with pystate.watch(model, out=None):
        ...         output = model(torch.tensor([[1.0, 1.0], [1e30, 1.0]]))
        ... except pystate.NonFiniteError as error:
        ...     incident = error.incident
        >>> incident.verdict, incident.kind, incident.phase, incident.module, incident.rows
        ('found', 'overflow', 'forward', '0', [1])
    """

    step: int
    rank: int
    phase: str
    module: str | None
    op: str | None
    file: str | None
    line: int | None
    path: Path | None = None
    verdict: str = "found"
    kind: str | None = None
    rows: list[int] | None = None
    damage: list[Damage] = field(default_factory=list, repr=False)
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    cannot_skip: str | None = field(default=None, repr=False)
    cannot_go_on: bool = field(default=False, repr=False)
    first_rank: int | None = field(default=None, repr=False)

    @cached_property
    def batch(self) -> Any:
        """The arguments of the call in which the fault originated, with tensors on the CPU.

        This is the call's only argument, a dict of its keyword arguments, a tuple of its positional
        arguments, or the pair `(args, kwargs)` if it had both. It is None for a fault in the
        optimizer, and if the call was not kept.
        """
        return None if self.path is None else as_batch(read_step(self.path)["batch"])

    @property
    def model_class(self) -> str | None:
        """The model's qualified class name, such as "torchvision.models.resnet.ResNet".

        It is None for an incident that was saved in format version 1.
        """
        return self.details.get("model_class")

    @property
    def versions(self) -> dict[str, str]:
        """The versions of Python and of the libraries in the original run, by name."""
        return dict(self.details.get("versions", {}))

    @property
    def is_finite(self) -> bool:
        """Whether this is a saved spike or capture, and not a fault."""
        return self.kind in (SPIKE, CAPTURE)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached batch, which may be large or impossible to pickle."""
        return {name: value for name, value in vars(self).items() if name != "batch"}

    def replay(
        self,
        model: nn.Module,
        step: Callable[..., Any] | None = None,
        optimizer: Optimizer | None = None,
    ) -> "Incident":
        """Run the saved step again on the saved weights, to find the culprit.

        This works in any process that can build the model. For a spike or a capture, it measures
        the gradient norm, and finds the rows that dominate it or a spike's other cause. For a fault
        in the optimizer, it repeats one parameter's update and loads no weights. For a crash, it
        tells whether the model's call still raises.

        Args:
            model: A model of the same architecture. It gets its own weights back afterwards. For
                weights that the incident does not hold, the model's own are used, and the report
                says if they differ from those of the original run.
            step: The step function. It is needed only if the fault originated under your own call
                of `Watch.run`, without the tape.
            optimizer: An optimizer of the same class as in the original run. It is needed only if
                the fault originated in the optimizer's update.

        Returns:
            A new `Incident` with the result of this replay. Its `verdict` is "found" if the step
            still fails, and "clean" if it no longer does, as after a fix to the model.

        Raises:
            ValueError: The incident was not saved, `step` or `optimizer` is needed but missing,
                `model` does not match the saved weights, or the batch could not be saved.
        """
        if self.path is None:
            raise ValueError("This incident was not saved, so there is nothing to replay it from.")
        if self.is_finite:
            return _measure_again(self, self.path, model)
        if "summary" in self.details:
            return _crash_again(self, self.path, model)
        result, notes, other_weights, other_device = replay_saved(
            self.path, self.damage, model, step, optimizer
        )
        is_input_unused = result.origin is None and self.phase == "input"
        kept_keys = self.details if is_input_unused else _RUN_DETAILS
        details = {key: self.details[key] for key in kept_keys if key in self.details}
        if other_weights:
            details["other_weights"] = other_weights
        if other_device:
            details["other_device"] = other_device
            notes.append(_OTHER_DEVICE.format(other_device))
        details["lacks_step"] = self.details.get("unsaved_step")
        blank = replace(self, op=None, file=None, line=None, kind=None, rows=None, details=details)
        notes += describe_differences(self.details, provenance_of(model))
        replayed = with_replay_result(reduce(with_note, notes, blank), result)
        could_repeat = self.op is not None and not details["lacks_step"]
        if could_repeat and replayed.verdict in ("clean", "outside"):
            # "Outside" here is the original run's own NaN, in the saved gradient of the output.
            details = replayed.details | {
                "former_fault": f"{self.kind} in {self.op}",
                "lacks_loss": replayed.verdict == "outside",
            }
            return replace(replayed, verdict="clean", details=details)
        # The file that holds the culprit may not be on this machine.
        if replayed.file and (replayed.file, replayed.line) == (self.file, self.line):
            source = {key: self.details[key] for key in _SOURCE_DETAILS if key in self.details}
            replayed.details.update(source)
        return replayed

    def load_weights(self, model: nn.Module) -> None:
        """Overwrite the weights and buffers of `model` with those that the saved step began with.

        If only the trainable weights were saved, it warns unless the others are the incident's.

        Args:
            model: A model of the same architecture.

        Raises:
            ValueError: The incident was not saved or holds no weights, or `model` does not match
                them. The model is then unchanged.
        """
        if self.path is None:
            raise ValueError("This incident was not saved, so it holds no weights.")
        load_saved_state(self.path, model)

    def __str__(self) -> str:
        details = self.details
        place = self.file and f"{self.file}:{self.line}"
        rows = self.rows and listing(self.rows, 12)
        is_current = "former_fault" not in details
        shows_scans = is_current and self.verdict != "found"
        table = {
            "at": place and "\n".join(filter(None, [place, details.get("code", "")[:160]])),
            "called at": "\n".join(filter(None, details.get("own_line", ()))),
            "alert": "\n".join(map(_wrap, details.get("message", "").splitlines())),
            "derivative": details.get("inner_op") and f"failed in {details['inner_op']}",
            "operands": "\n".join(details.get("operands", ())),
            "result" if self.op else "values": details.get("result"),
            "found": "\n".join(map(_wrap, details.get("facts", ()))),
            "batch rows": rows,
            "damaged": is_current and _wrap(describe_damage(self.damage)),
            "raised": _wrap(details.get("exception", "")),
            "replay": _wrap(self.explanation),
            "live scans": shows_scans and "\n".join(details.get("live", ())),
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
        """The verdict in words, or "" if the culprit was found.

        For a spike or a capture, it is what `replay` has measured.
        """
        if self.is_finite or "summary" in self.details:
            return str(self.details.get("measured", ""))
        return explain_verdict(self.verdict, self.details, self.damage)

    @property
    def headline(self) -> str:
        """One sentence with the step and, as far as they are known, the culprit and its module."""
        when = f"Step {self.step}" + (f", rank {self.rank}" if self.details.get("ranks") else "")
        if summary := self.details.get("summary"):
            return f"{when}: {summary}."
        if self.is_finite:
            return f"{when}: {'a spike' if self.kind == SPIKE else 'captured on demand'}."
        if former_fault := self.details.get("former_fault"):
            there = ", on another kind of device" if self.details.get("other_device") else ""
            return f"{when}: the {former_fault} did not repeat with this model{there}."
        where = "outside the model" if self.module is None else f"in {module_label(self.module)}"
        if self.phase == "input":
            return f"{when}: {self.details.get('source', 'an input')} was not finite to begin with."
        if self.phase == "optimizer":
            where = f"updating {self.details.get('parameter')}"
        if self.op is not None:
            subject = f"the backward of {self.op}" if self.phase == "backward" else self.op
            if self.details.get("is_custom"):
                subject = f"{self.op}, during backward"
            kind = "a fault of unknown kind" if self.kind == diagnosis.UNKNOWN else self.kind
            return f"{when}: {kind} in {subject}, {where}."
        if self.kind == diagnosis.BAD_INPUT:
            return f"{when}: {self.details.get('source')} was not finite before the update."
        if self.verdict == "outside":
            return f"{when}: a value became non-finite outside the calls that were replayed."
        place = "" if self.module is None else f", {where}"
        if self.phase == "backward":  # The cause may still lie in forward.
            return f"{when}: a gradient was not finite{place}."
        return f"{when}: a value became non-finite in {self.phase}{place}."


class NonFiniteError(RuntimeError):
    """A watched model has produced a NaN or inf that does harm.

    That is one in the loss, a gradient, a weight, a buffer or the optimizer's state; or, without an
    optimizer, in the model's output. In training it is usually raised from `optimizer.step()`,
    before the update is applied. The weights, gradients and buffers are as the step left them.
    `str()` gives the full report.

    Attributes:
        incident: The `Incident`, with the culprit operation, its source line and the batch.
    """

    __module__ = "pystate"  # Tracebacks then show the public name.

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident


def advice_for(incident: Incident) -> str | None:
    """Choose the report's advice. Advice from measurements beats the usual fix for the kind."""
    details = incident.details
    if incident.is_finite or "former_fault" in details:
        return None
    if "summary" in details:
        return details.get("advice")
    if details.get("live_advice") and incident.kind == diagnosis.BAD_INPUT:
        return str(details["live_advice"])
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
    """Turn a call's `(args, kwargs)` into the form that `Incident.batch` describes."""
    args, kwargs = call or ((), {})
    if args and kwargs:
        return tuple(args), dict(kwargs)
    if len(args) == 1:
        return next(iter(args))
    return tuple(args) or dict(kwargs) or None


def with_replay_result(incident: Incident, result: ReplayResult) -> Incident:
    """Merge a replay's result into `incident`, overriding what the live scans suggested."""
    origin = result.origin
    incident = incident if result.note is None else with_note(incident, result.note)
    details = dict(incident.details)
    if origin is None or origin.origin_kind is OriginKind.REMOTE:
        verdict = "clean" if result.failure is None else "failed"
        return replace(incident, verdict=verdict, details=details | {"reason": result.failure})
    if origin.origin_kind is OriginKind.OUTSIDE:
        return replace(incident, verdict="outside", module=None)

    details |= {"operands": origin.operands, "result": origin.result, "trail": origin.trail}
    is_masked = origin.is_masked or (origin.is_unused and result.target == "gradient")
    details |= {"advice": origin.advice, "is_masked": is_masked}
    blamed = replace(incident, verdict="found", kind=origin.kind, rows=origin.rows or None)
    if origin.site is None:  # No operation produced the value: it came in with an input.
        details["source"] = source = origin.source or "an input"
        blamed = replace(blamed, kind=diagnosis.BAD_INPUT, file=None, line=None, details=details)
        if result.target == "update":
            return blamed
        # A source is a description such as "the batch's x", or a weight's or buffer's name.
        module = None if source.startswith(("the ", "a ")) else owner_of(source)
        return replace(blamed, phase="input", module=module)

    site = origin.site
    file, line = site.line
    details |= {"inner_op": origin.inner_op, "code": source_line(file, line)}
    details["is_custom"] = site.is_custom
    own_file, own_line = site.own_line
    if own_file not in (None, file):
        details["own_line"] = [f"{own_file}:{own_line}", source_line(own_file, own_line)[:160]]
    blamed = replace(blamed, op=site.op, file=file, line=line, details=details)
    blamed = replace(blamed, kind=origin.kind or diagnosis.INF_AS_VALUE)
    if result.target == "update":
        return blamed
    return replace(blamed, phase="backward" if site.backward else "forward", module=site.module)


def _measure_again(incident: Incident, folder: Path, model: nn.Module) -> Incident:
    """Rerun a saved spike or capture, and report what explains it."""
    healthy_row = incident.details.get("healthy_row")  # Earlier releases saved this with a spike.
    explanation, other_weights, other_device = explain_saved(folder, model, healthy_row)
    details = incident.details | {"measured": explanation.text, "other_weights": other_weights}
    rows = explanation.rows if incident.kind == SPIKE or explanation.do_rows_stand_out else None
    verdict = "failed" if explanation.has_failed else "found"
    notes = describe_differences(incident.details, provenance_of(model))
    notes += [_OTHER_DEVICE.format(other_device)] if other_device else []
    return reduce(with_note, notes, replace(incident, verdict=verdict, rows=rows, details=details))


def _crash_again(incident: Incident, folder: Path, model: nn.Module) -> Incident:
    if not read_step(folder)["recordings"]:
        raise ValueError(
            f"This incident, of the kind {incident.kind!r}, holds no call of the model to replay."
        )
    result, _, other_weights, _ = replay_saved(folder, [], model, None, None)
    text = f"The model's call raised again: {result.failure}"
    if result.failure is None:
        is_covered = incident.module is not None and incident.phase == "forward"
        text = "The model's call ran through" + (
            " this time."
            if is_covered
            else ", but the crash came after it, in code that is not saved."
        )
    details = incident.details | {"measured": text, "other_weights": other_weights}
    return replace(incident, verdict="found" if result.failure else "clean", details=details)


def with_note(incident: Incident, note: str) -> Incident:
    notes = [*incident.details.get("notes", ()), note]
    return replace(incident, details=incident.details | {"notes": notes})


def source_line(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip() if file and line else ""


def _wrap(text: str) -> str:
    return textwrap.fill(text, 86, break_long_words=False, break_on_hyphens=False)
