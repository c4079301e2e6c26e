"""Keeps the calls of the running step for a replay, within a budget of bytes."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pystate._common.lines import Line, calling_line, own_calling_line
from pystate._common.model_index import ModelIndex
from pystate._common.randomness import get_random_state
from pystate._common.text import listing
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.budget import Budget, Uncopied, exclusive_bytes
from pystate.monitor._live.buffers import SavedBuffers, save_buffers
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.copies import Borrowed, Copier, Copy, HostCopy, is_copied
from pystate.monitor._live.recording import RecordedCall, current_autocast
from pystate.monitor._live.scope import Scope

# Calls that no backward can follow may belong to an evaluation loop of any length.
_MAX_CALLS_WITHOUT_BACKWARD = 32
# An output's gradient is kept for the replay only up to this size.
MAX_OUTPUT_GRAD_BYTES = 16 << 20
_BYTES_PER_CALL = 36 << 10  # Most of this is the state of the random generators.


class _Charge:
    """A holder for a charge to the budget. It lives as long as the memory that it accounts for."""


@dataclass(eq=False)
class _Inputs:
    """Everything that a call started from."""

    function: Callable[..., Any]
    batch: Outline
    caller: Line
    own_caller: Line
    random: dict[str, Any]
    devices: set[torch.device]
    buffers: SavedBuffers
    modules: list[nn.Module]
    modes: list[bool | None]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool
    objects_charge: _Charge | None = None
    """The charge for the uncopied objects that only this call keeps alive, once measured."""


@dataclass(eq=False)
class _OutputGrad:
    """A kept output gradient. The budget is charged to this holder."""

    gradient: Tensor


@dataclass(eq=False)
class KeptCall:
    """A call that is kept for a replay, with what backward did to its outputs.

    Hooks in the autograd graph refer to it, so it is emptied when it is no longer kept.
    """

    module: str | None  # This is None for a step function.
    inputs: _Inputs | None = None
    output_grads: dict[int, _OutputGrad | float] = field(default_factory=dict)
    """Each output's gradient, or only its largest magnitude if it was too large to keep."""
    saw_backward: bool = False
    loss_got_gradient: bool = False
    has_complete_backward: bool = True
    """Whether `output_grads` reproduces all of backward. After a gradient penalty, it does not."""
    excerpt: Tensor | None = None
    """A few elements of the call's output, to compare a replay with."""


class KeptCalls:
    """The kept calls of one step, oldest first.

    It shares its copies of large tensors with the `KeptCalls` given as `beside`.
    """

    def __init__(self, max_bytes: float, beside: "KeptCalls | None" = None) -> None:
        self.budget = Budget(max_bytes, self._drop_oldest)
        self._copier: Copier = Copier(self.budget, None if beside is None else beside._copier)
        self.first_buffers: SavedBuffers | None = None
        """The buffers as they were when the step began. Skipping the step restores them."""
        self.saw_backward = False
        self._calls: OrderedDict[KeptCall, Any] = OrderedDict()
        # These are the calls that no backward can follow any more, or `_GraphReference`s to them.
        self._graphless: deque[Any] = deque()
        self._dropped = self._dropped_without_backward = 0
        # This call must not be dropped, because room is being made for its own output gradient.
        self._spared: KeptCall | None = None
        self._lock = threading.RLock()  # Hooks in backward may run in other threads.

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __contains__(self, call: KeptCall) -> bool:
        return call in self._calls

    def __iter__(self) -> Iterator[KeptCall]:
        return iter(list(self._calls))

    @property
    def is_whole(self) -> bool:
        """Whether no call has been dropped to stay within the budget."""
        return not self._dropped

    def smallest_batch(self) -> int:
        """The smallest batch size among the calls, or 0. Call this under `unobserved`."""
        return min(filter(None, map(_rows_of, self._calls)), default=0)

    def begin_step(self, scope: Scope) -> None:
        """Save the buffers at the start of a step. Call this after `clear`."""
        with self._lock, unobserved():
            self.first_buffers = save_buffers(scope, self._copier)

    def keep(
        self,
        function: Callable[..., Any],
        module: str | None,
        batch: tuple[Any, Any],
        scope: Scope,
        devices: set[torch.device],
        buffers: SavedBuffers | None = None,
    ) -> KeptCall:
        """Copy what the coming call starts from. `add` then makes it part of the step."""
        autocast = current_autocast()
        grad_enabled = torch.is_grad_enabled()
        with self._lock, unobserved():
            self._spared = None
            if self._calls:
                self._drop_graphless()
                self._charge_for_objects()
            inputs = _Inputs(
                function=function,
                buffers=buffers or save_buffers(scope, self._copier),
                batch=Outline(batch, self._keep_leaf),
                caller=calling_line(),
                own_caller=own_calling_line(),
                random=get_random_state(devices),
                devices=devices,
                modules=scope.modules,
                modes=scope.modes(),
                autocast=autocast,
                grad_enabled=grad_enabled,
            )
            self.budget.charge(inputs, _BYTES_PER_CALL + 8 * len(inputs.modes))
            self.budget.make_room(0)
        return KeptCall(module, inputs)

    def add(self, call: KeptCall) -> None:
        self._calls[call] = None

    def expect_backward(self, call: KeptCall, hook: object | None) -> None:
        """Track whether a backward can still reach the call.

        `hook` lives in the call's autograd graph, so no backward can follow once it has been freed.
        It is None if the call has no graph.
        """
        if hook is None:
            self._graphless.append(call)
        elif call in self._calls:
            self._calls[call] = reference = _GraphReference(hook, self._graphless.append)
            reference.call = call

    def keep_output_grad(self, call: KeptCall, index: int, gradient: Tensor) -> bool:
        """Keep the gradient of one of the call's outputs, and return whether there was room."""
        nbytes = gradient.numel() * gradient.element_size()
        with self._lock:
            call.output_grads.pop(index, None)
            self._spared = call
            if nbytes > MAX_OUTPUT_GRAD_BYTES or not self.budget.make_room(nbytes):
                return False
            if call in self._calls:
                call.output_grads[index] = holder = _OutputGrad(_without_graph(gradient))
                self.budget.charge(holder, nbytes)
            return True

    def discard(self, call: KeptCall) -> None:
        with self._lock:
            self._calls.pop(call, None)
            # One statement empties the call, so that Ctrl-C cannot leave it half emptied.
            call.inputs, call.output_grads, call.excerpt = None, {}, None

    def clear(self) -> None:
        with self._lock:
            while self._calls:
                self.discard(next(iter(self._calls)))
            self._graphless.clear()
            self._copier.forget()
            self.first_buffers = None
            self.saw_backward = False
            self._dropped = self._dropped_without_backward = 0

    def recordings(self, model_index: ModelIndex) -> tuple[list[RecordedCall], "Omissions"]:
        """The calls in the form that a replay takes, and what is missing from them."""
        first = self.first_buffers or SavedBuffers()
        with self._lock, unobserved():
            recordings: list[RecordedCall] = []
            left_out = list(first.left_out)
            for call in self._calls:
                assert call.inputs is not None
                left_out += call.inputs.buffers.left_out
                # The first recording sets up the whole model, and a later one only its own part.
                recording = to_recording(call, model_index, None if recordings else first)
                if recording is not None:
                    recordings.append(recording)
            dropped = self._dropped + len(self._calls) - len(recordings)
        without_backward = self._dropped_without_backward
        buffers = list(dict.fromkeys(left_out))
        return recordings, Omissions(len(recordings), dropped, without_backward, buffers)

    def _keep_leaf(self, leaf: Any) -> Any:
        if not is_copied(leaf):
            return Uncopied.holding(leaf)
        return self._copier.copy(leaf, compare=True, may_move=True) or Borrowed(leaf)

    def _charge_for_objects(self) -> None:
        """Charge the budget for the uncopied objects of the call before the last.

        An uncopied object costs memory only once the user has released it, and a loop has usually
        done so two calls later.
        """
        call = next(islice(reversed(self._calls), 1, None), None)
        if call is not None and call.inputs is not None and call.inputs.objects_charge is None:
            inputs = call.inputs
            objects = [
                inputs.function,
                *[leaf.restored for leaf in inputs.batch.leaves.values() if type(leaf) is Uncopied],
                *inputs.buffers.others.values(),
            ]
            objects = [value for value in objects if type(value) is not Copy]
            inputs.objects_charge = _Charge()
            self.budget.charge(inputs.objects_charge, exclusive_bytes(objects))

    def _drop_oldest(self) -> bool:
        oldest = next(iter(self._calls), None)
        if oldest is None or oldest is self._spared:
            return False
        self.discard(oldest)
        self._dropped += 1
        return True

    def _drop_graphless(self) -> None:
        """Drop the oldest calls that can get no backward and have had none, beyond the limit."""
        while len(self._graphless) > _MAX_CALLS_WITHOUT_BACKWARD:
            entry = self._graphless.popleft()
            call = entry.call if isinstance(entry, _GraphReference) else entry
            if call in self._calls and not call.saw_backward:
                self.discard(call)
                self._dropped_without_backward += 1


def _rows_of(call: KeptCall) -> int:
    """A call's batch size: the length of its first copied non-scalar tensor or array, or 0."""
    leaves = () if call.inputs is None else call.inputs.batch.leaves.values()
    copies = (leaf.values for leaf in leaves if type(leaf) in (Copy, HostCopy))
    return next((len(values) for values in copies if values.ndim), 0)


def _without_graph(gradient: Tensor) -> Tensor:
    """Detach a gradient. With `create_graph=True` it has a graph, which must not be kept alive."""
    if not gradient.requires_grad:
        return gradient
    with unobserved():
        return gradient.detach()


class _GraphReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a hook in a call's autograd graph, which remembers the call."""

    call: KeptCall


class Omissions(NamedTuple):
    """What the recordings of a step lack: dropped calls, and buffers that were not copied."""

    kept_calls: int
    calls_over_budget: int
    calls_without_backward: int
    buffers: list[str]

    def notes(self, max_bytes: float) -> list[str]:
        """Sentences that explain the omissions in an incident's report."""
        total = self.kept_calls + self.calls_over_budget + self.calls_without_backward
        budget = f"max_replay_bytes ({max_bytes:,.0f})"
        notes = []

        def dropped(count: int) -> str:
            if total == 1:
                return "The step's one call was dropped"
            return f"{count} of the step's {total} calls {'was' if count == 1 else 'were'} dropped"

        if self.calls_over_budget:
            notes.append(f"{dropped(self.calls_over_budget)} to stay within {budget}.")
        if self.calls_without_backward:
            notes.append(
                f"{dropped(self.calls_without_backward)}: of those without a backward, only the "
                f"last {_MAX_CALLS_WITHOUT_BACKWARD} are kept."
            )
        if self.buffers:
            notes.append(
                f"No copy of {listing(self.buffers, 2)} fitted in half of {budget}. Their values "
                "from before the step can be neither replayed nor restored."
            )
        return notes


def to_recording(
    call: KeptCall, model_index: ModelIndex, whole_model: SavedBuffers | None
) -> RecordedCall | None:
    """Convert a kept call for a replay. Call this under `unobserved`.

    Returns None if a borrowed tensor has been freed or changed. If `whole_model` gives the whole
    model's buffers, the recording also covers the modules outside the call.
    """
    inputs = call.inputs
    assert inputs is not None
    kept = inputs.batch.leaves.values()
    if any(isinstance(leaf, Borrowed) and leaf.restored is None for leaf in kept):
        return None
    holders = Copy, HostCopy, Borrowed, Uncopied
    args, kwargs = inputs.batch.rebuild(
        lambda leaf: leaf.restored if type(leaf) in holders else leaf
    )
    modes = {
        module: training
        for module, training in zip(inputs.modules, inputs.modes, strict=True)
        if training is not None
    }
    covered = (
        model_index.names
        if whole_model
        else [module for module in inputs.modules if module in model_index.names]
    )
    return RecordedCall(
        function=inputs.function,
        module=call.module,
        args=args,
        kwargs=kwargs,
        caller=inputs.caller,
        own_caller=inputs.own_caller,
        random=inputs.random,
        devices=list(inputs.devices),
        buffers=(whole_model.by_name if whole_model else {}) | inputs.buffers.by_name,
        in_eval=[
            model_index.names[module]
            for module in covered
            if not modes.get(module, module.training)
        ],
        autocast=inputs.autocast,
        grad_enabled=inputs.grad_enabled,
        output_grads={
            index: grad.gradient.detach() if isinstance(grad, _OutputGrad) else grad
            for index, grad in call.output_grads.items()
        },
        saw_backward=call.saw_backward,
        excerpt=call.excerpt,
    )
