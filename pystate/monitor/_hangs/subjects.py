"""The open watches of this process, as the watchdog's thread reads them. It holds them weakly."""

import statistics
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, Protocol

from pystate._common.alert_kinds import HANG
from pystate._common.epochs import epochs
from pystate._common.stack_dumps import StackLine
from pystate._common.text import describe_failure
from pystate._common.wrappers import unwrapped
from pystate.monitor._blame.raised import frames_of
from pystate.monitor._hangs.places import place_in
from pystate.monitor._hangs.standing import Place, Standing
from pystate.monitor._records.alert import Alert
from pystate.monitor._step.run import Run

_LEAST_LIMIT, _STEPS_IN_THE_LIMIT = 300, 20


class Subject(Protocol):
    run: Run

    @property
    def last_call(self) -> int: ...


class Subjects:
    """The training threads replace its fields whole, so the watchdog's thread needs no lock."""

    def __init__(self) -> None:
        self.threads: tuple[int, ...] = ()
        """The threads that have trained, the latest first."""
        self.since_update = 0.0
        self.ending: tuple[Place | None, str | None] | None = None
        """Where the script has exited or raised, and what."""
        self._references: tuple[weakref.ref[Subject], ...] = ()
        self._last = Standing(0)
        self._updates = 0
        self._hang_after: float | None = None
        self._step_seconds: deque[float] = deque(maxlen=16)
        self._swallowed: str | None = None

    def add(self, subject: Subject) -> None:
        if not self.open():
            self._swallowed = self.ending = None
            self._step_seconds.clear()
        others = (one for one in self.open() if one is not subject)
        self._references = tuple(map(weakref.ref, (*others, subject)))
        self.threads = tuple(dict.fromkeys((threading.get_ident(), *self.threads)))[:4]

    def remove(self, subject: Subject) -> None:
        self.standing(0)  # A rank that has closed its watch is still asked how far it got.
        self._references = tuple(x for x in self._references if x() not in (subject, None))

    def open(self) -> list[Subject]:
        return [one for reference in self._references if (one := reference()) is not None]

    @property
    def run(self) -> Run | None:
        """That of the model that was called last. Its options apply."""
        latest = max(self.open(), key=lambda one: one.last_call, default=None)
        return None if latest is None else latest.run

    @property
    def usual_step(self) -> float:
        """The seconds from one update to the next. The first may include any start-up."""
        return statistics.median_low(self._step_seconds or [0])

    @property
    def limit(self) -> float:
        if (run := self.run) is not None:  # It still holds for a rank that has closed its watch.
            self._hang_after = run.options.hang_after
        return self._hang_after or max(_LEAST_LIMIT, _STEPS_IN_THE_LIMIT * self.usual_step)

    def counts(self, seconds: float) -> Any:
        """A value that changes with each call, backward pass, update and batch."""
        subjects = self.open()
        updates = sum(one.run.tally.updates for one in subjects)
        self.since_update += seconds
        if updates > self._updates > 0:
            self._step_seconds.append(self.since_update / (updates - self._updates))
        if updates != self._updates:
            self._updates, self.since_update = updates, 0
        calls = [(one.last_call, one.run.tally.backward_passes) for one in subjects]
        return updates, calls, epochs.requests

    def standing(self, rank: int) -> Standing:
        """It has only what the watches know."""
        if (run := self.run) is not None:
            passes = sum(one.run.tally.backward_passes for one in self.open())
            self._last = Standing(0, step=run.step_number, backward_passes=passes)
            meetings = [x for one in self.open() if (x := one.run.meeting) and x.is_on]
            self._last.polls = sum(meeting.polls for meeting in meetings) if meetings else None
            self._last.is_evaluating = not unwrapped(run.inventory.model_index.model).training
        known = {
            x: getattr(self._last, x) for x in ("step", "backward_passes", "polls", "is_evaluating")
        }
        return Standing(rank, swallowed=self._swallowed, **known)

    def note_exception(self, error: BaseException) -> None:
        """Keep its text alone, since the script may catch it."""
        if isinstance(error, Exception) and (run := self.run) is not None:
            with suppress(Exception):
                place = _place_among(frames_of(error))
                at = f" at {place.file}:{place.line}" if place else ""
                text = describe_failure(error)[:160].rstrip(".")
                self._swallowed = f"in step {run.step_number:,}{at} ({text})."

    def note_ending(self, error: BaseException, frames: list[FrameType]) -> None:
        self.note_exception(error)
        if frames:
            is_exit = isinstance(error, SystemExit)
            self.ending = _place_among(frames), None if is_exit else describe_failure(error)

    def record(self, alert: Alert) -> bool:
        """Add an alert to the latest watch's list. Return whether `max_alerts` has room for it."""
        if (run := self.run) is None:
            return False
        run.tally.alerts[HANG] += 1
        has_room = run.log.has_room_for(HANG, 0, run.options.max_alerts)
        run.log.alerts += [alert] * has_room
        return has_room


def _place_among(frames: Iterable[FrameType]) -> Place | None:
    return place_in([StackLine(x.f_code.co_filename, x.f_lineno or 0, "") for x in frames])
