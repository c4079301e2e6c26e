"""Chooses what of the running step can be run again under a healthy run, and runs it."""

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
    recordings: list[RecordedCall]
    is_whole: bool
    """A rerun of them gives the step's gradients, but for what code outside adds."""
    of_model: list[RecordedCall]
    """The model's own calls, which can be saved. `recordings` may be the tape instead."""


@dataclass
class Reruns:
    model_index: ModelIndex
    observer: Observer
    layouts: LayoutFinder
    tape: LiveTape | None = None

    @property
    def is_compiled(self) -> bool:
        """Compiled code rounds differently, and draws other random numbers."""
        return self.observer.saw_compiled_caller or any(
            map(is_compiled, (*self.observer.index.wrappers, *self.model_index.names))
        )

    def calls(self, *, prefers_tape: bool = False) -> StepCalls:
        self.model_index.refresh()
        own, is_whole = self.observer.model_calls.of_this_step(self.model_index)
        is_whole &= any(one.saw_backward for one in own)
        if self.tape is not None and (prefers_tape or not is_whole):
            tape = self.tape.cut()
            runs_users_step = any(is_redirection(one.forward) for one in tape.entries)
            if tape.entries and not (tape.has_gaps or runs_users_step):
                whole = replace(recording_of_now(self.model_index, tape), is_whole_step=True)
                if (buffers := self.observer.calls.first_buffers) is not None:
                    whole.buffers |= buffers.by_name
                return StepCalls([whole], True, own)
        return StepCalls(own, is_whole, own)

    def previous_calls(self) -> list[RecordedCall]:
        return self.observer.model_calls.of_previous_step(self.model_index)

    def run(self, recordings: list[RecordedCall], followed: Collection[str] = ()) -> Rerun:
        if self.layouts.find().shards_weights:
            return Rerun(_SHARDED)
        if not recordings:
            return Rerun(_NO_CALL)
        with self.observer.pause(), without_tape(), torch.inference_mode(False):
            return rerun(self.model_index, recordings, self.observer.index.wrappers, followed)
