"""Responds to an incident as `on_fault` says: raises, drops the update, or warns."""

from collections import Counter
from dataclasses import replace
from typing import Any, Literal

from pystate._common.model_index import ModelIndex
from pystate.monitor._incidents.incident import Incident, NonFiniteError, with_note
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._live.buffers import SavedBuffers
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.recording import restore_buffers, rewind_buffers

OnFault = Literal["raise", "skip", "warn"]
OnSpike = Literal["warn", "skip", "raise", "ignore"]
_DROPPED_MARK = "_update_was_dropped"
_NO_BUFFERS = (
    "The step cannot be skipped: no call of the model was seen, so its buffers were not saved. "
    "If a CUDA graph runs the model, replay it inside `Watch.run`."
)


def take_dropped_mark(optimizer: Any) -> bool:
    """Return whether a watch has dropped an update of this optimizer, and clear that mark."""
    return bool(vars(optimizer).pop(_DROPPED_MARK, False))


class Response:
    """Carries out `on_fault`, and counts the dropped updates against `max_skips`."""

    def __init__(
        self, on_fault: OnFault, max_skips: int | None, investigator: Investigator
    ) -> None:
        self.max_skips = max_skips
        self.dropped = 0
        self._on_fault = on_fault
        self._investigator = investigator
        self._model_index: ModelIndex = investigator.model_index
        self._dropped_in_a_row: Counter[WatchedOptimizer] = Counter()

    def to_healthy_update(self, watched: WatchedOptimizer) -> None:
        self._dropped_in_a_row[watched] = 0

    def may_drop(self, watched: WatchedOptimizer) -> bool:
        return self.max_skips is None or self._dropped_in_a_row[watched] < self.max_skips

    def describe_limit(self) -> str:
        return f"No more updates may be dropped in a row, as max_skips is {self.max_skips}."

    def drop_step(self, watched: WatchedOptimizer, buffers: SavedBuffers | None) -> None:
        """Cancel the coming update, and put the buffers back as they were before the step."""
        watched.drop_update()
        setattr(watched.optimizer, _DROPPED_MARK, True)
        if buffers is not None:
            rewind_buffers(self._model_index, buffers.by_name)
        self.dropped += 1
        self._dropped_in_a_row[watched] += 1

    def to_fault_in_step(
        self, incident: Incident, watched: WatchedOptimizer | None, buffers: SavedBuffers | None
    ) -> bool:
        """Raise, skip or warn. Return whether the update goes ahead in spite of the fault."""
        damaged_buffers = [name for target, name in incident.damage if target == "buffer"]
        if self._on_fault == "skip" and damaged_buffers and buffers is None:
            incident = replace(incident, details=incident.details | {"cannot_skip": _NO_BUFFERS})
        cannot_skip = (
            any(target == "weight" for target, _ in incident.damage)
            or (buffers is not None and not set(damaged_buffers).isdisjoint(buffers.left_out))
            or (watched is not None and not watched.can_stop_update)
        )
        # The incident carries the reason, so that a rank that waits in Join learns of it too.
        if self._on_fault == "skip" and (reason := incident.details.get("cannot_skip")):
            incident = with_note(incident, reason)
            cannot_skip = True
        must_stop = self._on_fault == "raise" or incident.details.get("cannot_go_on")
        if must_stop or (self._on_fault == "skip" and cannot_skip):
            if watched is not None:
                watched.abandon_step()
            raise NonFiniteError(incident)
        if self._on_fault == "warn":
            self._investigator.warn(incident)
            return watched is not None

        if buffers is not None:
            restore_buffers(self._model_index, buffers.by_name, damaged_buffers)
        action = ""
        if watched is not None:
            self.drop_step(watched, buffers)
            streak = self._dropped_in_a_row[watched]
            in_a_row = f", {streak} in a row now" if streak > 1 else ""
            action = f"The update was dropped{in_a_row}. "
        self._investigator.warn(incident, action)
        return False

    def to_exception(self, incident: Incident, buffers: SavedBuffers | None) -> None:
        """With "skip", restore the damaged buffers: the user may catch the exception and go on."""
        if self._on_fault == "skip" and buffers is not None:
            damaged_buffers = [name for target, name in incident.damage if target == "buffer"]
            restore_buffers(self._model_index, buffers.by_name, damaged_buffers)

    def to_fault_in_update(self, incident: Incident) -> None:
        """Raise or warn. An update cannot be undone, so "skip" raises too."""
        if self._on_fault != "warn":
            raise NonFiniteError(incident)
        self._investigator.warn(incident)
