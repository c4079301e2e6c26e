"""Keeps the calls of the running step for a replay, within a budget of bytes."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.anatomy import Anatomy
from pystate._common.randomness import get_random_state
from pystate._common.text import listing
from pystate._common.tracing import Line, calling_line
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.buffers import BufferSaver, SavedBuffers
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.copies import (
    SMALL_BYTES,
    Borrowed,
    Budget,
    Copy,
    bytes_to_copy,
    copy_within,
    is_copied,
    write_stamp,
)
from pystate.monitor._live.recording import Recording
from pystate.monitor._live.scope import Scope

# Calls that no backward can follow may belong to an evaluation, which has no end in sight.
MOST_WITHOUT_BACKWARD = 32
# The gradient that enters the model is kept for the replay, unless that would cost real memory.
LARGEST_SEED_BYTES = 16 << 20
_BYTES_OF_A_CALL = 36 << 10  # Most of this is the state of the random generators.


@dataclass(eq=False)
class _Inputs:
    """All that a call started from."""

    function: Callable[..., Any]
    batch: Outline
    caller: Line
    random: dict[str, Any]
    buffers: SavedBuffers
    modules: list[nn.Module]
    modes: list[bool | None]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool


@dataclass(eq=False)
class _Seed:
    gradient: Tensor


@dataclass(eq=False)
class KeptCall:
    """Hooks in the autograd graph refer to it, so it is emptied when it is no longer kept."""

    module: str | None  # This is None for a step function.
    inputs: _Inputs | None = None
    seeds: dict[int, _Seed | float] = field(default_factory=dict)
    saw_backward: bool = False
    loss_got_gradient: bool = False


class KeptCalls:
    def __init__(self, max_bytes: float) -> None:
        self.budget = Budget(max_bytes, self._drop_oldest)
        self.buffer_saver = BufferSaver(self.budget)
        self.first_buffers: SavedBuffers | None = None
        """As they were when the step began. A skipped step goes back to them."""
        self.saw_backward = False
        self._calls: OrderedDict[KeptCall, Any] = OrderedDict()
        self._graphless: deque[Any] = deque()
        self._large_copies: weakref.WeakValueDictionary[Any, Copy] = weakref.WeakValueDictionary()
        self._dropped = self._dropped_without_backward = 0
        self._spared: KeptCall | None = None  # A call is not dropped to make room for its own seed.
        self._lock = threading.RLock()  # Hooks in backward may run in other threads.

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __contains__(self, call: KeptCall) -> bool:
        return call in self._calls

    def begin_step(self, scope: Scope) -> None:
        with self._lock, unobserved():
            self.clear()
            self.first_buffers = self.buffer_saver.save(scope)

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
            self._drop_graphless()
            inputs = _Inputs(
                function=function,
                buffers=buffers or self.buffer_saver.save(scope),
                batch=Outline(batch, self._keep_leaf),
                caller=calling_line(),
                random=get_random_state(devices),
                modules=scope.modules,
                modes=scope.modes(),
                autocast=autocast,
                grad_enabled=grad_enabled,
            )
            self.budget.charge(inputs, _BYTES_OF_A_CALL + 8 * len(inputs.modes))
            while self.budget.used > self.budget.limit and self._drop_oldest():
                pass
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

    def keep_seed(self, call: KeptCall, index: int, gradient: Tensor) -> bool:
        """Hold the gradient that an output of the call has got, if there is room for it."""
        nbytes = gradient.numel() * gradient.element_size()
        with self._lock:
            call.seeds.pop(index, None)
            self._spared = call
            if nbytes > LARGEST_SEED_BYTES or not self.budget.make_room(nbytes):
                return False
            if call in self._calls:
                call.seeds[index] = seed = _Seed(_without_graph(gradient))
                self.budget.charge(seed, nbytes)
            return True

    def discard(self, call: KeptCall) -> None:
        with self._lock:
            self._calls.pop(call, None)
            call.inputs, call.seeds = None, {}

    def clear(self) -> None:
        with self._lock:
            while self._calls:
                self.discard(next(iter(self._calls)))
            self._graphless.clear()
            if self._large_copies:
                self._large_copies.clear()
            self.first_buffers, self.saw_backward = None, False
            self._dropped = self._dropped_without_backward = 0

    def recordings(self, anatomy: Anatomy) -> tuple[list[Recording], list[str]]:
        """The calls in the form that a replay takes, and notes on what is missing from them."""
        first = self.first_buffers or SavedBuffers()
        with self._lock, unobserved():
            buffers, left_out = first.by_name, list(first.left_out)
            recordings, dropped = [], self._dropped
            for call in self._calls:
                assert call.inputs is not None
                buffers = buffers | call.inputs.buffers.by_name
                left_out += call.inputs.buffers.left_out
                if (recording := to_recording(call, anatomy, buffers)) is None:
                    dropped += 1
                else:
                    recordings.append(recording)
        total = len(recordings) + dropped + self._dropped_without_backward
        budget = f"max_replay_bytes ({self.budget.limit:,.0f})"
        notes = []
        if dropped:
            notes.append(
                f"{dropped} of the step's {total} calls were dropped to stay within {budget}, and "
                "were not replayed. If the fault arose in one of them, raise that limit."
            )
        if self._dropped_without_backward:
            notes.append(
                f"{self._dropped_without_backward} of the step's {total} calls were dropped, and "
                f"not replayed: only the last {MOST_WITHOUT_BACKWARD} without a backward are kept."
            )
        if left_out:
            notes.append(
                f"No copy of {listing(list(dict.fromkeys(left_out)), 2)} fitted {budget}, so the "
                "replay used the values from after the step, and they cannot be restored."
            )
        return recordings, notes

    def _keep_leaf(self, leaf: Any) -> Any:
        if not is_copied(leaf):
            return leaf
        # A mask may be passed to every call. The storage is part of the key so that it is the same
        # one, and not a new one at the address of one that was freed.
        key, nbytes = None, bytes_to_copy(leaf)
        if nbytes > SMALL_BYTES and has_memory(leaf):
            key = weakref.ref(leaf.untyped_storage()), write_stamp(leaf), leaf.requires_grad
            if (earlier := self._large_copies.get(key)) is not None and earlier.still_shows(leaf):
                return earlier
        copy = copy_within(self.budget, leaf, nbytes)
        if copy is not None and key is not None:
            self._large_copies[key] = copy
        return copy or Borrowed(leaf)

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


def _without_graph(gradient: Tensor) -> Tensor:
    """After `create_graph=True` a gradient has a graph, which must not be kept alive."""
    if not gradient.requires_grad:
        return gradient
    with unobserved():
        return gradient.detach()


class _GraphReference(weakref.ref):  # type: ignore[type-arg]
    call: KeptCall


def to_recording(call: KeptCall, anatomy: Anatomy, buffers: dict[str, Tensor]) -> Recording | None:
    """None if a borrowed tensor is no longer as it was. Call it under `unobserved`."""
    inputs = call.inputs
    assert inputs is not None
    kept = inputs.batch.leaves.values()
    if any(isinstance(one, Borrowed) and one.restored is None for one in kept):
        return None
    args, kwargs = inputs.batch.rebuild(lambda x: x.restored if type(x) in (Copy, Borrowed) else x)
    modes = {one: x for one, x in zip(inputs.modules, inputs.modes, strict=True) if x is not None}
    return Recording(
        function=inputs.function,
        module=call.module,
        args=args,
        kwargs=kwargs,
        caller=inputs.caller,
        random=inputs.random,
        buffers=buffers,
        in_eval=[name for one, name in anatomy.names.items() if not modes.get(one, one.training)],
        autocast=inputs.autocast,
        grad_enabled=inputs.grad_enabled,
        seeds={
            n: x.gradient.detach() if isinstance(x, _Seed) else x for n, x in call.seeds.items()
        },
        saw_backward=call.saw_backward,
    )
