"""The tape of a running loop. The watches of one thread share it."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from torch import Tensor

from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.calls import never_compiled
from pystate.monitor._live.outputs import is_inexact
from pystate.monitor._tape import boundaries
from pystate.monitor._tape.entries import TapeEntry
from pystate.monitor._tape.recorder import TapeRecorder, this_thread
from pystate.monitor._tape.registry import TensorRegistry

_MOST_LOSSES = 256


class TapeUser(Protocol):
    optimizer_count: int

    def before_backward(self, losses: list[Tensor]) -> None: ...


class LiveTape(TapeRecorder):
    before_call: Callable[[Any, Any], Any] | None = None
    """It gets the callee of each call that is one entry, and may replace the call."""

    def __init__(self) -> None:
        super().__init__(TensorRegistry(0))
        self.users: weakref.WeakSet[TapeUser] = weakref.WeakSet()
        self._thread = threading.get_ident()
        self._is_paused = self._roots_are_old = False
        self._patches = ExitStack()
        self._patches.enter_context(boundaries.eager_calls)
        self._patches.enter_context(boundaries.compiled_functions)

    @classmethod
    def join(cls, user: TapeUser, max_bytes: float) -> "LiveTape":
        """This thread's tape, which is started if there is none. The largest budget counts."""
        tape = this_thread.recorder
        if not isinstance(tape, LiveTape) or tape.is_stopped:
            tape = this_thread.recorder = cls()
            tape.put_on()
        tape.users.add(user)
        tape.registry.budget.limit = max(tape.registry.budget.limit, max_bytes)
        return tape

    def leave(self, user: TapeUser) -> None:
        self.users.discard(user)
        if not self.users:
            self._stop()

    def pause(self) -> None:
        """An optimizer makes thousands of calls, of which a replay needs none."""
        self._is_paused |= self.take_off()

    def resume(self) -> None:
        if self._is_paused and threading.get_ident() == self._thread:
            self._is_paused = False
            self.put_on()

    def opens(self, callee: Any, arguments: Any) -> bool:
        self.resume()  # An exception in an optimizer's step has left it paused.
        if not self.users:
            self._stop()
        return False

    @never_compiled
    def begin_call(self, callee: Any, call: Any, args: Any, kwargs: Any) -> Any:
        if self.before_call is not None:
            call = self.before_call(callee, call)
        call, entry = super().begin_call(callee, call, args, kwargs)
        # A compiled function may run backward inside, where no mode sees it.
        if entry and isinstance(callee, boundaries.CompiledFunction) and entry.grad_enabled:
            self.add_root(entry)
        return call, entry

    def add_loss(self, loss: Any) -> None:
        """Have a replay compute it, although no backward may follow."""
        with unobserved():
            if (result := self.registry.result_for(loss)) is not None:
                self.losses = [*self.losses[-_MOST_LOSSES:], result]

    def note_backward(self, loss: Tensor) -> None:
        """For a backward that a library runs in its own way, with the tape off."""
        self._noting(self._before, Tensor.backward, (loss,), {})

    def add_root(self, entry: TapeEntry) -> None:
        if self._roots_are_old:
            self.roots, self._roots_are_old = [], False
        super().add_root(entry)

    def end_step(self, *, is_update: bool) -> None:
        """With several optimizers, one backward may serve the next update too.

        A step without an update is judged at the next one's first call, whose entries must stay.
        """
        others = max(0, sum(user.optimizer_count for user in self.users) - 1)
        self._roots_are_old, self.losses = True, []
        if not others:
            self.roots = []
        if is_update:
            with unobserved():
                self.registry.end_step(others)

    def _before_backward(self, outputs: list[Tensor]) -> None:
        losses = [one for one in outputs if is_inexact(one) and one.numel() == 1]
        for user in list(self.users):
            user.before_backward(losses)

    def _stop(self) -> None:
        self.is_stopped, self.roots, self.unfinished = True, [], None
        self.take_off()
        if this_thread.recorder is self:
            this_thread.recorder = None
        self._patches.close()
        with unobserved():
            self.registry.end_step(0)
