"""The tape that records a running training loop. All watches in one thread share it."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, Protocol

from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._instrument.intercept import never_compiled
from pystate.kernels._unwrap import unobserved
from pystate.monitor._tape import boundaries
from pystate.monitor._tape.entries import TapeEntry
from pystate.monitor._tape.recorder import TapeRecorder, this_thread
from pystate.monitor._tape.registry import TensorRegistry

_MAX_LOSSES = 256
_OPTIMIZER_COUNT = attrgetter("optimizer_count")


class TapeUser(Protocol):
    """What the tape needs from each watch that shares it."""

    optimizer_count: int

    def before_backward(self, losses: list[Tensor]) -> None: ...


class CopyValidator(Protocol):
    def validating_a_copy(self, module: Any, call: Any) -> Any: ...


class LiveTape(TapeRecorder):
    """A recorder that runs for as long as it has users, and drops its entries after each update."""

    before_call: Callable[[Any, Any], Any] | None = None
    """A hook for each single-entry call. It gets the callee and the call, and returns the call."""

    def __init__(self) -> None:
        super().__init__(TensorRegistry(0))
        self.users: weakref.WeakSet[TapeUser] = weakref.WeakSet()
        self.users_by_class: weakref.WeakValueDictionary[type, CopyValidator] = (
            weakref.WeakValueDictionary()
        )
        """The watch that hears when an unwatched module of each class is evaluated."""
        self.shared_losses: Any = None
        """With several users, the first puts the latest backward's losses here, for them all."""
        self._thread = threading.get_ident()
        self._is_paused = False
        self._roots_are_old = False
        """Whether the roots belong to a step that has ended. The next root then replaces them."""
        self._patches = ExitStack()
        self._patches.enter_context(boundaries.intercepting_eager_calls())
        self._patches.enter_context(boundaries.intercepting_compiled_functions())

    @classmethod
    def join(cls, user: TapeUser, max_bytes: float) -> "LiveTape":
        """Adds a user to this thread's tape, which is started if need be.

        The tape's budget is the largest that any of its users has asked for.
        """
        tape = this_thread.recorder
        if not isinstance(tape, LiveTape) or tape.is_stopped:
            tape = this_thread.recorder = cls()
            tape.activate()
        tape.users.add(user)
        tape.registry.budget.limit = max(tape.registry.budget.limit, max_bytes)
        return tape

    def leave(self, user: TapeUser) -> None:
        self.users.discard(user)
        if not self.users:
            self._stop()

    def pause(self) -> None:
        """Stops recording for an optimizer's step, whose thousands of calls no replay needs."""
        if self.deactivate() or self._was_lost():
            self._is_paused = True

    def _was_lost(self) -> bool:
        """Whether the mode is off although nothing holds it off, as Ctrl-C can leave it."""
        is_own = this_thread.recorder is self and torch_internals.current_graph_task_id() == -1
        return is_own and not self._is_paused and not boundaries.is_inside_an_entry()

    def resume(self) -> None:
        if self._is_paused and threading.get_ident() == self._thread:
            self._is_paused = False
            self.activate()

    @never_compiled
    def records_inside(self, callee: Any, args: Any, kwargs: Any) -> bool:
        if self._is_paused:  # An exception in an optimizer's step has left it so.
            self.resume()
        if not self.users:
            self._stop()
        return False

    @never_compiled
    def begin_call(self, callee: Any, call: Any, args: Any, kwargs: Any) -> Any:
        if self.before_call is not None:
            call = self.before_call(callee, call)
        entry = self._safely(self._begin_call, callee, args, kwargs)
        self.unfinished = entry and weakref.ref(entry)
        # A compiled function may run backward inside, where no mode sees it.
        if entry and isinstance(callee, boundaries.CompiledFunction) and entry.grad_enabled:
            self.add_root(entry)
        elif entry and not entry.grad_enabled and isinstance(callee, nn.Module):
            is_unwatched = "_compiled_call_impl" not in vars(callee)
            if is_unwatched and (user := self.users_by_class.get(type(callee))) is not None:
                call = user.validating_a_copy(callee, call)
        return call, entry

    def add_loss(self, loss: Any) -> None:
        """Makes a replay compute this loss, even if no backward follows."""
        with unobserved():
            if (result := self.registry.result_for(loss)) is not None:
                self.losses = [*self.losses[-_MAX_LOSSES:], result]

    def record_backward(self, loss: Tensor) -> None:
        """Records a backward that a library runs in its own way, while the tape is off."""
        self._safely(self._before_function, Tensor.backward, (loss,), {})

    def add_root(self, entry: TapeEntry) -> None:
        if self._roots_are_old:
            self.roots, self._roots_are_old = [entry], False
        else:
            super().add_root(entry)

    def end_unwatched_step(self) -> None:
        """Lets the next root replace this step's, which would keep its model alive."""
        self._roots_are_old = True

    def end_step(self, *, is_update: bool) -> None:
        """Drops what the finished step has recorded, unless it may still be needed.

        With several optimizers, one backward may serve the next update too. A step without an
        update is judged only at the next step's first call, whose entries must stay.
        """
        other_optimizers = max(0, sum(map(_OPTIMIZER_COUNT, self.users)) - 1)
        self._roots_are_old = True
        self.losses, self.last_scalar = [], None
        if not other_optimizers:
            self.roots = []
        if is_update:
            with unobserved():
                self.registry.end_step(other_optimizers)

    def _before_backward(self, outputs: list[Tensor]) -> None:
        losses = []
        for output in outputs:
            if output.numel() == 1 and (output.is_floating_point() or output.is_complex()):
                losses.append(output)
        self.shared_losses = self.last_scalar = None
        self.collectors.clear()
        for user in list(self.users):
            user.before_backward(losses)

    def _stop(self) -> None:
        self.stop()
        self.roots = []
        self.unfinished = None
        if this_thread.recorder is self:
            this_thread.recorder = None
        self._patches.close()
        with unobserved():
            self.registry.end_step(0)
