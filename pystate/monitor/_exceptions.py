"""Looks for a non-finite value behind an exception that something else has raised."""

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
    is_a_slip,
    is_worth_a_look,
    nonfinite_variables,
    speaks_of_nonfinite,
    text_of,
)
from pystate.monitor._tape.live import LiveTape

_MARK = "_explained_by_pystate"
# A loop may catch, in every step, an exception that only sounds as if it were about a NaN.
_MOST_REPLAYS_ON_SUSPICION = 10
_ARGUMENTS_GONE = "the call's arguments are gone. Start the script with `pystate run`."


class ExceptionExaminer:
    """It waits for no other rank, since the exception may have been raised on this one alone."""

    def __init__(self, faults: Faults, response: Response) -> None:
        self._faults, self._response = faults, response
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
        """Show the diagnosis beside the exception, if there is one. It never raises an error.

        `is_printed` is false if Python will not show the exception's notes.
        """
        investigator = self._faults.investigator
        if self._faults.observer.paused or investigator.faults > investigator.max_incidents:
            return
        # After an error on a GPU any operation fails, and the user's exception has to go on.
        with suppress(Exception), torch.inference_mode(False):
            if is_worth_a_look(error) and not _is_explained(error) and not is_replaying():
                fault = self._find_fault(error, frames, step, tape)
                if fault is not None and (incident := self._faults.in_step(fault, None)):
                    vars(error)[_MARK] = True
                    self._faults.observer.scans.forget("loss")  # It is not to count again.
                    self._response.to_exception(incident, self._faults.observer.calls.first_buffers)
                    _show(incident, error, is_printed)

    def _find_fault(
        self, error: BaseException, frames: list[FrameType], step: int, tape: LiveTape | None
    ) -> StepFault | None:
        observer, checks = self._faults.observer, self._faults.checks
        model_index = self._faults.investigator.model_index

        def is_computed(tensor: Tensor) -> bool:
            return tensor.grad_fn is not None or bool(tape and tape.registry.result_for(tensor))

        # A step that the scaler has skipped stays open until the next call.
        has_step = observer.step_is_open and not checks.scaler_has_updated()
        evaluations = observer.evaluations.recordings(model_index)
        causes = [(error, frames), *((one, frames_of(one)) for one in chain_of(error)[1:])]
        found = (nonfinite_variables(*one, is_computed) for one in reversed(causes))
        values = next(filter(None, found), {})
        cut = None if tape is None else tape.cut(suspects=values.values(), has_raised=True)
        can_replay = has_step or evaluations or (cut is not None and cut.entries)
        if not (can_replay or (values and observer.evaluations)):
            return None

        is_about_values = bool(values) or any(speaks_of_nonfinite(one) for one, _ in causes)
        buffers = observer.calls.first_buffers
        damage = checks.look(observer.step_scope(), buffers) if has_step else []
        if is_a_slip(error) and damage == [Damage("loss", "")]:
            damage = []  # Before backward, a returned scalar may be a metric that is never used.
        if checks.scaler is not None and not is_about_values:
            # A scaler would have skipped the step, unless a guard had stopped at the loss.
            counted = ("buffer", "loss") if isinstance(error, SystemExit) else ("buffer",)
            damage = [one for one in damage if one.target in counted]
        damage[:0] = [Damage("value", name) for name in list(values)[:1]]
        if not damage:
            if not is_about_values or self._replays_on_suspicion >= _MOST_REPLAYS_ON_SUSPICION:
                return None
            self._replays_on_suspicion += 1
            damage = [Damage("value", "")]

        is_alone = has_group() and dist.get_world_size() > 1
        details: dict[str, Any] = {"ranks": dist.get_world_size()} if is_alone else {}
        targets = {one.target for one in damage}
        if checks.scaler is not None and "gradient" in targets and "loss" not in targets:
            details["backward_advice"] = for_scaled_gradients(checks.scaler.get_scale())
        if was_raised := error.__traceback__ is not None:
            details["exception"] = textwrap.shorten(text_of(error)[:400], 170)
        return StepFault(
            step,
            damage,
            observer.scans.peek(),
            checks.parameters(),
            cut,
            notes=[] if was_raised else ["It was found as the program ended, in mid-step."],
            details=details,
            evaluations=evaluations,
            has_step=has_step,
            is_alone=is_alone,
            obstacle=None if can_replay else _ARGUMENTS_GONE,
        )


def _is_explained(error: BaseException) -> bool:
    return any(isinstance(one, NonFiniteError) or _MARK in vars(one) for one in chain_of(error))


def _show(incident: Incident, error: BaseException, is_printed: bool) -> None:
    """The exception may be caught, so a line goes to stderr anyway. A warning could raise."""
    if is_printed and not isinstance(error, SystemExit) and hasattr(error, "add_note"):
        error.add_note(f"\npystate: {incident}")
        saved = "" if incident.path is None else f" See {incident.path}"
        print(f"pystate: {incident.headline}{saved}", file=sys.stderr)
    else:
        print(f"pystate: {incident}", file=sys.stderr)
