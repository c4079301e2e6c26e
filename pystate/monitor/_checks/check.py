"""`Check`, the base of each kind of alert, and the `View` of the run that a check gets.

To add a check, subclass `Check` in a file of its own, and list it in `runner.CHECKS`.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from torch import Tensor

from pystate._common.lines import Line
from pystate.monitor._faults.snapshots import model_calls_of, save_spike, save_validation
from pystate.monitor._incidents.saving import IncidentData
from pystate.monitor._records.alert import Alert, Note
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._stacks.meeting import Meeting
from pystate.monitor._stacks.ranks import RankGroup
from pystate.monitor._step.flow import Inspection
from pystate.monitor._step.idle import IdlePasses
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.memory import MemoryLog
from pystate.monitor._step.run import Run
from pystate.monitor._step.run_log import RunLog, Track
from pystate.monitor._step.sampling import Sampler
from pystate.monitor._step.step import Step
from pystate.monitor._step.stopwatch import Stopwatch
from pystate.monitor._step.survey import Survey
from pystate.monitor._step.timeline import Timeline
from pystate.monitor._step.validation import Validation
from pystate.monitor._tape.live import LiveTape

_FAR_FEWER, _UPDATES_PER_ROLLOUT, _SHORTEST_EPISODE = 4, 16, 8


class Event(Enum):
    """When a check may look."""

    UPDATE = auto()
    """An optimizer is about to apply a step without a fault. In inference, a call has returned."""
    SKIP = auto()
    """A GradScaler skips a step."""
    IDLE = auto()
    """A forward pass has led to no update, and is due for a look."""
    LAST_PASS = auto()
    """The run ends with a forward pass that has led to no backward."""
    VALIDATION = auto()
    """A result of a validation pass is not finite."""
    LOAD = auto()
    """The watch has begun, or `load_state_dict` has run."""
    CLEAN_REPLAY = auto()
    """A fault has not repeated in its replay."""
    CLOSE = auto()


@dataclass
class View:
    """What a check may read and ask for. The fields after `event` depend on the event."""

    _run: Run
    event: Event
    watched: Any = None
    """The optimizer that is about to update, or that was loaded. It is None for the model."""
    measures: Any = None
    step: Any = None
    previous: Any = None
    incident: Any = None
    idle_pass: Any = None
    timeline: Timeline | None = None
    """What has happened since this optimizer's last update, if that was followed."""
    results: Any = None
    """The non-finite results of a validation pass."""
    obstacle_to_dropping: str | None = None
    veto: Alert | None = None
    """A check sets this to object to the update. The review then drops it or raises."""

    @property
    def log(self) -> RunLog:
        return self._run.log

    @property
    def inventory(self) -> Inventory:
        return self._run.inventory

    @cached_property
    def track(self) -> Track:
        return self._run.log.tracks[self.watched]

    @property
    def step_number(self) -> int:
        return self._run.step_number

    @property
    def ranks(self) -> Meeting | None:
        """The other ranks, unless there are none or they are known not to watch."""
        meeting = self._run.meeting
        return None if meeting is None or meeting.is_on is False else meeting

    @property
    def sampler(self) -> Sampler:
        return self._run.sampler

    @property
    def idle(self) -> IdlePasses:
        return self._run.idle

    @property
    def survey(self) -> Survey:
        return self._run.survey

    @property
    def validation(self) -> Validation:
        return self._run.validation

    @property
    def memory(self) -> MemoryLog:
        return self._run.memory

    @property
    def stopwatch(self) -> Stopwatch | None:
        return self._run.stopwatch

    @property
    def tape(self) -> LiveTape | None:
        return self._run.tape

    @property
    def updates(self) -> int:
        return self._run.tally.updates

    @property
    def faults(self) -> int:
        return self._run.tally.faults.total()

    @property
    def has_scaler(self) -> bool:
        return self._run.scaler is not None

    @property
    def is_acting(self) -> bool:
        """Whether the model collects its own data, as in RL. Ask this at an update.

        It is then called for a few rows at a time: before its first update, or between most. A
        validation comes later, and seldom. Or it is called on one observation after another, with
        gradients, for a single loss.
        """
        run, calls = self._run, self.step.calls
        kept = [*calls.outermost, *calls.inner] if calls else []
        shapes = [call.shape for call in kept]
        is_episode = len(shapes) >= _SHORTEST_EPISODE and len(self.step.losses) == 1
        if is_episode and all(shape[:-1] in ((), (1,)) for shape in shapes):
            return True
        rows = max((shape[0] for shape in shapes if shape), default=0)
        # A script may choose its actions without `no_grad`.
        unused = (x.shape for x in kept if x.grad_enabled and not (x.reached or x.is_validation))
        if any(shape and 0 < _FAR_FEWER * shape[0] <= rows for shape in unused):
            return True
        sizes = run.validation.calls_by_rows.items()
        small = sum(count for size, count in sizes if 0 < _FAR_FEWER * size <= rows)
        is_frequent = _UPDATES_PER_ROLLOUT * run.validation.passes >= run.tally.updates
        return 2 * small >= run.tally.updates and (is_frequent or run.validation.has_come_first)

    def warn(self, topic: str, text: str) -> None:
        """Give a warning that is no alert, unless another rank has given it."""
        self._run.tally.warnings += 1
        self._run.notices.warn(topic, text)

    def unignored(self, kind: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self._run.options.ignored.covers(kind, name)]

    def is_reported(self, alert: Alert) -> bool:
        """Whether this would give a warning, so that it is worth explaining and saving."""
        options = self._run.options
        return (
            not isinstance(alert, Note)
            and not options.ignored.covers(alert.kind, next(iter(alert.names), None))
            and self.log.has_room_for(alert.kind, alert.severity, options.max_alerts)
        )

    def inspect_next_step(self, traced: Mapping[str, Tensor]) -> Inspection:
        self._run.sampler.request(self._run.step_number + 1)
        inspection = self._run.inspections[self.track] = Inspection(self.track, traced)
        return inspection

    def follow_next_update(self) -> Timeline:
        return self._run.open_timeline(self.watched, follows_update=True)

    @property
    def latest_backward(self) -> Line | None:
        """The line of the latest backward pass that any open timeline has seen."""
        return next((x.passes[-1].line for x in self._run.timelines.values() if x.passes), None)

    @property
    def is_cut_short(self) -> bool:
        """Whether an audit ends the run before the script would."""
        return self._run.is_cut_short

    def model_calls(self, step: Step) -> tuple[list[RecordedCall], bool]:
        return model_calls_of(self._run, step)

    def save(self, alert: Alert, data: IncidentData, ranks: RankGroup | None) -> Alert:
        return save_spike(self._run, alert, data, ranks)

    def save_validation(self, alert: Alert, data: IncidentData, target: str, line: Line) -> Alert:
        return save_validation(self._run, alert, data, target, line)

    def replaying(self) -> AbstractContextManager[None]:
        """A context for a rerun. That is allowed only after a fault, or if the run is to end."""
        return self._run.paused()


class Check:
    """Finds one family of alerts. It reads a `View`, and holds no other part of the monitor.

    What it knows of one optimizer belongs in `view.track.memories`, since scripts replace them.
    """

    kinds: tuple[str, ...] = ()
    events: tuple[Event, ...] = (Event.UPDATE,)
    reads_timeline = False
    """Whether it sees each update that has a timeline, whatever its limits."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @property
    def is_wanted(self) -> bool:
        return self.options.max_alerts > 0

    def applies(self, inventory: Inventory) -> bool:
        """Whether it can find its kinds with these optimizers and this stack, for `coverage()`."""
        return bool(inventory.optimizers) and all(
            watched.has_gradients_by_parameter for watched in inventory.optimizers
        )

    def limits(self, view: View) -> Limits:
        """When to look at an update of this optimizer next. It always sees a sampled step."""
        return Limits()

    def look(self, view: View) -> Iterable[Alert]:
        raise NotImplementedError


def are_weights_due(view: View) -> bool:
    """The weights are looked at after 0, 16, 32, 64 and 128 updates, and then every 128."""
    if view.watched is None or not view.watched.has_gradients_by_parameter:
        return False
    return view.measures.number in (16, 32, 64) or view.measures.number % 128 == 0


def limits_for_weights(view: View) -> Limits:
    number = view.measures.number
    due = next((due for due in (16, 32, 64) if due > number), (number // 128 + 1) * 128)
    return Limits(due)
