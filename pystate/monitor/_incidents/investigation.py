"""From a step's damage to a saved incident."""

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
    with_finding,
    with_note,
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


def first_impression(
    step: int, damage: list[Damage], readings: Readings, sampled: bool, loss_line: Line = NO_LINE
) -> Incident:
    """The incident as far as the live scans can tell."""
    sightings = [one for one in (readings.forward, readings.backward) if one is not None]
    live = list(map(str, sightings)) or ["no module showed anything" if sampled else _NOT_SAMPLED]
    details: dict[str, Any] = {"live": live}
    incident = Incident(step, own_rank(), "forward", None, None, None, None, damage=damage)
    by_target = dict(reversed(damage))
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


def optimizer_impression(
    step: int, damage: list[Damage], name: str | None, owned: bool, sampled: bool
) -> Incident:
    module = owner_of(name) if name and owned else None
    unknown = "the gradients were finite before the step; the weights were not scanned then"
    live = "the gradients and weights were finite before the step" if sampled else unknown
    details = {"parameter": name, "live": [live]}
    blank = Incident(step, own_rank(), "optimizer", module, None, None, None)
    return replace(blank, damage=damage, details=details)


@dataclass
class Investigator:
    model_index: ModelIndex
    out: Path | None
    max_weight_bytes: float
    max_incidents: int
    always_replays: bool
    faults: int = 0
    incidents: list[Incident] = field(default_factory=list)
    compiled_note: str | None = None  # what a report should say of its ranges, if it is compiled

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
        """None if it is harmless after all. `replay` may be the reason why there is none.

        With `ranks` they all call this, and all get the incident of the one where it arose.
        """
        within_cap = self.faults < self.max_incidents
        if not (within_cap or self.always_replays or incident.phase == "optimizer"):
            replay = "there have been max_incidents already."
        if isinstance(replay, str):
            details = incident.details | {"reason": replay}
            incident = replace(incident, verdict="skipped", details=details)
        else:
            try:
                finding = replay()
            except Exception as error:  # nothing may take the place of the fault
                finding = ReplayResult(failure=describe_failure(error))
            if not incident_data.was_sampled and finding.origin and finding.readings:
                incident = _with_replayed_ranges(incident, finding.readings, incident_data)
            incident = _conclude(incident, finding)
            incident_data.recordings = finding.recordings or incident_data.recordings
            incident_data.batch = finding.batch or incident_data.batch
            if finding.unsaved_step:
                incident = with_note(incident, finding.unsaved_step)
                incident.details["unsaved_step"] = finding.unsaved_step
        if (lockstep := incident_data.lockstep) is not None:
            lockstep.finish()
        if ranks is not None:
            incident = _choose(ranks.share(incident))
            if lockstep is not None and lockstep.has_failed and incident_data.layout.shards_weights:
                incident = with_note(incident, _BROKEN_OFF)
                incident.details["cannot_go_on"] = True
        # Only an exception's words have pointed to such a value, so the replay has to confirm it.
        is_unconfirmed = incident.damage == [Damage("value", "")] and incident.verdict != "found"
        if is_unconfirmed or not incident.damage:
            return None
        if self.compiled_note is not None:
            is_clean = incident.verdict == "clean"
            incident = with_note(incident, CLEAN_EAGER_REPLAY) if is_clean else incident
            incident = with_note(incident, self.compiled_note)
        incident = replace(
            incident, details=incident.details | provenance_of(self.model_index.model)
        )
        self.faults += 1
        if within_cap:
            incident = self.save(incident, incident_data, ranks) if self.out else incident
            self.incidents.append(incident)
        is_seen = within_cap or self.always_replays
        if incident.path is None and incident.rank == own_rank() and is_seen:
            with suppress(RuntimeError):  # There may be no room for the copy.
                vars(incident)["batch"] = as_batch(copy_batch(incident_data.batch, CPU))
        return incident

    def warn(self, incident: Incident, action: str = "") -> None:
        if incident.details.get("first_rank", own_rank()) != own_rank():
            return  # They all have the same incident.
        beyond = self.faults - self.max_incidents
        if beyond <= 0:
            warn_user(f"{action}{incident}")
        elif beyond.bit_count() == 1:  # ever more rarely
            text = f"{action}{incident.headline} That makes {self.faults} faults."
            warn_user(text)

    def save(
        self, incident: Incident, incident_data: IncidentData, ranks: RankGroup | None
    ) -> Incident:
        """With `ranks` they all call this. If it fails, the incident gets a note and no path."""
        assert self.out is not None
        # After a replay that broke off, the ranks' wrappers would make different collectives.
        may_gather = ranks is not None and not incident.details.get("cannot_go_on")
        try:
            if incident.phase != "optimizer":
                weights = choose_weights(
                    self.model_index, incident_data.layout, self.max_weight_bytes, may_gather
                )
                incident = with_note(incident, weights.note) if weights.note else incident
                incident_data.weights = weights
            if incident.rank == own_rank():
                incident = save_incident(incident, incident_data, self.model_index, self.out)
        except Exception as error:
            incident = with_note(incident, f"It could not be saved: {describe_failure(error)}")
        if ranks is None:
            return incident
        return next(one for rank, one in ranks.share((own_rank(), incident)) if rank == one.rank)


def _with_replayed_ranges(
    incident: Incident, readings: Readings, incident_data: IncidentData
) -> Incident:
    """The replay has repeated the fault, so its ranges stand in for those of a sample."""
    incident_data.history = [
        *incident_data.history,
        StepRanges(incident.step, readings.ranges.outputs),
    ]
    live = ["this step was not sampled, so its modules' ranges are those of the replay"]
    incident = replace(incident, details=incident.details | {"live": live})
    if readings.forward is None or incident.phase == "input":
        return incident
    return replace(incident, phase="forward", module=readings.forward.module, file=None, line=None)


def _conclude(incident: Incident, finding: ReplayResult) -> Incident:
    origin, targets = finding.origin, {target for target, _ in incident.damage}
    if origin is not None and origin.origin_kind is OriginKind.INTENDED_INF:
        if targets <= {"buffer", "optimizer state"}:  # such as a running minimum that was reset
            return replace(incident, damage=[])
        if finding.target == "buffer":
            finding = ReplayResult()
    if origin is None and incident.phase == "input":
        return incident  # a bad weight that this batch did not use
    was_made_outside = incident.file is not None or targets == {"value"}
    if origin is None and finding.failure is None and was_made_outside:
        return replace(incident, verdict="outside", module=None)
    return with_finding(incident, finding)


def _choose(incidents: Sequence[Incident]) -> Incident:
    """The rank that has the best explanation, or failing that the earliest sign of it."""

    def order(one: Incident) -> tuple[int, ...]:
        # A replay that fails by itself, while the others are only cut short, marks the odd rank.
        has_failed = one.verdict == "failed" and CUT_SHORT not in one.details["reason"]
        signs = not has_failed, _PHASES.index(one.phase), one.module is None
        return not one.damage, one.verdict != "found", *signs

    best = min(incidents, key=order)
    damage = list(dict.fromkeys(entry for one in (best, *incidents) for entry in one.damage))
    ranks = {"ranks": len(incidents), "first_rank": incidents[0].rank}
    return replace(best, damage=damage, details=best.details | ranks)
