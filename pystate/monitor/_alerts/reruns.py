"""Replays the current step of a healthy run, from the model's recorded calls or from the tape."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import is_redirection
from pystate.monitor._live.calls import is_compiled
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.recording import RecordedCall, recording_of_now
from pystate.monitor._replay.rerun import Rerun, rerun
from pystate.monitor._stacks.layout import LayoutFinder
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape

_SHARDED = "a sharded model is not run again while it is healthy."
_NO_CALL = "no call of the model was seen, or none fitted max_replay_bytes."


class StepCalls(NamedTuple):
    """The recorded calls from which the current step can be replayed."""

    recordings: list[RecordedCall]
    is_complete: bool
    """Whether replaying `recordings` gives the step's gradients, except what other code adds."""
    model_calls: list[RecordedCall]
    """The calls of the model, which can be saved. `recordings` may hold the tape instead."""


@dataclass
class Reruns:
    """Gives the checks for alerts the current step's calls, and replays those calls."""

    model_index: ModelIndex
    observer: Observer
    layouts: LayoutFinder
    tape: LiveTape | None = None

    @property
    def is_compiled(self) -> bool:
        """Whether compiled code runs. It rounds and draws random numbers unlike an eager replay."""
        return self.observer.saw_compiled_caller or any(
            map(is_compiled, (*self.observer.index.wrappers, *self.model_index.names))
        )

    def calls(self, *, prefers_tape: bool = False) -> StepCalls:
        """Return the model's calls, or a usable tape if they are incomplete or `prefers_tape`."""
        self.model_index.refresh()
        model_calls, is_complete = self.observer.model_calls.of_this_step(self.model_index)
        is_complete &= any(call.saw_backward for call in model_calls)
        if self.tape is not None and (prefers_tape or not is_complete):
            tape = self.tape.cut()
            runs_users_step = any(is_redirection(entry.forward) for entry in tape.entries)
            if tape.entries and not (tape.has_gaps or runs_users_step):
                taped_step = replace(recording_of_now(self.model_index, tape), is_whole_step=True)
                if (buffers := self.observer.calls.first_buffers) is not None:
                    taped_step.buffers |= buffers.by_name
                return StepCalls([taped_step], True, model_calls)
        return StepCalls(model_calls, is_complete, model_calls)

    def previous_calls(self) -> list[RecordedCall]:
        return self.observer.model_calls.of_previous_step(self.model_index)

    def run(self, recordings: list[RecordedCall], followed: Collection[str] = ()) -> Rerun:
        """Replay `recordings`, and trace the data flow from the parameters named in `followed`."""
        if self.layouts.find().shards_weights:
            return Rerun(_SHARDED)
        if not recordings:
            return Rerun(_NO_CALL)
        with self.observer.pause(), without_tape(), torch.inference_mode(False):
            return rerun(self.model_index, recordings, self.observer.index.wrappers, followed)
