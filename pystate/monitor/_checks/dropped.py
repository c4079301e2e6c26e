"""Detects a run whose steps are mostly dropped for a NaN or inf, by the script or a GradScaler."""

import math
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.alert_kinds import STEPS_DROPPED
from pystate._common.lines import Line
from pystate._common.text import module_label
from pystate.kernels._backend import norms_of
from pystate.kernels._unwrap import unobserved
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._checks.inputs import OddInput, computes_in_fp16, odd_input
from pystate.monitor._records.alert import Alert, Note
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.kept_call import KeptCall
from pystate.monitor._tape.entries import Scalars

# Most steps are dropped if this many are, with fewer updates among them. A scaler drops some steps
# for their gradients in any run, so it takes more of those.
_MOST, _MOST_FOR_GRADIENTS, _IN_A_ROW = 8, 24, 5
_GRAVER_AT = 100  # This many in a row give a further alert.
_UPDATES_BETWEEN_ALERTS = 1000
_LOOKS_AFTER_A_DROP = 64
_PASSES_WITHOUT_A_LOSS = 128
_GRADIENTS = "a gradient was not finite"
_NO_BACKWARD = "the step function returned no loss, and no backward followed"
# An update without any gradient may be harmless, so only the first few are looked into in vain.
_EMPTY_UPDATES_IN_VAIN = _UPDATES_AFTER_AN_EMPTY_ONE = 8
_UNSEEN = (
    "The last {:,} forward passes of training have led to no update. Their loss is not seen, so it "
    "may be NaN. To have it checked, start the script with `pystate run`."
)


class _Drop(NamedTuple):
    """What was not finite in a step that was dropped."""

    what: str
    step: int
    updates: int
    odd: OddInput | None = None
    is_update: bool = False
    is_by_scaler: bool = False


class _Suspect(NamedTuple):
    """A pass that was not finite. It may yet reach an update, as a step of an RNN does."""

    drop: _Drop
    graphs: list[tuple[Any, set[int]]]
    """For each call: a weak reference into its graph, and the outputs that backward has reached."""
    had_backward: bool
    faults: int


class DroppedSteps(Check):
    """A script's guard shows as a forward pass that holds a NaN, and is followed by another.

    Or it is followed by an empty update, which has no gradient but zeros.
    """

    kinds = (STEPS_DROPPED,)
    events = Event.UPDATE, Event.SKIP, Event.IDLE, Event.LAST_PASS, Event.CLOSE

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._drops: deque[int] = deque(maxlen=_GRAVER_AT)  # Each counts the real updates then.
        self._bad_forwards: deque[int] = deque(maxlen=_GRAVER_AT)
        self._suspects: deque[_Suspect] = deque(maxlen=_GRAVER_AT)
        self._scalars, self._last_scalar = Scalars(), -1
        self._alerted_at, self._severity = -math.inf, 0.0
        self._lowest_scale = math.inf
        self._has_noted = self._has_harmless_nans = False
        self._named_inputs: set[str] = set()
        self._emptied = self._empty_in_vain = self._listens_until = 0

    def applies(self, inventory: Inventory) -> bool:
        return bool(inventory.optimizers)

    def limits(self, view: View) -> Limits:
        if view.updates < self._listens_until:
            return Limits(due=0)
        is_looking = view.watched is not None and self._empty_in_vain < _EMPTY_UPDATES_IN_VAIN
        return Limits(idle=max(0, view.measures.gradient_count - 1)) if is_looking else Limits()

    def look(self, view: View) -> Iterator[Alert]:
        with unobserved():
            if view.event is Event.IDLE:
                self._look_at_pass(view)
            drops = list(self._confirmed(view))
            if view.event is Event.SKIP:
                drops += filter(None, [self._of_scaler(view)])
            elif view.event is Event.UPDATE:
                drops += filter(None, [self._of_update(view)])
            last = self._of_last_pass(view) if view.event is Event.LAST_PASS else None
        for one in drops:
            yield from self._count(view, one)
        if last is not None:
            yield last
        if view.event is Event.IDLE and not self._suspects:
            yield from self._of_unseen_loss(view)

    def _count(self, view: View, drop: _Drop) -> Iterator[Alert]:
        is_scaler, view.idle.dropped_at = drop.is_by_scaler, drop.updates
        now, self._emptied = drop.updates - self._emptied, self._emptied + drop.is_update
        is_bad_forward = drop.what not in (_GRADIENTS, _NO_BACKWARD)
        self._drops.append(now)
        self._bad_forwards += [now] * is_bad_forward
        count, updates = self._majority(now)
        is_recent = drop.updates - self._alerted_at < _UPDATES_BETWEEN_ALERTS
        is_graver = count == _GRAVER_AT > self._severity
        # No scale mends an input beyond fp16, and the scale falls with each such step.
        is_new_input = is_scaler and drop.odd and drop.odd.name not in self._named_inputs
        kind, by = Alert, "The GradScaler has skipped" if is_scaler else "The script has dropped"
        if count and (not is_recent or is_graver):
            self._alerted_at, self._severity = drop.updates, count
            steps = f"{count} of the last {count + updates} steps"
            text = f"{by} {steps if updates else f'{count} steps in a row'}. In the latest, "
        elif is_new_input or (is_bad_forward and not (self._has_noted or is_recent)):
            kind, self._has_noted = Alert if is_new_input else Note, True
            text = f"{by} a step in which "
        else:
            return
        text += f"{drop.what}."
        if drop.odd is not None:
            self._named_inputs.add(drop.odd.name)
            text += f" {drop.odd.text}"
        elif is_scaler and drop.what != _GRADIENTS:
            text += " No scale mends that. It is a fault once the scale is below 1."
        elif drop.what == _NO_BACKWARD:
            text += "" if view.tape else " To have the loss checked, use `pystate run`."
        elif kind is Alert and not is_scaler:
            text += " To have the cause found, let such a step reach the optimizer as it is."
        names, rows = ([drop.odd.name], drop.odd.rows) if drop.odd else ([], None)
        yield kind(STEPS_DROPPED, drop.step, names, text, rows, severity=count)

    def _majority(self, now: int) -> tuple[int, int]:
        """A number of the latest drops and the updates among them, if those are fewer; or zeros."""
        for drops, count, most_updates in (
            (self._drops, _GRAVER_AT, 0),
            (self._bad_forwards, _IN_A_ROW, 0),
            (self._bad_forwards, _MOST, _MOST - 1),
            (self._drops, _MOST_FOR_GRADIENTS, _MOST_FOR_GRADIENTS - 1),
        ):
            if len(drops) >= count and now - drops[-count] <= most_updates:
                return count, now - drops[-count]
        return 0, 0

    def _of_scaler(self, view: View) -> _Drop | None:
        measures, when = view.measures, (view.step_number, view.updates)
        calls = _calls_in(view, range(sys.maxsize))
        values = (loss.value for loss in measures.losses if loss.is_first)
        what = _of_losses(list(values)) or (None if measures.losses else _of_outputs(calls))
        if what is None:  # Until its first update, a scaler is still looking for its scale.
            is_falling = measures.scaling.scale < 0.75 * self._lowest_scale
            self._lowest_scale = min(self._lowest_scale, measures.scaling.scale)
            is_searching = is_falling and not view.updates
            return None if is_searching else _Drop(_GRADIENTS, *when, is_by_scaler=True)
        view.sampler.request(measures.step)  # The next attempt then shows the module.
        if (first := measures.readings.forward) is not None:
            what += f", after {first}"
        return _Drop(what, *when, _odd_input_of(calls), is_by_scaler=True)

    def _of_update(self, view: View) -> _Drop | None:
        """A guard may replace the loss or clear the gradients, and step all the same."""
        drop = None
        if view.measures.gradient_norm == 0 and view.step.scope is not None:
            calls = _calls_in(view, range(sys.maxsize))
            what = _of_scalars(self._take_scalars(view), is_any=True)
            what = what or _of_losses([loss.value for loss in view.measures.losses])
            what = what or _of_outputs(calls)
            if what is None and not view.measures.probed_norm < math.inf:
                what = _GRADIENTS
            is_given_up = not (view.step.losses or view.step.calls.saw_backward)
            has_learnt = any(one.gradient_norm for one in view.track.recent)
            if what is None and is_given_up and view.step.calls.inner and has_learnt:
                what = _NO_BACKWARD
            self._empty_in_vain = 0 if what else self._empty_in_vain + 1
            is_patient = self._empty_in_vain <= _EMPTY_UPDATES_IN_VAIN or view.step.is_sampled
            if view.tape is not None and is_patient:
                self._listens_until = view.updates + _UPDATES_AFTER_AN_EMPTY_ONE
            if what is not None:
                drop = _Drop(
                    what, view.step_number, view.updates, _odd_input_of(calls), is_update=True
                )
        if view.tape is not None and view.updates < self._listens_until:
            self._scalars[:] = []  # The script's variable may no longer hold the loss by then.
            view.tape.collect_into(self._scalars)
        return drop

    def _of_last_pass(self, view: View) -> Alert | None:
        calls = _calls_in(view, view.idle_pass.numbers)
        scalars = self._take_scalars(view)
        if not scalars and view.tape is not None and view.tape.last_scalar is not None:
            scalars = [view.tape.last_scalar]
        what = _of_scalars(scalars) or _of_outputs(calls)
        if what is None or view.faults or view.updates - self._alerted_at < _UPDATES_BETWEEN_ALERTS:
            return None
        odd = _odd_input_of(calls)
        text = f"The run has ended on a step in which {what}." + (f" {odd.text}" if odd else "")
        names, rows = ([odd.name], odd.rows) if odd else ([], None)
        return Alert(STEPS_DROPPED, view.step_number, names, text, rows)

    def _look_at_pass(self, view: View) -> None:
        idle, (numbers, probes, is_cleared, losses) = view.idle, view.idle_pass
        calls = _calls_in(view, numbers)
        scalars = self._take_scalars(view) if losses is None else []
        losses = view.step.losses if losses is None else losses
        has_backward = any(call.reached for call in calls)
        if has_backward and view.has_scaler and not is_cleared:
            return  # That step is judged when the scaler skips it.
        what = _of_scalars(scalars) or _of_losses([loss.value for loss in losses[-1:]])
        if what is None and not self._has_harmless_nans:
            what = _of_outputs(calls)
        if has_backward and any(norms and norms.nonfinite() for norms in probes):
            what = what or _GRADIENTS
        if what is not None:
            drop = _Drop(what, view.step_number, view.updates, _odd_input_of(calls))
            graphs = [] if is_cleared else [(call.graph, call.reached) for call in calls]
            self._suspects.append(_Suspect(drop, graphs, has_backward, view.faults))
            idle.dropped, idle.wanted_looks = idle.dropped + 1, _LOOKS_AFTER_A_DROP
        elif not (scalars or has_backward or idle.wanted_looks or self._has_listened(view)):
            idle.wanted_looks = 1  # The loss is computed after the call, so this takes a pass more.
        if view.tape is not None and idle.wanted_looks:
            view.tape.collect_into(self._scalars)

    def _take_scalars(self, view: View) -> list[tuple[Tensor, Line]]:
        """Before the tape has been asked to collect, the script's variable may hold the loss."""
        scalars, self._scalars[:] = [one for one in self._scalars if one.has_graph], []
        if not scalars and view.tape is not None:
            live = view.tape.registry.live_scalars()
            scalars = [one for one in live if one.entry.number > self._last_scalar]
        self._last_scalar = scalars[-1].entry.number if scalars else self._last_scalar
        return [(one.value, one.entry.line) for one in scalars]

    def _confirmed(self, view: View) -> Iterator[_Drop]:
        """Settle the suspects in their order, as far as it has become clear what came of each."""
        is_overdue = view.updates and view.idle.count > 2 * view.idle.usual + _LOOKS_AFTER_A_DROP
        while self._suspects:
            drop, graphs, had_backward, faults = self._suspects[0]
            has_come_in = not had_backward and any(reached for _, reached in graphs)
            is_freed = not (had_backward or any(graph and graph() for graph, _ in graphs))
            is_past = view.updates > drop.updates or view.event in (Event.UPDATE, Event.CLOSE)
            if has_come_in or faults != view.faults:
                self._has_harmless_nans |= has_come_in and is_past and faults == view.faults
            elif is_freed or is_past or is_overdue or not graphs:
                yield drop
            else:
                return
            self._suspects.popleft()

    def _has_listened(self, view: View) -> bool:
        return view.tape is None or view.tape.collectors.pop(id(self._scalars), None) is not None

    def _of_unseen_loss(self, view: View) -> Iterator[Alert]:
        """Without a loss to look at, only a long silence of the optimizer is a sign."""
        idle = view.idle
        is_long = idle.count - idle.usual >= max(_PASSES_WITHOUT_A_LOSS, 10 * idle.usual)
        if view.tape or view.step.losses or not is_long:
            return
        earlier = _calls_in(view, range(view.idle_pass.numbers.start))
        is_awaiting_backward = all(call.graph and call.graph() for call in earlier)
        is_new = view.updates > max(0, self._alerted_at)
        if is_new and not (is_awaiting_backward or view.step.calls.saw_backward):
            self._alerted_at = view.updates
            yield Alert(STEPS_DROPPED, view.step_number, [], _UNSEEN.format(idle.count))


def _calls_in(view: View, numbers: range) -> list[KeptCall]:
    calls = (*view.step.calls.outermost, *view.step.calls.inner) if view.step.calls else ()
    return [call for call in calls if call.number in numbers and call.module is not None]


def _word_for(value: float) -> str:
    return "NaN" if math.isnan(value) else "inf"


def _of_losses(values: list[Tensor | float]) -> str | None:
    bad = next((value for value in map(float, values) if not math.isfinite(value)), None)
    return None if bad is None else f"the loss was {_word_for(bad)}"


def _of_scalars(scalars: list[tuple[Tensor, Line]], is_any: bool = False) -> str | None:
    """The last scalar, or any, is taken for the loss. The first bad one shows its source."""
    norms = norms_of(tuple(value for value, _ in scalars))
    if not (bad := norms.nonfinite()) or not (is_any or len(scalars) - 1 in bad):
        return None
    file, line = scalars[bad[0]][1]
    place = f" at {file}:{line}" if file else ""
    return f"the loss was {_word_for(norms.largest[bad[-1]])}{place}"


def _of_outputs(calls: list[KeptCall]) -> str | None:
    """Only NaN counts, since an inf may be a mask."""
    calls = [call for call in calls if isinstance(call.excerpt, Tensor)]
    largest = norms_of(tuple(call.excerpt for call in calls)).largest  # type: ignore[misc]
    bad = (call for call, value in zip(calls, largest, strict=True) if math.isnan(value))
    return next((f"the output of {module_label(call.module or '')} held NaN" for call in bad), None)


def _odd_input_of(calls: list[KeptCall]) -> OddInput | None:
    for call in calls:
        if (batch := call.restored_batch()) is not None:
            is_half = computes_in_fp16(call.function, call.autocast)
            if odd := odd_input(call.function, batch[0], batch[1], is_half):
                return odd
    return None
