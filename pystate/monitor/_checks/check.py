"""`Check`, the base of each kind of alert, and the `View` of the run that a check gets.

To add a check, subclass `Check` in a file of its own, and list it in `runner.CHECKS`.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from pystate.monitor._faults.snapshots import model_calls_of, save_spike
from pystate.monitor._incidents.saving import IncidentData
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._stacks.meeting import Meeting
from pystate.monitor._stacks.ranks import RankGroup
from pystate.monitor._step.flow import Inspection
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.run import Run
from pystate.monitor._step.run_log import RunLog, Track
from pystate.monitor._step.sampling import Sampler
from pystate.monitor._step.step import Step


class Event(Enum):
    """When a check may look."""

    UPDATE = auto()
    """An optimizer is about to apply a step without a fault. In inference, a call has returned."""
    SKIP = auto()
    """A GradScaler skips a step."""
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
    obstacle_to_dropping: str | None = None
    veto: Alert | None = None
    """A check sets this to object to the update. The review then drops it or raises."""

    @property
    def log(self) -> RunLog:
        return self._run.log

    @property
    def inventory(self) -> Inventory:
        return self._run.inventory

    @property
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

    def warn(self, topic: str, text: str) -> None:
        """Give a warning that is no alert, unless another rank has given it."""
        self._run.notices.warn(topic, text)

    def inspect_next_step(self, traced: Mapping[str, Tensor]) -> Inspection:
        self._run.sampler.request(self._run.step_number + 1)
        inspection = self._run.inspections[self.watched] = Inspection(self.watched, traced)
        return inspection

    def model_calls(self, step: Step) -> tuple[list[RecordedCall], bool]:
        return model_calls_of(self._run, step)

    def save(self, alert: Alert, data: IncidentData, ranks: RankGroup | None) -> Alert:
        return save_spike(self._run, alert, data, ranks)

    def replaying(self) -> AbstractContextManager[None]:
        """A context for a rerun. That is allowed only after a fault, or if the run is to end."""
        return self._run.paused()


class Check:
    """Finds one family of alerts. It reads a `View`, and holds no other part of the monitor."""

    kinds: tuple[str, ...] = ()
    events: tuple[Event, ...] = (Event.UPDATE,)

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
