"""The one thread that looks for hangs in this process, and the calls that training makes to it."""

import atexit
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from pystate._common.distributed import backends_of, has_group
from pystate._common.patches import patched
from pystate._common.stack_dumps import dump_file
from pystate._common.text import describe_failure
from pystate._instrument.intercept import passes_to_the_compiler
from pystate.monitor._blame.raised import frames_of
from pystate.monitor._hangs.connection import StoreConnection
from pystate.monitor._hangs.inquiry import Inquiry
from pystate.monitor._hangs.neighbours import Address, give_pulse
from pystate.monitor._hangs.standing import State
from pystate.monitor._hangs.subjects import Subject, Subjects
from pystate.monitor._hangs.vigil import Vigil

_TICK = 0.5
# A rank that has left its `with` block early may be the one that the others wait for.
_SECONDS_AFTER_CLOSING = 60
_SECONDS_TO_STOP = 5


class Watchdog:
    def __init__(self) -> None:
        self.subjects = Subjects()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._vigil: Vigil | None = None
        self._world: Callable[[], Any] = lambda: None
        """The default process group that `_vigil` is for."""
        self._worlds = 0
        self._is_inherited = False
        self._left_behind: list[Any] = []

    @contextmanager
    def guarding(self, subject: Subject) -> Iterator[None]:
        with ExitStack() as stack:
            if has_group():
                stack.enter_context(patched("torch.autograd:_engine_run_backward", _noting_errors))
            self.attend(subject)
            try:
                yield
            finally:
                if self._vigil is not None and self.subjects.ending is None:
                    self._vigil.say_if_moved_on()
                self.subjects.remove(subject)

    def attend(self, subject: Subject) -> None:
        """Call this now and then in a training thread: the group or the process may be new."""
        with self._lock:
            self.subjects.add(subject)
            world = dist.group.WORLD if has_group() and not self._is_inherited else None
            if self._vigil is None or world is not self._world():
                self._vigil = self._new_vigil(world)
            if self._thread is None:
                dump_file()
                self._thread = threading.Thread(target=self._run, name="pystate", daemon=True)
                self._thread.start()
                atexit.unregister(self._at_exit)
                atexit.register(self._at_exit)

    def note_ending(self, error: BaseException, frames: list[FrameType]) -> None:
        with suppress(Exception):
            self.subjects.note_ending(error, frames)

    def stop(self) -> None:
        """Look no more, for the rest of the process."""
        self._stopping.set()

    def _new_vigil(self, world: Any) -> Vigil:
        self._sign_off(State.LEFT)
        self._worlds += world is not None and world is not self._world()
        self._world = (lambda: None) if world is None else weakref.ref(world)
        if world is None or dist.get_world_size() == 1:
            return Vigil(self.subjects, 0, 1, math.inf, None)
        rank, size = dist.get_rank(), dist.get_world_size()
        inquiry = None
        with suppress(RuntimeError):  # A stand-in for a group has no real store.
            connected = Inquiry(StoreConnection(str(self._worlds)), rank, size)
            connected.enrol(Address.own())
            inquiry = connected
        return Vigil(self.subjects, rank, size, _timeout_of(world), inquiry)

    def _run(self) -> None:
        last, closed_for = time.monotonic(), 0.0
        while not self._stopping.wait(_TICK):
            give_pulse()
            # The whole job may have been suspended, which is no time without progress.
            seconds, last = min(time.monotonic() - last, 10 * _TICK), time.monotonic()
            closed_for = 0 if self.subjects.open() else closed_for + seconds
            with self._lock:
                if (vigil := self._vigil_for_now(closed_for)) is None:
                    self._thread = None
                    return
            try:
                vigil.tick(seconds)
            except Exception as error:  # It looks at objects that other threads are changing.
                self._note_failure(error)

    def _vigil_for_now(self, closed_for: float) -> Vigil | None:
        """None if the thread has nothing more to do."""
        if self._vigil is not None and self._vigil.size > 1 and not has_group():
            self._vigil = self._new_vigil(None)
        may_be_asked = self._vigil is not None and self._vigil.may_be_asked
        if closed_for > _SECONDS_AFTER_CLOSING * may_be_asked and not self.subjects.open():
            self._sign_off(State.UNWATCHED)
            self._vigil = None
        return self._vigil

    def _note_failure(self, error: Exception) -> None:
        if (run := self.subjects.run) is not None and (has_group() or not self._worlds):
            text = f"A look for a hang has failed: {describe_failure(error)}"
            if text not in run.notices.blind_spots:
                run.notices.blind_spots.append(text)
                run.tally.blind_spots["failed check"] += 1

    def _sign_off(self, state: State) -> None:
        if self._vigil is not None:
            with suppress(Exception):
                self._vigil.sign_off(state)

    def _at_exit(self) -> None:
        """Python aborts if a thread returns from torch's native code after it has shut down."""
        self.stop()
        if (thread := self._thread) is not None:
            thread.join(_SECONDS_TO_STOP)
        if (error := getattr(sys, "last_value", None)) is not None:
            self.note_ending(error, frames_of(error))
        elif self.subjects.ending and self.subjects.ending[1]:  # The script has caught it.
            self.subjects.ending = None
        elif self._vigil is not None and self.subjects.ending is None:
            self._vigil.say_if_moved_on()
        self._sign_off(State.ENDED)

    def after_fork(self) -> None:
        """A child has no thread, and must not speak for its parent's rank on its connections."""
        left_behind = [*self._left_behind, self._vigil]
        self.__init__()  # type: ignore[misc]
        self._left_behind, self._is_inherited = left_behind, has_group()


watchdog = Watchdog()
os.register_at_fork(after_in_child=watchdog.after_fork)


def _timeout_of(world: Any) -> float:
    timeouts = [dist.default_pg_timeout]
    with suppress(RuntimeError, AttributeError):
        timeouts = [world._get_backend(torch.device(x)).options._timeout for x in backends_of()]
    return min(timeouts).total_seconds()


def _noting_errors(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @passes_to_the_compiler
    def run_and_note(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except Exception as error:
            watchdog.subjects.note_exception(error)
            raise

    return run_and_note
