"""Builds an incident from the live measurements, and then from what the replays have found."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pystate._common.distributed import own_rank
from pystate._common.lines import NO_LINE, Line
from pystate._common.model_index import owner_of
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.shadow import OriginKind
from pystate.monitor._incidents.incident import Incident, source_line, with_replay_result
from pystate.monitor._records.damage import Damage
from pystate.monitor._records.scans import Readings
from pystate.monitor._replay.lockstep import CUT_SHORT
from pystate.monitor._replay.result import ReplayResult

_PHASES = "input", "forward", "backward", "optimizer"
_NOT_SAMPLED = "this step was not sampled; ranges_every=1 scans the modules in every step"


def incident_from_scans(
    step: int, damage: list[Damage], readings: Readings, sampled: bool, loss_line: Line = NO_LINE
) -> Incident:
    """Build a provisional incident from the live scans alone, before any replay."""
    sightings = [first for first in (readings.forward, readings.backward) if first is not None]
    live = list(map(str, sightings)) or [
        "no module showed anything" if sampled or readings.ranges.outputs else _NOT_SAMPLED
    ]
    details: dict[str, Any] = {"live": live}
    incident = Incident(step, own_rank(), "forward", None, None, None, None, damage=damage)
    by_target = dict(reversed(damage))  # Reversing keeps the first name of each target.
    if name := by_target.get("weight"):
        details |= {"source": name, "advice": advice.BAD_WEIGHT}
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


def as_poisoned_in_validation(incident: Incident) -> Incident:
    """The step's first damaged buffer was so before it, and no earlier copy is left."""
    name = next(name for target, name in incident.damage if target == "buffer")
    details = incident.details | {"source": name, "live_advice": advice.POISONED_IN_VALIDATION}
    incident = replace(incident, phase="input", module=owner_of(name), kind=diagnosis.BAD_INPUT)
    return replace(incident, details=details, cannot_skip="Skipping the step would not mend that.")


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


def with_replayed_ranges(incident: Incident, readings: Readings) -> Incident:
    """Use the replay's ranges for a step that was not sampled, as the replay repeated its fault."""
    live = ["this step was not sampled, so its modules' ranges are those of the replay"]
    incident = replace(incident, details=incident.details | {"live": live})
    if readings.forward is None or incident.phase == "input":
        return incident
    return replace(incident, phase="forward", module=readings.forward.module, file=None, line=None)


def conclude(incident: Incident, result: ReplayResult) -> Incident:
    """Apply the replay's result to the incident. An empty `damage` then means it was harmless."""
    origin = result.origin
    targets = {target for target, _ in incident.damage}
    if origin is not None and origin.origin_kind is OriginKind.INTENDED_INF:
        if "live_advice" in incident.details:
            return incident
        if targets <= {"buffer", "optimizer state"}:  # Other code may have reset it to inf.
            return replace(incident, damage=[])
        if result.target == "buffer":
            result = ReplayResult()
    if origin is None and incident.phase == "input":
        return incident  # A weight is non-finite, but this batch did not use it.
    was_made_outside = incident.file is not None or targets == {"value"}
    if origin is None and result.failure is None and was_made_outside:
        return replace(incident, verdict="outside", module=None)
    return with_replay_result(incident, result)


def best_of_ranks(incidents: Sequence[Incident]) -> Incident:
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
    details = best.details | {"ranks": len(incidents)}
    return replace(best, damage=damage, details=details, first_rank=incidents[0].rank)
