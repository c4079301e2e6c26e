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
from pystate.monitor._live.copies import Borrowed, Copier, Copy, is_copied
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._live.scope import Scope

# Calls that no backward can follow may belong to an evaluation, which has no end in sight.
MOST_WITHOUT_BACKWARD = 32
# The gradient that enters the model is kept for the replay, unless that would cost real memory.
LARGEST_SEED_BYTES = 16 << 20
_BYTES_OF_A_CALL = 36 << 10  # Most of this is the state of the random generators.


class _Charge:
    """It lives as long as the memory that has been charged to it."""


@dataclass(eq=False)
class _Inputs:
    """All that a call started from."""

    function: Callable[..., Any]
    batch: Outline
    caller: Line
    own_caller: Line
    random: dict[str, Any]
    buffers: SavedBuffers
    modules: list[nn.Module]
    modes: list[bool | None]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool
    held_alone: _Charge | None = None


@dataclass(eq=False)
class _OutputGrad:
    gradient: Tensor


@dataclass(eq=False)
class KeptCall:
    """Hooks in the autograd graph refer to it, so it is emptied when it is no longer kept."""

    module: str | None  # This is None for a step function.
    inputs: _Inputs | None = None
    output_grads: dict[int, _OutputGrad | float] = field(default_factory=dict)
    saw_backward: bool = False
    loss_got_gradient: bool = False
    has_whole_backward: bool = True
    """Its seeds stand for all that backward did, which is not so after a gradient penalty."""
    excerpt: Tensor | None = None


class KeptCalls:
    """It shares the copies of large tensors with those `beside` it."""

    def __init__(self, max_bytes: float, beside: "KeptCalls | None" = None) -> None:
        self.budget = Budget(max_bytes, self._drop_oldest)
        self._copier: Copier = Copier(self.budget, None if beside is None else beside._copier)
        self.first_buffers: SavedBuffers | None = None
        """As they were when the step began. A skipped step goes back to them."""
        self.saw_backward = False
        self._calls: OrderedDict[KeptCall, Any] = OrderedDict()
        self._graphless: deque[Any] = deque()
        self._dropped = self._dropped_without_backward = 0
        self._spared: KeptCall | None = None  # A call is not dropped to make room for its own seed.
        self._lock = threading.RLock()  # Hooks in backward may run in other threads.

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __contains__(self, call: KeptCall) -> bool:
        return call in self._calls

    def __iter__(self) -> Iterator[KeptCall]:
        return iter(list(self._calls))

    @property
    def is_whole(self) -> bool:
        """No call that may have had a backward has been dropped."""
        return not self._dropped

    def smallest_batch(self) -> int:
        """A batch has as many rows as its first tensor. Call it under `unobserved`."""
        return min(filter(None, map(_rows_of, self._calls)), default=0)

    def begin_step(self, scope: Scope) -> None:
        """Call it after `clear`."""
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
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(one.type for one in devices)})
        autocast = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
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
                modules=scope.modules,
                modes=scope.modes(),
                autocast=autocast,
                grad_enabled=grad_enabled,
            )
            self.budget.charge(inputs, _BYTES_OF_A_CALL + 8 * len(inputs.modes))
            self.budget.make_room(0)
        return KeptCall(module, inputs)

    def add(self, call: KeptCall) -> None:
        self._calls[call] = None

    def expect_backward(self, call: KeptCall, hook: object | None) -> None:
        """`hook` lives in the call's autograd graph. Once it has died, no backward can follow."""
        if hook is None:
            self._graphless.append(call)
        elif call in self._calls:
            self._calls[call] = reference = _GraphReference(hook, self._graphless.append)
            reference.call = call

    def keep_output_grad(self, call: KeptCall, index: int, gradient: Tensor) -> bool:
        """Hold the gradient that an output of the call has got, if there is room for it."""
        nbytes = gradient.numel() * gradient.element_size()
        with self._lock:
            call.output_grads.pop(index, None)
            self._spared = call
            if nbytes > LARGEST_SEED_BYTES or not self.budget.make_room(nbytes):
                return False
            if call in self._calls:
                call.output_grads[index] = seed = _OutputGrad(_without_graph(gradient))
                self.budget.charge(seed, nbytes)
            return True

    def discard(self, call: KeptCall) -> None:
        with self._lock:
            self._calls.pop(call, None)
            call.inputs, call.output_grads, call.excerpt = None, {}, None

    def clear(self) -> None:
        with self._lock:
            while self._calls:
                self.discard(next(iter(self._calls)))
            self._graphless.clear()
            self._copier.forget()
            self.first_buffers, self.saw_backward = None, False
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
                # The first sets the whole model up. A later one sets only the part that it calls.
                recording = to_recording(call, model_index, None if recordings else first)
                recordings += [] if recording is None else [recording]
            dropped = self._dropped + len(self._calls) - len(recordings)
        without_backward, buffers = self._dropped_without_backward, list(dict.fromkeys(left_out))
        return recordings, Omissions(len(recordings), dropped, without_backward, buffers)

    def _keep_leaf(self, leaf: Any) -> Any:
        if not is_copied(leaf):
            return Uncopied.holding(leaf)
        return self._copier.copy(leaf, compare=True) or Borrowed(leaf)

    def _charge_for_objects(self) -> None:
        """What is kept without a copy costs memory only once the user has let go of it.

        A loop has usually done so for the call before the last.
        """
        call = next(islice(reversed(self._calls), 1, None), None)
        if call is not None and call.inputs is not None and call.inputs.held_alone is None:
            inputs = call.inputs
            objects = [
                inputs.function,
                *[one.restored for one in inputs.batch.leaves.values() if type(one) is Uncopied],
                *inputs.buffers.others.values(),
            ]
            objects = [one for one in objects if type(one) is not Copy]
            inputs.held_alone = _Charge()
            self.budget.charge(inputs.held_alone, exclusive_bytes(objects))

    def _drop_oldest(self) -> bool:
        oldest = next(iter(self._calls), None)
        if oldest is None or oldest is self._spared:
            return False
        self.discard(oldest)
        self._dropped += 1
        return True

    def _drop_graphless(self) -> None:
        while len(self._graphless) > MOST_WITHOUT_BACKWARD:
            entry = self._graphless.popleft()
            call = entry.call if isinstance(entry, _GraphReference) else entry
            if call in self._calls and not call.saw_backward:
                self.discard(call)
                self._dropped_without_backward += 1


def _rows_of(call: KeptCall) -> int:
    leaves = () if call.inputs is None else call.inputs.batch.leaves.values()
    return next((len(x.values) for x in leaves if type(x) is Copy and x.values.ndim), 0)


def _without_graph(gradient: Tensor) -> Tensor:
    """After `create_graph=True` a gradient has a graph, which must not be kept alive."""
    if not gradient.requires_grad:
        return gradient
    with unobserved():
        return gradient.detach()


class _GraphReference(weakref.ref):  # type: ignore[type-arg]
    call: KeptCall


class Omissions(NamedTuple):
    kept_calls: int
    calls_over_budget: int
    calls_without_backward: int
    buffers: list[str]

    def notes(self, max_bytes: float) -> list[str]:
        total = self.kept_calls + self.calls_over_budget + self.calls_without_backward
        budget, notes = f"max_replay_bytes ({max_bytes:,.0f})", []

        def dropped(count: int) -> str:
            if total == 1:
                return "The step's one call was dropped"
            return f"{count} of the step's {total} calls {'was' if count == 1 else 'were'} dropped"

        if self.calls_over_budget:
            notes.append(f"{dropped(self.calls_over_budget)} to stay within {budget}.")
        if self.calls_without_backward:
            notes.append(
                f"{dropped(self.calls_without_backward)}: of those without a backward, only the "
                f"last {MOST_WITHOUT_BACKWARD} are kept."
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
    """None if a borrowed tensor is no longer as it was. Call it under `unobserved`.

    Given the buffers of the `whole_model`, it also covers the modules outside the call.
    """
    inputs = call.inputs
    assert inputs is not None
    kept = inputs.batch.leaves.values()
    if any(isinstance(one, Borrowed) and one.restored is None for one in kept):
        return None
    holders = Copy, Borrowed, Uncopied
    args, kwargs = inputs.batch.rebuild(lambda x: x.restored if type(x) in holders else x)
    modes = {one: x for one, x in zip(inputs.modules, inputs.modes, strict=True) if x is not None}
    covered = (
        model_index.names if whole_model else [x for x in inputs.modules if x in model_index.names]
    )
    return RecordedCall(
        function=inputs.function,
        module=call.module,
        args=args,
        kwargs=kwargs,
        caller=inputs.caller,
        own_caller=inputs.own_caller,
        random=inputs.random,
        buffers=(whole_model.by_name if whole_model else {}) | inputs.buffers.by_name,
        in_eval=[model_index.names[one] for one in covered if not modes.get(one, one.training)],
        autocast=inputs.autocast,
        grad_enabled=inputs.grad_enabled,
        output_grads={
            n: x.gradient.detach() if isinstance(x, _OutputGrad) else x
            for n, x in call.output_grads.items()
        },
        saw_backward=call.saw_backward,
        excerpt=call.excerpt,
    )
