"""Responds to an incident as `on_fault` says: raises, drops the update, or warns."""

from typing import Any

from pystate._common.distributed import own_rank
from pystate._common.lines import warn_user
from pystate.monitor._faults.damage import KnownNonFinite
from pystate.monitor._faults.investigate import Investigator
from pystate.monitor._incidents.incident import Incident, with_note
from pystate.monitor._records.scans import scans_of
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._step.buffers import SavedBuffers, restore_buffers, rewind_buffers
from pystate.monitor._step.run import Run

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

    def __init__(self, run: Run, investigator: Investigator, known: KnownNonFinite) -> None:
        self._run, self._investigator, self._known = run, investigator, known

    def obstacle_to_dropping(self, watched: WatchedOptimizer) -> str | None:
        if (limit := self._run.options.max_skips) is None or self._dropped_in_a_row(
            watched
        ) < limit:
            return None
        return f"No more updates may be dropped in a row, as max_skips is {limit}."

    def drop(self, watched: WatchedOptimizer, buffers: SavedBuffers | None) -> None:
        """Cancel the coming update, and put the buffers back as they were before the step."""
        watched.drop_update()
        setattr(watched.optimizer, _DROPPED_MARK, True)
        if buffers is not None:
            rewind_buffers(self._run.inventory.model_index, buffers.by_name)
        self._run.tally.dropped += 1
        track = self._run.log.tracks[watched]
        track.memories[self] = track.count, self._dropped_in_a_row(watched) + 1

    def to_raise(
        self, incident: Incident, watched: WatchedOptimizer | None, buffers: SavedBuffers | None
    ) -> Incident | None:
        """The incident to raise, or None if the run can go on. An update cannot be undone."""
        on_fault = self._run.options.on_fault
        if on_fault != "skip":
            return incident if on_fault == "raise" or incident.cannot_go_on else None
        damaged = _damaged_buffers(incident)
        # The incident carries its reason, so that a rank that waits in Join learns of it too.
        if reason := (_NO_BUFFERS if damaged and buffers is None else incident.cannot_skip):
            return with_note(incident, reason)
        cannot_skip = (
            any(target in ("weight", "optimizer state") for target, _ in incident.damage)
            or (buffers is not None and not set(damaged).isdisjoint(buffers.left_out))
            or (buffers is not None and _held_nan_before(buffers, damaged))
            or (watched is not None and not watched.can_stop_update)
        )
        return incident if cannot_skip or incident.cannot_go_on else None

    def go_on(
        self, incident: Incident, watched: WatchedOptimizer | None, buffers: SavedBuffers | None
    ) -> None:
        """Warn, and with "skip" undo the step. `watched` is the optimizer whose update to drop."""
        self.restore(incident, buffers)
        action = ""
        if self._run.options.on_fault == "skip" and watched is not None:
            self.drop(watched, buffers)
            streak = self._dropped_in_a_row(watched)
            action = f"The update was dropped{f', {streak} in a row now' if streak > 1 else ''}. "
        self.warn(incident, action)

    def restore(self, incident: Incident, buffers: SavedBuffers | None) -> None:
        """With "skip", restore the damaged buffers."""
        if self._run.options.on_fault == "skip" and buffers is not None:
            restore_buffers(
                self._run.inventory.model_index, buffers.by_name, _damaged_buffers(incident)
            )
            self._known.forget_buffers(_damaged_buffers(incident))

    def warn(self, incident: Incident, action: str) -> None:
        """Warn on the first of the ranks that have this incident."""
        faults = self._investigator.faults
        beyond = faults - self._run.options.max_incidents
        if incident.first_rank not in (None, own_rank()):
            return
        if beyond <= 0:
            warn_user(f"{action}{incident}")
        elif beyond.bit_count() == 1:  # Beyond max_incidents, only powers of two warn.
            warn_user(f"{action}{incident.headline} That makes {faults} faults.")

    def _dropped_in_a_row(self, watched: WatchedOptimizer) -> int:
        track = self._run.log.tracks[watched]
        latest_drop, streak = track.memories.get(self, (0, 0))
        return streak if latest_drop >= track.count - 1 else 0


def _held_nan_before(buffers: SavedBuffers, names: list[str]) -> bool:
    copies = scans_of((name, buffers.copy_of(name)) for name in names) if names else {}
    return any(scan.nan_count for scan in copies.values())


def _damaged_buffers(incident: Incident) -> list[str]:
    return [name for target, name in incident.damage if target == "buffer"]
