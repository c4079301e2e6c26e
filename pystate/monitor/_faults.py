"""Gathers what is known about a fault, chooses how to replay it, and starts the investigation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from pystate._common.distributed import CPU
from pystate._common.lines import NO_LINE, Line
from pystate.monitor._blame.advice import for_divergence
from pystate.monitor._blame.shadow import OriginKind
from pystate.monitor._incidents.incident import Incident, with_note
from pystate.monitor._incidents.investigation import (
    Investigator,
    incident_from_scans,
    incident_from_update,
)
from pystate.monitor._incidents.saving import IncidentData
from pystate.monitor._live.calls import is_compiled
from pystate.monitor._live.checks import Checks
from pystate.monitor._live.compiled import PROBED, UNPROBED
from pystate.monitor._live.curves import Curves
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.history import History
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.output_grads import fill_in_magnitudes
from pystate.monitor._live.progress import Progress
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._live.recording import RecordedCall, recording_of_now
from pystate.monitor._live.step_scans import Readings
from pystate.monitor._options import Options
from pystate.monitor._replay.lockstep import Lockstep
from pystate.monitor._replay.optimizer import capture_update, replay_update
from pystate.monitor._replay.result import ReplayResult
from pystate.monitor._replay.step import replay_step
from pystate.monitor._stacks.layout import LayoutFinder
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.entries import Tape

_DROPPED_FROM_TAPE = (
    "{} of the calls that led to it are no longer on the tape. They did not fit its half of "
    "max_replay_bytes, or they came before an earlier update."
)


@dataclass
class StepFault:
    """What was observed of a fault in forward or backward, before any replay."""

    step: int
    damage: list[Damage]
    readings: Readings
    parameters: list[Tensor]
    """The parameters of the optimizers involved. Some may lie outside the model."""
    tape: Tape | None
    loss_line: Line = NO_LINE
    notes: Sequence[str] = ()
    details: dict[str, Any] | None = None
    evaluations: Sequence[RecordedCall] = ()
    """Calls that are not part of the step, but may have produced the non-finite value."""
    has_step: bool = True
    """Whether the kept calls belong to the running step."""
    is_alone: bool = False
    """Whether there are other ranks that take no part in the investigation."""
    obstacle: str | None = None
    """The reason why the step cannot be replayed, if there is one."""


@dataclass
class Faults:
    """Turns a fault into an `Incident`, using the calls and measurements that a watch has kept."""

    investigator: Investigator
    observer: Observer
    checks: Checks
    history: History
    progress: Progress
    curves: Curves
    layouts: LayoutFinder
    options: Options
    saves_step_functions: bool = False
    """Whether a step function is saved as a tape. A trainer's callback sets this, since the user
    cannot pass the trainer's step function to a later replay."""

    def compiled_note(self) -> str | None:
        """A sentence on what is scanned inside a compiled model, or None if none is compiled."""
        modules = *self.observer.index.wrappers, *self.investigator.model_index.names
        if not any(map(is_compiled, modules)):
            return None
        return PROBED.format(self.options.probe_every) if self.options.probe_every else UNPROBED

    def in_step(self, fault: StepFault, ranks: RankGroup | None) -> Incident | None:
        """Investigate a fault in forward or backward. Return None if it turns out harmless.

        With `ranks`, every rank must call this.
        """
        model_index = self.investigator.model_index
        calls = self.observer.calls
        readings = fault.readings
        model_index.refresh()
        fill_in_magnitudes(readings.of("output grad"))
        recordings, omissions = calls.recordings(model_index)
        recordings = [*(recordings if fault.has_step else ()), *fault.evaluations]
        sampled = bool(readings.ranges.outputs) or self.options.ranges_every == 1
        incident = incident_from_scans(fault.step, fault.damage, readings, sampled, fault.loss_line)
        details = dict(fault.details or {})
        notes = list(fault.notes)

        tape = fault.tape if fault.tape is not None and fault.tape.entries else None
        is_incomplete = tape is None or tape.has_gaps
        layout = self.layouts.find()
        obstacle = fault.obstacle
        for reason in filter(None, (stack.skip_obstacle() for stack in layout.stacks)):
            details["cannot_skip"] = reason
        # A sharded model has to be called in the same way on all ranks, or on none.
        if ranks is not None and layout.shards_weights:
            if self.options.tape and ranks.flag(is_incomplete):
                tape = None
                is_incomplete = True
            if ranks.flag(tape is None and not recordings) and (tape or recordings):
                obstacle = "another rank has kept none of its calls."
        elif fault.is_alone and layout.shards_weights:
            obstacle = "the other ranks would have to take part."
        lockstep = Lockstep(ranks) if ranks is not None or fault.is_alone else None
        if fault.tape is not None and fault.tape.dropped:
            notes.append(_DROPPED_FROM_TAPE.format(fault.tape.dropped))
            details["dropped_calls"] = fault.tape.dropped
        if not is_incomplete:  # The tape makes up for calls that were dropped.
            omissions = omissions._replace(calls_over_budget=0, calls_without_backward=0)
        if fault.has_step:
            notes = [*omissions.notes(self.options.max_replay_bytes), *notes]
            if omissions.calls_over_budget:
                details["dropped_calls"] = omissions.calls_over_budget
        if tape and "dropped_calls" not in details:
            details["was_taped"] = True
        if fault.is_alone:
            details["was_alone"] = True

        replay: Callable[[], ReplayResult] | str  # A string is the reason why there is no replay.
        if obstacle is not None:
            replay = obstacle
        elif tape is not None:
            replay = partial(self._replay_tape, fault, lockstep, tape, recordings)
        elif recordings:
            replay = partial(self._replay, fault, lockstep, recordings)
        elif calls:
            replay = "none of its calls fitted max_replay_bytes."
        elif self.options.tape:
            replay = "no call of the model was seen, as when a CUDA graph runs it."
        else:
            replay = "no call of the model was seen. Start the script with `pystate run`."
        incident = reduce(with_note, notes, replace(incident, details=incident.details | details))
        batch = (recordings[-1].args, recordings[-1].kwargs) if recordings else None
        incident_data = IncidentData(
            recordings, batch, was_sampled=sampled, layout=layout, lockstep=lockstep
        )
        return self._investigate(incident, replay, incident_data, ranks)

    def in_update(
        self,
        step: int,
        watched: WatchedOptimizer,
        damage: list[Damage],
        name: str | None,
        sampled: bool,
        ranks: RankGroup | None,
    ) -> Incident | None:
        """Investigate a fault in the optimizer's update. Return None if it turns out harmless.

        `name` is the first damaged parameter on this rank, or None if this rank has none.
        """
        model_index = self.investigator.model_index
        incident_data = IncidentData()

        def replay() -> ReplayResult:
            with suppress(torch.OutOfMemoryError):
                return replay_on(None)
            incident_data.update = None
            return replay_on(CPU)  # A full card has no room for copies of a large parameter.

        def replay_on(device: torch.device | None) -> ReplayResult:
            if name is None:
                return ReplayResult()
            parameters = watched.trained()
            parameter = parameters[watched.names_of(parameters).index(name)]
            update = incident_data.update = capture_update(watched.inner, name, parameter, device)
            if update is None or update.gradient is None:
                return ReplayResult(failure="this rank no longer has the update's gradient.")
            return replay_update(model_index, watched.inner, update)

        incident = incident_from_update(
            step, damage, name, name in model_index.parameters(), sampled
        )
        return self._investigate(incident, replay, incident_data, ranks)

    def _replay(
        self, fault: StepFault, lockstep: Lockstep | None, recordings: list[RecordedCall]
    ) -> ReplayResult:
        needs_step = any(call.module is None and not call.is_whole_step for call in recordings)
        is_saved = self.investigator.will_save and (self.saves_step_functions or not needs_step)
        return replay_step(
            self.investigator.model_index,
            recordings,
            fault.damage,
            fault.parameters,
            self.checks.scaler,
            self.observer.index.wrappers,
            lockstep=lockstep,
            transcript_bytes=self.options.max_replay_bytes if is_saved else None,
        )

    def _replay_tape(
        self,
        fault: StepFault,
        lockstep: Lockstep | None,
        tape: Tape,
        recordings: list[RecordedCall],
    ) -> ReplayResult:
        """Replay the tape, and then the kept calls if the tape shows no culprit.

        The tape holds only the calls that lead to a loss, so the kept calls may show more.
        """
        recording = recording_of_now(self.investigator.model_index, tape)
        taped_step = replace(recording, is_whole_step=True)
        if fault.has_step and (buffers := self.observer.calls.first_buffers) is not None:
            taped_step.buffers |= buffers.by_name
        result = self._replay(fault, lockstep, [taped_step])
        if recordings and not _has_culprit(result) and not self.layouts.find().shards_weights:
            from_calls = self._replay(fault, lockstep, recordings)
            knows_more = result.origin is None and from_calls.origin is not None
            if _has_culprit(from_calls) or knows_more:
                return from_calls
        if isinstance(reason := result.recordings[0].tape, str):
            note = f"Only the model's own calls could be saved, because the step {reason}."
            return replace(result, recordings=recordings, unsaved_step=note)
        return result

    def _investigate(
        self,
        incident: Incident,
        replay: Callable[[], ReplayResult] | str,
        incident_data: IncidentData,
        ranks: RankGroup | None,
    ) -> Incident | None:
        """Add any signs that the run was diverging, and investigate with the hooks paused."""
        progress = self.progress
        weights = self.checks.baseline.latest_weights
        trend: dict[str, Any] = {}
        signs = list(filter(None, [progress.describe_climb(), progress.describe_growth(weights)]))
        if signs:
            trend = {"divergence": signs, "progress": progress.table()}
            if progress.have_weights_moved(weights):
                trend["run_advice"] = self.checks.huge_moment_advice or for_divergence(
                    progress.rate
                )
        incident = replace(incident, details=incident.details | trend)
        self.investigator.compiled_note = self.compiled_note()
        incident_data.history = self.history.samples
        incident_data.curves = self.curves
        with self.observer.pause(), without_tape():
            return self.investigator.investigate(incident, replay, incident_data, ranks)


def _has_culprit(result: ReplayResult) -> bool:
    return result.origin is not None and result.origin.origin_kind is OriginKind.FAULT
