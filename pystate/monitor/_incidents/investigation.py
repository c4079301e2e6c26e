"""Turns a step's damage into an incident: runs the replay, agrees with the ranks, and saves it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pystate._common.distributed import CPU, own_rank
from pystate._common.lines import NO_LINE, Line, warn_user
from pystate._common.model_index import ModelIndex, owner_of
from pystate.monitor._blame import diagnosis
from pystate.monitor._blame.shadow import OriginKind
from pystate.monitor._incidents.incident import (
    Incident,
    as_batch,
    source_line,
    with_note,
    with_replay_result,
)
from pystate.monitor._incidents.provenance import provenance_of
from pystate.monitor._incidents.saving import IncidentData, save_incident
from pystate.monitor._incidents.weights import choose_weights
from pystate.monitor._live.compiled import CLEAN_EAGER_REPLAY
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._live.step_scans import Readings, StepRanges
from pystate.monitor._replay.lockstep import CUT_SHORT
from pystate.monitor._replay.result import ReplayResult, describe_failure

_PHASES = "input", "forward", "backward", "optimizer"
_NOT_SAMPLED = "this step was not sampled; ranges_every=1 scans the modules in every step"
_BROKEN_OFF = "The replay broke off inside the sharded model, so training cannot go on."


def incident_from_scans(
    step: int, damage: list[Damage], readings: Readings, sampled: bool, loss_line: Line = NO_LINE
) -> Incident:
    """Build a provisional incident from the live scans alone, before any replay."""
    sightings = [first for first in (readings.forward, readings.backward) if first is not None]
    live = list(map(str, sightings)) or ["no module showed anything" if sampled else _NOT_SAMPLED]
    details: dict[str, Any] = {"live": live}
    incident = Incident(step, own_rank(), "forward", None, None, None, None, damage=damage)
    by_target = dict(reversed(damage))  # Reversing keeps the first name of each target.
    if name := by_target.get("weight"):
        details["source"] = name
        incident = replace(incident, phase="input", module=owner_of(name), kind=diagnosis.BAD_INPUT)
    elif readings.forward is not None:
        incident = replace(incident, module=readings.forward.module)
    elif name := by_target.get("buffer"):
        incident = replace(incident, module=owner_of(name))
    elif by_target.keys() & {"loss", "output"} or by_target.keys() == {"value"}:
        details["code"] = source_line(*loss_line)
        incident = replace(incident, file=loss_line[0], line=loss_line[1])
    else:
        module = readings.backward and readings.backward.module
        incident = replace(incident, phase="backward", module=module)
    return replace(incident, details=details)


def incident_from_update(
    step: int, damage: list[Damage], name: str | None, is_in_model: bool, sampled: bool
) -> Incident:
    """Build a provisional incident for a fault in the update of the parameter `name`."""
    module = owner_of(name) if name and is_in_model else None
    if sampled:
        live = "the gradients and weights were finite before the step"
    else:
        live = "the gradients were finite before the step; the weights were not scanned then"
    details = {"parameter": name, "live": [live]}
    blank = Incident(step, own_rank(), "optimizer", module, None, None, None)
    return replace(blank, damage=damage, details=details)


@dataclass
class Investigator:
    """Replays, counts and saves the faults of one watch."""

    model_index: ModelIndex
    out: Path | None
    max_weight_bytes: float
    max_incidents: int
    always_replays: bool
    faults: int = 0
    incidents: list[Incident] = field(default_factory=list)
    compiled_note: str | None = None
    """What a report says about the scans of a compiled model. It is None for an eager one."""

    @property
    def will_save(self) -> bool:
        return self.out is not None and self.faults < self.max_incidents

    def investigate(
        self,
        incident: Incident,
        replay: Callable[[], ReplayResult] | str,
        incident_data: IncidentData,
        ranks: RankGroup | None,
    ) -> Incident | None:
        """Replay the fault, and return the finished incident, or None if it turns out harmless.

        `replay` runs the replay, or is a string that says why there is none. With `ranks`, every
        rank must call this, and all get the incident of the rank where the fault originated.
        """
        within_cap = self.faults < self.max_incidents
        if not (within_cap or self.always_replays or incident.phase == "optimizer"):
            replay = "there have been max_incidents already."
        if isinstance(replay, str):
            details = incident.details | {"reason": replay}
            incident = replace(incident, verdict="skipped", details=details)
        else:
            try:
                result = replay()
            except Exception as error:  # A failure of the replay must not hide the fault.
                result = ReplayResult(failure=describe_failure(error))
            if not incident_data.was_sampled and result.origin and result.readings:
                incident = _with_replayed_ranges(incident, result.readings, incident_data)
            incident = _conclude(incident, result)
            incident_data.recordings = result.recordings or incident_data.recordings
            incident_data.batch = result.batch or incident_data.batch
            if result.unsaved_step:
                incident = with_note(incident, result.unsaved_step)
                incident.details["unsaved_step"] = result.unsaved_step
        if (lockstep := incident_data.lockstep) is not None:
            lockstep.finish()
        if ranks is not None:
            incident = _best_of_ranks(ranks.share(incident))
            if lockstep is not None and lockstep.has_failed and incident_data.layout.shards_weights:
                incident = with_note(incident, _BROKEN_OFF)
                incident.details["cannot_go_on"] = True
        # An unnamed value is known only from an exception's message, so the replay must confirm it.
        is_unconfirmed = incident.damage == [Damage("value", "")] and incident.verdict != "found"
        if is_unconfirmed or not incident.damage:
            return None
        if self.compiled_note is not None:
            if incident.verdict == "clean":
                incident = with_note(incident, CLEAN_EAGER_REPLAY)
            incident = with_note(incident, self.compiled_note)
        incident = replace(
            incident, details=incident.details | provenance_of(self.model_index.model)
        )
        self.faults += 1
        if within_cap:
            if self.out:
                incident = self.save(incident, incident_data, ranks)
            self.incidents.append(incident)
        reaches_user = within_cap or self.always_replays
        if incident.path is None and incident.rank == own_rank() and reaches_user:
            # There is no folder to read the batch from, so fill the cached property now.
            with suppress(RuntimeError):  # The copy may run out of memory.
                vars(incident)["batch"] = as_batch(copy_batch(incident_data.batch, CPU))
        return incident

    def warn(self, incident: Incident, action: str = "") -> None:
        """Warn on the first rank. `action` is a sentence on what was done about the fault."""
        if incident.details.get("first_rank", own_rank()) != own_rank():
            return  # Every rank has the same incident.
        beyond = self.faults - self.max_incidents
        if beyond <= 0:
            warn_user(f"{action}{incident}")
        elif beyond.bit_count() == 1:  # Beyond max_incidents, only powers of two warn.
            text = f"{action}{incident.headline} That makes {self.faults} faults."
            warn_user(text)

    def save(
        self, incident: Incident, incident_data: IncidentData, ranks: RankGroup | None
    ) -> Incident:
        """Save the incident. If that fails, the incident gets a note and no path.

        With `ranks`, every rank must call this, but only the incident's own rank writes.
        """
        assert self.out is not None
        # After a replay that broke off, the ranks' wrappers would make different collectives.
        may_gather = ranks is not None and not incident.details.get("cannot_go_on")
        try:
            if incident.phase != "optimizer":
                weights = choose_weights(
                    self.model_index, incident_data.layout, self.max_weight_bytes, may_gather
                )
                if weights.note:
                    incident = with_note(incident, weights.note)
                incident_data.weights = weights
            if incident.rank == own_rank():
                incident = save_incident(incident, incident_data, self.model_index, self.out)
        except Exception as error:
            incident = with_note(incident, f"It could not be saved: {describe_failure(error)}")
        if ranks is None:
            return incident
        by_rank = ranks.share((own_rank(), incident))
        return next(saved for rank, saved in by_rank if rank == saved.rank)


def _with_replayed_ranges(
    incident: Incident, readings: Readings, incident_data: IncidentData
) -> Incident:
    """Use the replay's ranges for a step that was not sampled, as the replay repeated its fault."""
    incident_data.history = [
        *incident_data.history,
        StepRanges(incident.step, readings.ranges.outputs),
    ]
    live = ["this step was not sampled, so its modules' ranges are those of the replay"]
    incident = replace(incident, details=incident.details | {"live": live})
    if readings.forward is None or incident.phase == "input":
        return incident
    return replace(incident, phase="forward", module=readings.forward.module, file=None, line=None)


def _conclude(incident: Incident, result: ReplayResult) -> Incident:
    """Apply the replay's result to the incident. An empty `damage` then means it was harmless."""
    origin = result.origin
    targets = {target for target, _ in incident.damage}
    if origin is not None and origin.origin_kind is OriginKind.INTENDED_INF:
        if targets <= {"buffer", "optimizer state"}:  # A running minimum may be reset to inf.
            return replace(incident, damage=[])
        if result.target == "buffer":
            result = ReplayResult()
    if origin is None and incident.phase == "input":
        return incident  # A weight is non-finite, but this batch did not use it.
    was_made_outside = incident.file is not None or targets == {"value"}
    if origin is None and result.failure is None and was_made_outside:
        return replace(incident, verdict="outside", module=None)
    return with_replay_result(incident, result)


def _best_of_ranks(incidents: Sequence[Incident]) -> Incident:
    """Choose the rank's incident with the best explanation, or else with the earliest phase."""

    def order(incident: Incident) -> tuple[int, ...]:
        # If one replay failed by itself and the others were only cut short, suspect that rank.
        has_failed = incident.verdict == "failed" and CUT_SHORT not in incident.details["reason"]
        return (
            not incident.damage,
            incident.verdict != "found",
            not has_failed,
            _PHASES.index(incident.phase),
            incident.module is None,
        )

    best = min(incidents, key=order)
    entries = (entry for incident in (best, *incidents) for entry in incident.damage)
    damage = list(dict.fromkeys(entries))
    ranks = {"ranks": len(incidents), "first_rank": incidents[0].rank}
    return replace(best, damage=damage, details=best.details | ranks)
