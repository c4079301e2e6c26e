"""`Run`: what the parts of one watch share for as long as it is open."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pystate.monitor._records.notices import Notices
from pystate.monitor._records.options import Options
from pystate.monitor._records.scans import StepScans
from pystate.monitor._records.tally import Tally
from pystate.monitor._stacks.meeting import Meeting
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._step.clipping import Probes
from pystate.monitor._step.flow import Inspection
from pystate.monitor._step.forms import Forms
from pystate.monitor._step.idle import IdlePasses
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.losses import FROM_BACKWARD
from pystate.monitor._step.memory import MemoryLog
from pystate.monitor._step.resting import RestingWeights
from pystate.monitor._step.run_log import RunLog, Track
from pystate.monitor._step.sampling import Sampler
from pystate.monitor._step.step import Step
from pystate.monitor._step.stopwatch import Stopwatch
from pystate.monitor._step.survey import Survey
from pystate.monitor._step.timeline import Timeline
from pystate.monitor._step.validation import Validation
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape


class Run:
    """The options, the model and the log of a watch. All that belongs to one step is in `Step`."""

    def __init__(
        self, model: nn.Module, optimizers: list[Any], scaler: Any, options: Options
    ) -> None:
        self.options, self.scaler = options, scaler
        self.inventory = Inventory(model, optimizers, options.group)
        self.log = RunLog(options.history)
        self.scans = StepScans()
        self.tally = Tally()
        self.notices = Notices(self.tally)
        self.sampler = Sampler(options.ranges_every)
        self.idle = IdlePasses()
        self.resting = RestingWeights(self.inventory)
        self.validation = Validation()
        self.survey = Survey(self.inventory, is_on=bool(options.max_alerts))
        self.timelines: dict[WatchedOptimizer, Timeline] = {}
        self.probes: dict[WatchedOptimizer, Probes] = {}
        self.forms, self.memory = Forms(), MemoryLog()
        self.stopwatch: Stopwatch | None = None
        """Only a rank that has others to keep waiting is timed."""
        self.step_number = 0
        self.max_kept_bytes = options.max_replay_bytes
        self.tape: LiveTape | None = None
        self.meeting: Meeting | None = None
        self.inspections: dict[Track, Inspection] = {}
        """What the checks have asked to be inspected, until that optimizer's next update."""
        self.added_up = set(FROM_BACKWARD)
        """The sources whose losses are summed. Those of the other sources are averaged."""
        self.is_paused = self.is_closed = self.is_cut_short = False

    def scaler_round(self) -> object:
        """An object that the GradScaler replaces in each `update()`."""
        return getattr(self.scaler, "_per_optimizer_states", None)

    def has_scaler_updated(self, step: Step) -> bool:
        return self.scaler is not None and self.scaler_round() is not step.scaler_round

    def open_timeline(self, watched: WatchedOptimizer, follows_update: bool) -> Timeline:
        if watched not in self.timelines:
            self.timelines[watched] = Timeline(weakref.proxy(self), watched, follows_update)
        return self.timelines[watched]

    def take_timeline(self, watched: WatchedOptimizer) -> Timeline | None:
        if (timeline := self.timelines.pop(watched, None)) is not None:
            timeline.close()
            self.survey.latest_tokens = None
        return timeline

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which neither the watch nor the tape follows the model."""
        try:
            self.is_paused = True
            with without_tape():
                yield
        finally:
            self.is_paused = self.is_closed


def buffers_of(run: Run, step: Step) -> tuple[list[str], list[Any]]:
    """The names and the values of the buffers that a step may have changed.

    A large buffer that several modules share is read once, so its repeats are None.
    """
    root = run.inventory.model_index.model if step.scope is None else step.scope.root
    scope = run.inventory.scope_of(root)
    if not scope.buffer_names:
        return [], []
    buffers = scope.buffers()
    if step.calls is None or step.calls.first_buffers.others or step.calls.first_buffers.left_out:
        places = dict(zip(map(id, buffers), range(len(buffers)), strict=True))
        if len(places) < len(buffers):
            buffers = [
                one if places[id(one)] == index else None for index, one in enumerate(buffers)
            ]
    return scope.buffer_names, buffers
