"""Keeps the calls of the model itself, which can be rerun without the step's side effects.

Calls inside a step function are kept in addition to the step function's own call, in the part of
the budget that it leaves. The previous step's calls are also kept if they are small, to tell a bad
batch from a bad update.
"""

from typing import Any, NamedTuple

from torch import nn

from pystate._common.model_index import ModelIndex
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.budget import Uncopied
from pystate.monitor._live.buffers import SavedBuffers
from pystate.monitor._live.copies import Borrowed
from pystate.monitor._live.kept_calls import KeptCall, KeptCalls, to_recording
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._live.scope import Scope

_MAX_PREVIOUS_STEP_BYTES = 4 << 20


class ModelRecordings(NamedTuple):
    """The recordings of the model's calls in one step."""

    recordings: list[RecordedCall]
    is_whole: bool
    """Whether the recordings reproduce all of the step's backward through the model's calls."""


class ModelCalls:
    """The model's calls in this step and the previous one, outermost or inside a step function."""

    def __init__(self, outermost: KeptCalls) -> None:
        self.keeps_inner = self.keeps_previous = False
        self.inner = KeptCalls(0, beside=outermost)
        self._outermost = outermost
        self._previous: list[KeptCall] = []
        self._previous_buffers: SavedBuffers | None = None

    def keep_inner(
        self, around: KeptCall, module: nn.Module, name: str, batch: Any, scope: Scope, devices: Any
    ) -> KeptCall | None:
        """Keep a call inside the step function `around`, reusing the buffers saved for that."""
        if not self.keeps_inner or around.inputs is None:
            return None
        self.fit_budget()
        kept = self.inner.keep(module, name, batch, scope, devices, around.inputs.buffers)
        self.inner.add(kept)
        return kept

    def fit_budget(self) -> None:
        """Limit the inner calls to the part of the budget that the outermost calls leave."""
        budget = self._outermost.budget
        self.inner.budget.limit = max(0, budget.limit - budget.used)
        self.inner.budget.make_room(0)

    def of_this_step(self, model_index: ModelIndex) -> ModelRecordings:
        calls = self._calls()
        recordings = _recordings(calls, model_index, self._outermost.first_buffers)
        is_whole = (
            self._outermost.is_whole and self.inner.is_whole and len(recordings) == len(calls)
        )
        return ModelRecordings(recordings, is_whole and all(map(_has_its_output_grads, calls)))

    def of_previous_step(self, model_index: ModelIndex) -> list[RecordedCall]:
        return _recordings(self._previous, model_index, self._previous_buffers)

    def end_step(self) -> None:
        """Retain this step's calls if they are small. Call this before they are cleared."""
        self._previous, self._previous_buffers = [], None
        if not self.keeps_previous:
            return
        calls = [_without_spare_output_grads(call) for call in self._calls() if call.saw_backward]
        budget = self._outermost.budget
        nbytes = budget.used + self.inner.budget.used
        if nbytes <= min(_MAX_PREVIOUS_STEP_BYTES, budget.limit / 8) and all(
            map(_is_fully_copied, calls)
        ):
            self._previous, self._previous_buffers = calls, self._outermost.first_buffers

    def _calls(self) -> list[KeptCall]:
        return [call for call in (*self._outermost, *self.inner) if call.module is not None]


def _recordings(
    calls: list[KeptCall], model_index: ModelIndex, buffers: SavedBuffers | None
) -> list[RecordedCall]:
    recordings: list[RecordedCall] = []
    with unobserved():
        for call in calls:
            whole_model = None if recordings else buffers or SavedBuffers()
            recording = to_recording(call, model_index, whole_model)
            if recording is not None:
                recordings.append(recording)
    return recordings


def _has_its_output_grads(call: KeptCall) -> bool:
    """Whether a replay can reproduce the gradients of the call's outputs.

    If the model computes the loss, the replay recomputes a gradient that was too large to keep.
    """
    are_kept = not any(isinstance(grad, float) for grad in call.output_grads.values())
    return call.has_complete_backward and (are_kept or call.loss_got_gradient)


def _without_spare_output_grads(call: KeptCall) -> KeptCall:
    """Release the output gradients that a replay recomputes, and return a copy of the call.

    If the model computes the loss, only the scalar gradients are needed, and not that of the
    logits.
    """
    if call.loss_got_gradient and len(call.output_grads) > 1:
        with unobserved():
            output_grads = call.output_grads.items()
            call.output_grads = {
                index: grad if isinstance(grad, float) or not grad.gradient.ndim else 0.0
                for index, grad in output_grads
            }
    return KeptCall(**vars(call))


def _is_fully_copied(call: KeptCall) -> bool:
    """Whether the call's batch refers to none of the user's objects.

    Such an object may hold any amount of memory, so it must be freed with its step.
    """
    assert call.inputs is not None
    return {Uncopied, Borrowed}.isdisjoint(map(type, call.inputs.batch.leaves.values()))
