"""Reports a NaN or inf in a validation pass, and saves its batch. The model does not run again."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from pystate._common.alert_kinds import VALIDATION
from pystate._common.distributed import own_rank
from pystate._common.lines import NO_LINE
from pystate._common.text import describe_counts, module_label
from pystate._common.wrappers import unwrapped
from pystate.kernels._unwrap import unobserved
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._checks.inputs import OddInput, computes_in_fp16, odd_input
from pystate.monitor._checks.wording import with_replay_command
from pystate.monitor._incidents.saving import IncidentData
from pystate.monitor._records.alert import Alert, Note
from pystate.monitor._records.options import Options
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._records.scans import scans_of
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.validation import CallOfCopy, Result
from pystate.monitor._tape.entries import EntryOutput, Tape, TapeEntry
from pystate.monitor._tape.portable import NotPortable, as_torch_calls, to_data

# No loss is computed through these, but metrics are. A metric such as a precision may be 0/0.
# fmt: off
_DISCRETE = {
    "argmax", "argmin", "argsort", "topk", "eq", "ne", "gt", "ge", "lt", "le", "__eq__", "__ne__",
    "__gt__", "__ge__", "__lt__", "__le__", "round", "sign", "long", "int", "bool", "multinomial",
    "isnan", "isfinite", "max", "min", "std", "var", "corrcoef",
}
# fmt: on


class ValidationResults(Check):
    """One alert stands for a whole pass, which is all that lies between two updates."""

    kinds = (VALIDATION,)
    events = (Event.VALIDATION,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._reported: dict[type, int] = {}

    def applies(self, inventory: Inventory) -> bool:
        return bool(inventory.optimizers)

    def look(self, view: View) -> Iterator[Alert]:
        latest = view.log.latest
        if self.options.on_fault == "warn" and latest and not latest.recent[-1].is_finite:
            return  # A fault has been applied to the weights, and is reported as such.
        for result in view.results:
            kind = Alert if result.entry is None else _kind_for(result, view.inventory)
            if kind is not None and self._reported.get(kind) != view.updates:
                self._reported[kind] = view.updates
                yield _report(view, result, kind)


def _kind_for(result: Result, inventory: Inventory) -> type[Alert] | None:
    """Alert for a loss, Note for a metric, and None for a scalar that is not from the model."""
    assert result.entry is not None
    copy = result.call.module if isinstance(result.call, CallOfCopy) else None
    pending, seen, kind, is_all_smooth = [(result.entry, True)], set(), None, True
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            call, is_smooth = item[0].function, item[1]
            if isinstance(call, nn.Module) and (call is copy or unwrapped(call) in inventory.names):
                kind = Alert if is_smooth else kind or Note
                is_all_smooth &= is_smooth
            is_smooth &= getattr(call, "__name__", None) not in _DISCRETE
            pending += [(one, is_smooth) for one in item[0].sources if isinstance(one, TapeEntry)]
    # A copy may be a teacher, whose outputs are often averaged over those that pass a threshold.
    return Note if copy is not None and not is_all_smooth else kind


def _report(view: View, result: Result, kind: type[Alert]) -> Alert:
    model_index, own = view.inventory.model_index, result.call
    with unobserved():
        call = None if isinstance(own, CallOfCopy) else own.to_recording(model_index, None)
        counts = scans_of([("", result.value)])[""]
        odd = _odd_input(call, result.labels) if kind is Alert else None
    name = call.module if call else None
    line = result.entry.line if result.entry else NO_LINE
    held = describe_counts(counts.nan_count, counts.posinf_count, counts.neginf_count)
    if not result.is_loss:
        text = f"The output of {module_label(name or '')} held {held}"
    else:
        subject = "The loss" if kind is Alert else "A metric"
        text = f"{subject} was {held[2:]}" if counts.numel == 1 else f"{subject} held {held}"
    place = line if result.entry or isinstance(own, CallOfCopy) else own.lines[0]
    text += f" at {place[0]}:{place[1]}" if place[0] else ""
    text += ", in a validation pass"
    text += f" of an unwatched {type(own.module).__name__}" if isinstance(own, CallOfCopy) else ""
    text += f" on rank {own_rank()}." if view.ranks else "."
    text += f" {odd.text}" if odd else ""
    alert = kind(VALIDATION, view.step_number, [name] if name else [], text, odd and odd.rows)
    if call is None or not view.is_reported(alert):
        return alert

    data, target = IncidentData.of([call]), "output"
    if result.entry is not None:
        with suppress(NotPortable), unobserved():
            data.recordings, target = [_with_tape(view, call, result.entry)], "loss"
    elif result.is_loss and not math.isnan(counts.abs_max) and counts.neginf_count:
        target = "loss"
    saved = view.save_validation(alert, data, target, line)
    return saved if saved.path is None or odd is not None else with_replay_command(saved)


def _odd_input(call: RecordedCall | None, labels: Tensor | None) -> OddInput | None:
    """Look at the labels of a loss outside the model, and then at the model's batch."""
    odd = odd_input(None, (), {"the batch": labels}, False)
    if odd is not None or call is None:
        return odd
    is_half = computes_in_fp16(call.function, call.autocast)
    return odd_input(call.function, call.args, call.kwargs, is_half)


def _with_tape(view: View, call: RecordedCall, entry: TapeEntry) -> RecordedCall:
    """The recording of all that has led to a loss outside the model."""
    tape = as_torch_calls(Tape.leading_to([entry]), view.inventory.model_index)
    tape.losses = [EntryOutput(entry, ())]
    data = to_data(tape, view.inventory.model_index)
    return replace(call, function=None, module=None, is_whole_step=True, tape=data)
