"""Looks for a non-finite value behind an exception that the user's code or a library raised."""

import sys
import textwrap
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import has_group
from pystate._common.tracing import is_replaying
from pystate.monitor._blame.advice import for_scaled_gradients
from pystate.monitor._faults import Faults, StepFault
from pystate.monitor._incidents.incident import Incident, NonFiniteError
from pystate.monitor._incidents.response import Response
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.raised import (
    chain_of,
    frames_of,
    is_programming_error,
    is_worth_examining,
    mentions_nan_or_inf,
    nonfinite_variables,
    text_of,
)
from pystate.monitor._tape.live import LiveTape

_EXPLAINED_MARK = "_explained_by_pystate"
# An exception whose message only mentions a NaN gets a replay too. A loop may catch such an
# exception in every step, so these replays are limited.
_MAX_REPLAYS_ON_SUSPICION = 10
_ARGUMENTS_GONE = "the call's arguments are gone. Start the script with `pystate run`."


class ExceptionExaminer:
    """Turns an exception into an incident, if its step holds a non-finite value.

    It uses no collective, since the exception may have been raised on this rank alone.
    """

    def __init__(self, faults: Faults, response: Response) -> None:
        self._faults = faults
        self._response = response
        self._replays_on_suspicion = 0

    def examine(
        self,
        error: BaseException,
        frames: list[FrameType],
        step: int,
        tape: LiveTape | None,
        *,
        is_printed: bool = True,
    ) -> None:
        """Show the diagnosis, if there is one, beside the exception. This method never raises.

        `is_printed` is false if Python will not print the exception's notes.
        """
        investigator = self._faults.investigator
        if self._faults.observer.paused or investigator.faults > investigator.max_incidents:
            return
        # After a CUDA error every operation fails, and the user's exception must still propagate.
        with suppress(Exception), torch.inference_mode(False):
            if is_worth_examining(error) and not _is_explained(error) and not is_replaying():
                fault = self._find_fault(error, frames, step, tape)
                if fault is not None and (incident := self._faults.in_step(fault, None)):
                    vars(error)[_EXPLAINED_MARK] = True
                    # The same loss must not be reported again at the next update.
                    self._faults.observer.scans.forget("loss")
                    self._response.to_exception(incident, self._faults.observer.calls.first_buffers)
                    _show(incident, error, is_printed)

    def _find_fault(
        self, error: BaseException, frames: list[FrameType], step: int, tape: LiveTape | None
    ) -> StepFault | None:
        """Collect the signs of a non-finite value, or return None if a replay is not warranted."""
        observer = self._faults.observer
        checks = self._faults.checks
        model_index = self._faults.investigator.model_index

        def is_computed(tensor: Tensor) -> bool:
            return tensor.grad_fn is not None or bool(tape and tape.registry.result_for(tensor))

        # A step that the scaler has skipped stays open until the next call.
        has_step = observer.step_is_open and not checks.scaler_has_updated()
        evaluations = observer.evaluations.recordings(model_index)
        causes = [(error, frames), *((cause, frames_of(cause)) for cause in chain_of(error)[1:])]
        # The earliest exception of the chain is the nearest to the origin, so it is tried first.
        variables_by_cause = (
            nonfinite_variables(*cause, is_computed) for cause in reversed(causes)
        )
        variables = next(filter(None, variables_by_cause), {})
        step_tape = None if tape is None else tape.cut(suspects=variables.values(), has_raised=True)
        can_replay = has_step or evaluations or (step_tape is not None and step_tape.entries)
        if not (can_replay or (variables and observer.evaluations)):
            return None

        is_about_values = bool(variables) or any(mentions_nan_or_inf(cause) for cause, _ in causes)
        buffers = observer.calls.first_buffers
        damage = checks.look(observer.step_scope(), buffers) if has_step else []
        if is_programming_error(error) and damage == [Damage("loss", "")]:
            damage = []  # Before backward, a returned scalar may be a metric that is never used.
        if checks.scaler is not None and not is_about_values:
            # The scaler would have skipped this step, so only a buffer counts. An exit may be the
            # user's own guard against a non-finite loss, so then the loss counts too.
            counted = ("buffer", "loss") if isinstance(error, SystemExit) else ("buffer",)
            damage = [entry for entry in damage if entry.target in counted]
        if variables:
            damage = [Damage("value", next(iter(variables))), *damage]
        if not damage:
            if not is_about_values or self._replays_on_suspicion >= _MAX_REPLAYS_ON_SUSPICION:
                return None
            self._replays_on_suspicion += 1
            damage = [Damage("value", "")]

        is_alone = has_group() and dist.get_world_size() > 1
        details: dict[str, Any] = {"ranks": dist.get_world_size()} if is_alone else {}
        targets = {entry.target for entry in damage}
        if checks.scaler is not None and "gradient" in targets and "loss" not in targets:
            details["backward_advice"] = for_scaled_gradients(checks.scaler.get_scale())
        was_raised = error.__traceback__ is not None
        if was_raised:
            details["exception"] = textwrap.shorten(text_of(error)[:400], 170)
        return StepFault(
            step,
            damage,
            observer.scans.peek(),
            checks.parameters(),
            step_tape,
            notes=[] if was_raised else ["It was found as the program ended, in mid-step."],
            details=details,
            evaluations=evaluations,
            has_step=has_step,
            is_alone=is_alone,
            obstacle=None if can_replay else _ARGUMENTS_GONE,
        )


def _is_explained(error: BaseException) -> bool:
    return any(
        isinstance(cause, NonFiniteError) or _EXPLAINED_MARK in vars(cause)
        for cause in chain_of(error)
    )


def _show(incident: Incident, error: BaseException, is_printed: bool) -> None:
    """Add the report to the exception as a note, or print it if the note would not be shown.

    The exception may be caught, so the headline goes to stderr in any case. It is printed because a
    warning can be configured to raise.
    """
    if is_printed and not isinstance(error, SystemExit) and hasattr(error, "add_note"):
        error.add_note(f"\npystate: {incident}")
        saved = "" if incident.path is None else f" See {incident.path}"
        print(f"pystate: {incident.headline}{saved}", file=sys.stderr)
    else:
        print(f"pystate: {incident}", file=sys.stderr)
