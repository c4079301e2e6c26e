"""Keeps the calls of one step for a replay, within a budget of bytes."""

import threading
import weakref
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.model_index import ModelIndex
from pystate._common.text import listing
from pystate._instrument.budget import Budget, Uncopied, exclusive_bytes
from pystate._instrument.containers import Outline
from pystate._instrument.copies import (
    Borrowed,
    Copier,
    Copy,
    NotSmall,
    copy_small,
    is_copied,
)
from pystate.kernels import Scan
from pystate.kernels._unwrap import unobserved
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._step.buffers import NO_BUFFERS, save_buffers
from pystate.monitor._step.kept_call import KeptCall
from pystate.monitor._step.rows import RowGradient
from pystate.monitor._step.scope import Scope

# Calls that no backward can follow may belong to an evaluation loop of any length.
_MAX_CALLS_WITHOUT_BACKWARD = 32
# An output's gradient is kept for the replay only up to this size.
MAX_OUTPUT_GRAD_BYTES = 16 << 20
_BYTES_PER_CALL = 12 << 10  # Most of this is the state of the random generators.


class KeptCalls:
    """The kept calls of one step, oldest first. Call the methods that copy under `unobserved`.

    Small things are added up in `nbytes`. Only a step with a large tensor needs a `Budget`.
    """

    nbytes = row_bytes = smallest_batch = _count = 0
    dropped = _dropped_without_backward = 0
    saw_backward = outputs_have_rows = has_gradient_penalty = False
    _has_dropped_inner = False
    _copier: Copier | None = None
    # This call must not be dropped, because room is being made for it.
    _spared: KeptCall | None = None

    def __init__(self, scope: Scope, max_bytes: float, has_seen_a_peak: bool) -> None:
        self.max_bytes, self._has_seen_a_peak = max_bytes, has_seen_a_peak
        self.outermost: dict[KeptCall, None] = {}
        self.inner: dict[KeptCall, None] = {}
        """The model's calls inside a step function. They can be saved without that function."""
        self.rows: list[RowGradient] = []
        self._graphless: deque[Any] = deque()
        self._lock = threading.RLock()  # Hooks in backward may run in other threads.
        self.first_buffers = (
            save_buffers(scope, self._get_copier) if scope.buffer_names else NO_BUFFERS
        )
        """The buffers as they were when the step began. Skipping the step restores them."""
        self.nbytes = self.first_buffers.packed_bytes

    def keep(self, call: KeptCall, args: Any, kwargs: Any, parent: KeptCall | None = None) -> None:
        """Copy the batch and the buffers that the coming call starts from."""
        with self._lock:
            call.number = self._count = self._count + 1
            self._spared = None
            nbytes = _BYTES_PER_CALL + 8 * len(call.modes)
            if call.number == 1 or parent is not None:
                call.buffers = self.first_buffers if parent is None else parent.buffers
            else:
                self._tidy()
                if call.scope.buffer_names:
                    call.buffers = save_buffers(call.scope, self._get_copier)
                    nbytes += call.buffers.packed_bytes
            copies: dict[int, Any] = {}
            try:
                call.batch = (
                    args and copy_small(args, copies),
                    copy_small(kwargs, copies) if kwargs else {},
                )
                for copied in copies.values():
                    nbytes += copied.nbytes
                    call.shape = call.shape or copied.shape
            except NotSmall:
                call.batch = Outline((args, kwargs), partial(self._keep_leaf, call, parent))
            call.nbytes = nbytes
            self.nbytes += nbytes
            if call.shape and not 0 < self.smallest_batch <= call.shape[0]:
                self.smallest_batch = call.shape[0]
            (self.outermost if parent is None else self.inner)[call] = None
            if self.nbytes > self.max_bytes or self._copier is not None:
                self._spared = call if parent is None else parent
                self._get_copier().budget.make_room(0)

    def expect_backward(self, call: KeptCall, hook: object | None) -> None:
        """`hook` lives in the call's autograd graph, so no backward can follow once it is freed."""
        if hook is None:
            self._graphless.append(weakref.ref(call))
        else:
            call.graph = _GraphReference(hook, self._graphless.append)
            call.graph.call = weakref.ref(call)

    def keep_output_grad(self, call: KeptCall, index: int, gradient: Tensor) -> bool:
        """Keep the gradient of one of the call's outputs, and return whether there was room."""
        nbytes = gradient.numel() * gradient.element_size()
        with self._lock:
            if nbytes > MAX_OUTPUT_GRAD_BYTES:
                return False
            if self.nbytes + nbytes > self.max_bytes or self._copier is not None:
                self._spared = call
                if not self._make_room(nbytes, is_spare=call.parent_reached is not None):
                    return False
            if index not in call.output_grads and (call in self.outermost or call in self.inner):
                call.nbytes += nbytes
                self.nbytes += nbytes
            # With `create_graph=True` it has a graph, which must not be kept alive.
            call.output_grads[index] = gradient.detach() if gradient.requires_grad else gradient
            return True

    def fill_in_magnitudes(self, scans: Mapping[Any, Scan]) -> None:
        """Store the largest magnitude of each output gradient that was too large to keep."""
        for call in self.outermost:
            for index, gradient in call.output_grads.items():
                if isinstance(gradient, float) and (id(call), index) in scans:
                    call.output_grads[index] = float(scans[id(call), index].abs_max)

    def discard(self, call: KeptCall) -> None:
        with self._lock:
            self._spared = None if self._spared is call else self._spared
            table = self.outermost if call.parent_reached is None else self.inner
            if table.pop(call, True) is None:
                self.nbytes -= call.nbytes

    @property
    def used_bytes(self) -> int:
        return self.nbytes if self._copier is None else self._copier.budget.used

    def is_worth_holding(self, max_bytes: float) -> bool:
        """Whether the calls are small, and refer to none of the user's objects of unknown size."""
        if self._copier is not None and self._copier.budget.used > max_bytes:
            return False
        for call in self.inner or self.outermost:
            if type(call.batch) is Outline and {Uncopied, Borrowed} & set(map(type, call.leaves())):
                return False
        return self.nbytes <= max_bytes

    def forget_step_functions(self) -> None:
        """Keep only the model's calls, since a step function may hold any amount of memory."""
        for call in [call for call in self.outermost if call.module is None]:
            self.discard(call)

    def recordings(self, model_index: ModelIndex) -> tuple[list[RecordedCall], "Omissions"]:
        """The outermost calls in the form that a replay takes, and what is missing from them."""
        calls = list(self.outermost)
        recordings = self._recordings_of(calls, model_index)
        left_out = [self.first_buffers.left_out, *(call.buffers.left_out for call in calls)]
        dropped = self.dropped + len(calls) - len(recordings)
        buffers = list(dict.fromkeys(chain(*left_out)))
        return recordings, Omissions(
            len(recordings), dropped, self._dropped_without_backward, buffers
        )

    def of_the_model(self, model_index: ModelIndex) -> tuple[list[RecordedCall], bool]:
        """The model's calls, and whether replaying them repeats all of backward through them."""
        calls = [call for call in (*self.outermost, *self.inner) if call.module is not None]
        recordings = self._recordings_of(sorted(calls, key=attrgetter("number")), model_index)
        is_whole = not (self.dropped or self._has_dropped_inner) and len(recordings) == len(calls)
        # If the model computes the loss, the replay recomputes a gradient that was not kept.
        return recordings, is_whole and self.saw_backward and all(
            call.has_complete_backward
            and (call.loss_got_gradient or float not in map(type, call.output_grads.values()))
            for call in calls
        )

    def _recordings_of(self, calls: list[KeptCall], model_index: ModelIndex) -> list[RecordedCall]:
        recordings: list[RecordedCall] = []
        with self._lock, unobserved():
            for call in calls:
                # The first recording sets up the whole model, and a later one only its own part.
                whole_model = None if recordings else self.first_buffers
                recordings += filter(None, [call.to_recording(model_index, whole_model)])
        return recordings

    def _get_copier(self) -> Copier:
        if self._copier is None:
            calls = weakref.proxy(self)  # A cycle would keep the copies until the next collection.
            budget = Budget(self.max_bytes, lambda: calls._drop_oldest(), lambda: calls.nbytes)
            self._copier = Copier(budget, self._has_seen_a_peak)
        return self._copier

    def _make_room(self, nbytes: int, is_spare: bool) -> bool:
        """An inner call gets only what the outermost ones leave of the budget."""
        budget = self._get_copier().budget
        return budget.used + nbytes <= budget.limit if is_spare else budget.make_room(nbytes)

    def _keep_leaf(self, call: KeptCall, parent: KeptCall | None, leaf: Any) -> Any:
        if not is_copied(leaf):
            return Uncopied.holding(leaf)
        if not call.shape and not getattr(leaf, "is_nested", False):
            call.shape = tuple(leaf.shape)
        self._spared = parent
        return self._get_copier().copy(leaf, compare=True, may_move=True) or Borrowed(leaf)

    def _tidy(self) -> None:
        """Drop the oldest calls that can get no backward, and charge for uncopied objects.

        Such an object costs memory only once the user has released it, and a loop has usually done
        so two calls later.
        """
        while len(self._graphless) > _MAX_CALLS_WITHOUT_BACKWARD:
            entry = self._graphless.popleft()
            call = entry.call() if type(entry) is _GraphReference else entry()
            if call is not None and not call.reached:
                self._dropped_without_backward += call in self.outermost
                self.discard(call)
        call = next(islice(reversed(self.outermost), 1, None), None)
        if call is None or call.has_charged_objects:
            return
        call.has_charged_objects = True
        if call.module is None or type(call.batch) is Outline or call.buffers.others:
            objects = [leaf.restored for leaf in call.leaves() if type(leaf) is Uncopied]
            objects += [other for other in call.buffers.others.values() if type(other) is not Copy]
            objects.append(call.function)
            nbytes = exclusive_bytes(objects)
            call.nbytes += nbytes
            self.nbytes += nbytes

    def _drop_oldest(self) -> bool:
        oldest = next(iter(self.inner or self.outermost), None)
        if oldest is None or oldest is self._spared:
            return False
        self._has_dropped_inner |= bool(self.inner)
        self.dropped += not self.inner
        self.discard(oldest)
        return True


class _GraphReference(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a hook in a call's autograd graph, which remembers the call."""

    __slots__ = ("call",)
    call: "weakref.ref[KeptCall]"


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
