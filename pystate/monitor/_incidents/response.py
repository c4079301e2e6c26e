"""What `on_fault` does about an incident."""

from typing import Literal

from pystate._common.anatomy import Anatomy
from pystate.monitor._incidents.incident import Incident, NonFiniteError
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._live.buffers import SavedBuffers
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.recording import restore_buffers

OnFault = Literal["raise", "skip", "warn"]


class Response:
    def __init__(self, on_fault: OnFault, investigator: Investigator) -> None:
        self._on_fault, self._investigator = on_fault, investigator
        self._anatomy: Anatomy = investigator.anatomy
        self._dropped_in_a_row = 0

    def to_healthy_update(self) -> None:
        self._dropped_in_a_row = 0

    def to_fault_in_step(
        self, incident: Incident, watched: WatchedOptimizer | None, buffers: SavedBuffers | None
    ) -> bool:
        """Raise, skip or warn. Returns whether an update is about to apply the fault."""
        poisoned = [name for target, name in incident.damage if target == "buffer"]
        cannot_undo = any(target == "weight" for target, _ in incident.damage) or (
            buffers is not None and not set(poisoned).isdisjoint(buffers.left_out)
        )
        cannot_undo |= watched is not None and not watched.can_stop_update
        must_stop = self._on_fault == "raise" or incident.details.get("cannot_go_on")
        if must_stop or (self._on_fault == "skip" and cannot_undo):
            # Raising skips GradScaler's cleanup, so remove its attributes here.
            for name in ("grad_scale", "found_inf") if watched else ():
                vars(watched and watched.optimizer).pop(name, None)
            raise NonFiniteError(incident)
        if self._on_fault == "warn":
            self._investigator.warn(incident)
            return watched is not None

        if buffers is not None:
            restore_buffers(self._anatomy, buffers.by_name, poisoned)
        action = ""
        if watched is not None:
            watched.drop_update()
            self._dropped_in_a_row += 1
            streak = (
                f", {self._dropped_in_a_row} in a row now" if self._dropped_in_a_row > 1 else ""
            )
            action = f"The update was dropped{streak}. "
        self._investigator.warn(incident, action)
        return False

    def to_exception(self, incident: Incident, buffers: SavedBuffers | None) -> None:
        """The user may catch it and go on."""
        if self._on_fault == "skip" and buffers is not None:
            poisoned = [name for target, name in incident.damage if target == "buffer"]
            restore_buffers(self._anatomy, buffers.by_name, poisoned)

    def to_fault_in_update(self, incident: Incident) -> None:
        """It cannot be undone, so "skip" raises too."""
        if self._on_fault != "warn":
            raise NonFiniteError(incident)
        self._investigator.warn(incident)
