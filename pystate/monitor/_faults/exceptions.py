"""Looks for a non-finite value behind an exception that the user's code or a library raised."""

import sys
import textwrap
from contextlib import suppress
from types import FrameType

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import has_group
from pystate._common.tracing import is_replaying
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame.advice import for_scaled_gradients
from pystate.monitor._blame.raised import (
    chain_of,
    frames_of,
    is_programming_error,
    is_worth_examining,
    mentions_nan_or_inf,
    nonfinite_variables,
    text_of,
)
from pystate.monitor._faults.conclusions import incident_from_scans
from pystate.monitor._faults.damage import KnownNonFinite
from pystate.monitor._faults.investigate import Fault, Investigator
from pystate.monitor._faults.respond import Response
from pystate.monitor._incidents.incident import Incident, NonFiniteError
from pystate.monitor._records.damage import Damage
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step

_EXPLAINED_MARK = "_explained_by_pystate"
_ARGUMENTS_GONE = "the call's arguments are gone. Start the script with `pystate run`."


class ExceptionExaminer:
    """Turns an exception into an incident, if its step holds a non-finite value.

    It uses no collective, since the exception may have been raised on this rank alone.
    """

    def __init__(
        self, run: Run, known: KnownNonFinite, investigator: Investigator, response: Response
    ) -> None:
        self._run, self._known = run, known
        self._investigator, self._response = investigator, response

    def examine(
        self,
        step: Step,
        error: BaseException,
        frames: list[FrameType],
        is_final: bool,
        is_printed: bool,
    ) -> None:
        """Show the diagnosis, if there is one, beside the exception. This method never raises.

        `is_final` says that the exception ends the watch or the program, and `is_printed` that
        Python will print its notes.
        """
        run = self._run
        if run.is_paused or self._investigator.faults > run.options.max_incidents:
            return
        # After a CUDA error every operation fails, and the user's exception must still propagate.
        with suppress(Exception), torch.inference_mode(False):
            if is_worth_examining(error) and not is_explained(error) and not is_replaying():
                fault = self._find_fault(step, error, frames, is_final)
                if fault is not None and (incident := self._investigator.in_step(fault, None)):
                    step.losses.clear()  # They must not be reported again at the next update.
                    # The user may catch the exception and go on.
                    self._response.restore(incident, step.buffers_at_start)
                    if show_beside(error, incident, is_printed):  # Then nobody sees the note.
                        saved = "" if incident.path is None else f" See {incident.path}"
                        print(f"pystate: {incident.headline}{saved}", file=sys.stderr)

    def _find_fault(
        self, step: Step, error: BaseException, frames: list[FrameType], is_final: bool
    ) -> Fault | None:
        """Collect the signs of a non-finite value, or return None if a replay is not warranted."""
        run, tape, scaler = self._run, self._run.tape, self._run.scaler
        model_index = run.inventory.model_index

        def is_computed(tensor: Tensor) -> bool:
            return tensor.grad_fn is not None or bool(tape and tape.registry.result_for(tensor))

        # A step that the scaler has skipped stays open until the next call.
        has_step = step.scope is not None and not run.has_scaler_updated(step)
        other_calls = step.evaluations.recordings(model_index) if step.evaluations else []
        for call in step.failed_calls if has_step else ():
            if call.module is not None and call.parent_reached is None:
                with unobserved():
                    recording = call.to_recording(model_index, step.buffers_at_start)
                other_calls += filter(None, [recording])
        causes = [(error, frames), *((cause, frames_of(cause)) for cause in chain_of(error)[1:])]
        # The earliest exception of the chain is the nearest to the origin, so it is tried first.
        variables_by_cause = (
            nonfinite_variables(*cause, is_computed) for cause in reversed(causes)
        )
        variables = next(filter(None, variables_by_cause), {})
        step_tape = None if tape is None else tape.cut(suspects=variables.values(), has_raised=True)
        can_replay = has_step or other_calls or (step_tape is not None and step_tape.entries)
        if not (can_replay or (variables and step.evaluations)):
            return None

        is_about_values = bool(variables) or any(mentions_nan_or_inf(cause) for cause, _ in causes)
        with unobserved():
            damage = self._known.so_far(step) if has_step else []
        if is_programming_error(error) and damage == [Damage("loss", "")]:
            damage = []  # Before backward, a returned scalar may be a metric that is never used.
        if scaler is not None and not is_about_values:
            # The scaler would have skipped this step, so only a buffer counts. An exit may be the
            # user's own guard against a non-finite loss, so then the loss counts too.
            counted = ("buffer", "loss") if isinstance(error, SystemExit) else ("buffer",)
            damage = [entry for entry in damage if entry.target in counted]
        if variables:
            damage = [Damage("value", next(iter(variables))), *damage]
        if not damage:
            # A mere mention of a NaN is no reason to repeat a step of a run that may go on.
            if not (is_about_values and is_final):
                return None
            damage = [Damage("value", "")]

        readings = run.scans.peek()
        incident = incident_from_scans(
            run.step_number, damage, readings, run.options.ranges_every == 1
        )
        details = incident.details
        if is_alone := has_group() and dist.get_world_size() > 1:
            details["ranks"] = dist.get_world_size()
        targets = {entry.target for entry in damage}
        if scaler is not None and "gradient" in targets and "loss" not in targets:
            details["backward_advice"] = for_scaled_gradients(scaler.get_scale())
        if error.__traceback__ is not None:
            details["exception"] = textwrap.shorten(text_of(error)[:400], 170)
        else:
            details["notes"] = ["It was found as the program ended, in mid-step."]
        calls, obstacle = step.calls if has_step else None, None if can_replay else _ARGUMENTS_GONE
        parameters = run.inventory.parameters()
        return Fault(
            incident, calls, readings, parameters, step_tape, is_alone, other_calls, obstacle
        )


def is_explained(error: BaseException) -> bool:
    return any(
        isinstance(cause, NonFiniteError) or _EXPLAINED_MARK in vars(cause)
        for cause in chain_of(error)
    )


def show_beside(error: BaseException, incident: Incident, is_printed: bool) -> bool:
    """Add the report to the exception as a note, or print it if the note would not be shown.

    Return whether it became a note. It is printed because a warning can be configured to raise.
    """
    vars(error)[_EXPLAINED_MARK] = True
    if is_printed and not isinstance(error, SystemExit) and hasattr(error, "add_note"):
        error.add_note(f"\npystate: {incident}")
        return True
    print(f"pystate: {incident}", file=sys.stderr)
    return False
