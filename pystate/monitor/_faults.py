"""Gathers what is known of a fault, and has it replayed and saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from torch import Tensor

from pystate._common.lines import NO_LINE, Line
from pystate.monitor._blame.advice import for_divergence
from pystate.monitor._blame.shadow import OriginKind
from pystate.monitor._incidents.incident import Incident, with_note
from pystate.monitor._incidents.investigation import (
    Investigator,
    first_impression,
    optimizer_impression,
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

_LEFT_THE_TAPE = (
    "{} of the calls that led to it are no longer on the tape. They did not fit its half of "
    "max_replay_bytes, or they came before an earlier update."
)


@dataclass
class StepFault:
    """What was seen of a fault in forward or backward."""

    step: int
    damage: list[Damage]
    readings: Readings
    parameters: list[Tensor]
    """Those of the optimizers that are concerned, which need not all be the model's."""
    tape: Tape | None
    loss_line: Line = NO_LINE
    notes: Sequence[str] = ()
    details: dict[str, Any] | None = None
    evaluations: Sequence[RecordedCall] = ()
    """Calls that are not part of the step, but may have made the value."""
    has_step: bool = True
    """Whether the kept calls are of the running step."""
    is_alone: bool = False
    """There are other ranks, and they take no part."""
    obstacle: str | None = None
    """Why it cannot be replayed."""


@dataclass
class Faults:
    investigator: Investigator
    observer: Observer
    checks: Checks
    history: History
    progress: Progress
    curves: Curves
    layouts: LayoutFinder
    options: Options
    saves_step_functions: bool = False
    """A trainer's step function is not the user's to pass to a replay, so it is saved as a tape."""

    def compiled_note(self) -> str | None:
        modules = *self.observer.index.wrappers, *self.investigator.model_index.names
        if not any(map(is_compiled, modules)):
            return None
        return PROBED.format(self.options.probe_every) if self.options.probe_every else UNPROBED

    def in_step(self, fault: StepFault, ranks: RankGroup | None) -> Incident | None:
        """None if it is harmless after all. With `ranks`, they all call this."""
        model_index, calls, readings = (
            self.investigator.model_index,
            self.observer.calls,
            fault.readings,
        )
        model_index.refresh()
        fill_in_magnitudes(readings.of("seed"))
        recordings, omissions = calls.recordings(model_index)
        recordings = [*(recordings if fault.has_step else ()), *fault.evaluations]
        sampled = bool(readings.ranges.outputs) or self.options.ranges_every == 1
        incident = first_impression(fault.step, fault.damage, readings, sampled, fault.loss_line)
        details, notes = dict(fault.details or {}), list(fault.notes)

        tape = fault.tape if fault.tape is not None and fault.tape.entries else None
        is_incomplete = tape is None or tape.has_gaps
        layout, obstacle = self.layouts.find(), fault.obstacle
        for reason in filter(None, (one.skip_obstacle() for one in layout.stacks)):
            details["cannot_skip"] = reason
        # A sharded model has to be called in the same way on all ranks, or on none.
        if ranks is not None and layout.shards_weights:
            if self.options.tape and ranks.flag(is_incomplete):
                tape, is_incomplete = None, True
            if ranks.flag(tape is None and not recordings) and (tape or recordings):
                obstacle = "another rank has kept none of its calls."
        elif fault.is_alone and layout.shards_weights:
            obstacle = "the other ranks would have to take part."
        lockstep = Lockstep(ranks) if ranks is not None or fault.is_alone else None
        if fault.tape is not None and fault.tape.dropped:
            notes.append(_LEFT_THE_TAPE.format(fault.tape.dropped))
            details["dropped_calls"] = fault.tape.dropped
        if not is_incomplete:  # The tape makes up for calls that were dropped.
            omissions = omissions._replace(calls_over_budget=0, calls_without_backward=0)
        if fault.has_step:
            notes[:0] = omissions.notes(self.options.max_replay_bytes)
            if omissions.calls_over_budget:
                details["dropped_calls"] = omissions.calls_over_budget
        details |= {"was_taped": True} if tape and "dropped_calls" not in details else {}
        details |= {"was_alone": True} if fault.is_alone else {}

        replay: Callable[[], ReplayResult] | str
        if obstacle is not None:
            replay = obstacle
        elif tape is not None:
            replay = partial(self._replay_tape, fault, lockstep, tape, recordings)
        elif recordings:
            replay = partial(self._replay, fault, lockstep, recordings)
        elif calls:
            replay = "none of its calls fitted max_replay_bytes."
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
        """`name` is that of the first parameter that is concerned on this rank."""
        model_index, incident_data = self.investigator.model_index, IncidentData()

        def replay() -> ReplayResult:
            if name is None:
                return ReplayResult()
            parameters = watched.trained()
            parameter = parameters[watched.names_of(parameters).index(name)]
            update = incident_data.update = capture_update(watched.inner, name, parameter)
            if update is None or update.gradient is None:
                return ReplayResult(failure="this rank no longer has the update's gradient.")
            return replay_update(model_index, watched.inner, update)

        incident = optimizer_impression(
            step, damage, name, name in model_index.parameters(), sampled
        )
        return self._investigate(incident, replay, incident_data, ranks)

    def _replay(
        self, fault: StepFault, lockstep: Lockstep | None, recordings: list[RecordedCall]
    ) -> ReplayResult:
        has_own_step = any(one.module is None and not one.is_whole_step for one in recordings)
        is_saved = self.investigator.will_save and (self.saves_step_functions or not has_own_step)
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
        """If the tape shows no culprit, the kept calls may: it holds only what leads to a loss."""
        whole = replace(recording_of_now(self.investigator.model_index, tape), is_whole_step=True)
        if fault.has_step and (buffers := self.observer.calls.first_buffers) is not None:
            whole.buffers |= buffers.by_name
        finding = self._replay(fault, lockstep, [whole])
        if recordings and not _has_culprit(finding) and not self.layouts.find().shards_weights:
            second = self._replay(fault, lockstep, recordings)
            if _has_culprit(second) or (finding.origin is None and second.origin is not None):
                return second
        if isinstance(reason := finding.recordings[0].tape, str):
            note = f"Only the model's own calls could be saved, because the step {reason}."
            return replace(finding, recordings=recordings, unsaved_step=note)
        return finding

    def _investigate(
        self,
        incident: Incident,
        replay: Callable[[], ReplayResult] | str,
        incident_data: IncidentData,
        ranks: RankGroup | None,
    ) -> Incident | None:
        progress, observer = self.progress, self.observer
        weights = self.checks.baseline.latest_weights
        trend: dict[str, Any] = {}
        if signs := list(
            filter(None, [progress.describe_climb(), progress.describe_growth(weights)])
        ):
            trend = {"divergence": signs, "progress": progress.table()}
            if progress.have_weights_moved(weights):
                trend["run_advice"] = self.checks.absurd_state or for_divergence(progress.rate)
        incident = replace(incident, details=incident.details | trend)
        self.investigator.compiled_note = self.compiled_note()
        incident_data.history, incident_data.curves = self.history.samples, self.curves
        with observer.pause(), without_tape():
            return self.investigator.investigate(incident, replay, incident_data, ranks)


def _has_culprit(finding: ReplayResult) -> bool:
    return finding.origin is not None and finding.origin.origin_kind is OriginKind.FAULT
