"""The calls of the model itself, which can be run again without any side effect of the user's step.

Inside a step function they are kept beside its own call, in what that leaves of the budget. The
calls of the previous step are kept too if they are small, to tell a bad batch from a bad update.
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

_LARGEST_PREVIOUS_BYTES = 4 << 20


class ModelRecordings(NamedTuple):
    recordings: list[RecordedCall]
    is_whole: bool
    """Their backward is all of the step's, as far as it went through the model's calls."""


class ModelCalls:
    def __init__(self, outermost: KeptCalls) -> None:
        self.keeps_inner = self.keeps_previous = False
        self.inner = KeptCalls(0, beside=outermost)
        self._outermost = outermost
        self._previous: list[KeptCall] = []
        self._previous_buffers: SavedBuffers | None = None

    def keep_inner(
        self, around: KeptCall, module: nn.Module, name: str, batch: Any, scope: Scope, devices: Any
    ) -> KeptCall | None:
        """It starts from the buffers that were saved for the step function `around` it."""
        if not self.keeps_inner or around.inputs is None:
            return None
        self.fit_budget()
        kept = self.inner.keep(module, name, batch, scope, devices, around.inputs.buffers)
        self.inner.add(kept)
        return kept

    def fit_budget(self) -> None:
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
        """Call it before the calls are cleared."""
        self._previous, self._previous_buffers = [], None
        if not self.keeps_previous:
            return
        calls = [_without_spare_output_grads(one) for one in self._calls() if one.saw_backward]
        budget = self._outermost.budget
        nbytes = budget.used + self.inner.budget.used
        if nbytes <= min(_LARGEST_PREVIOUS_BYTES, budget.limit / 8) and all(map(_is_copied, calls)):
            self._previous, self._previous_buffers = calls, self._outermost.first_buffers

    def _calls(self) -> list[KeptCall]:
        return [one for one in (*self._outermost, *self.inner) if one.module is not None]


def _recordings(
    calls: list[KeptCall], model_index: ModelIndex, buffers: SavedBuffers | None
) -> list[RecordedCall]:
    recordings: list[RecordedCall] = []
    with unobserved():
        for call in calls:
            whole_model = None if recordings else buffers or SavedBuffers()
            recordings += filter(None, [to_recording(call, model_index, whole_model)])
    return recordings


def _has_its_output_grads(call: KeptCall) -> bool:
    """One that was too large to keep comes back by itself if the model computes the loss."""
    are_kept = not any(isinstance(one, float) for one in call.output_grads.values())
    return call.has_whole_backward and (are_kept or call.loss_got_gradient)


def _without_spare_output_grads(call: KeptCall) -> KeptCall:
    """Returns a copy. The model's own loss makes its logits' gradient again, so that is let go."""
    if call.loss_got_gradient and len(call.output_grads) > 1:
        with unobserved():
            output_grads = call.output_grads.items()
            call.output_grads = {
                n: x if isinstance(x, float) or not x.gradient.ndim else 0.0
                for n, x in output_grads
            }
    return KeptCall(**vars(call))


def _is_copied(call: KeptCall) -> bool:
    """An object of the user's may hold any amount of memory, and must be freed with its step."""
    assert call.inputs is not None
    return {Uncopied, Borrowed}.isdisjoint(map(type, call.inputs.batch.leaves.values()))
