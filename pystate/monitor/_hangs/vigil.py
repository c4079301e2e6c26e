"""Decides, twice a second, whether to listen to the other ranks, to ask them, and to speak."""

import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from pystate._common.alert_kinds import HANG
from pystate._common.lines import warn_user
from pystate._common.processes import kill_descendants
from pystate.monitor._hangs import looking, report
from pystate.monitor._hangs.flight_recorder import FlightRecorder
from pystate.monitor._hangs.inquiry import Inquiry
from pystate.monitor._hangs.motion import Motion
from pystate.monitor._hangs.proofs import Deadlock, find_deadlock
from pystate.monitor._hangs.standing import GONE, Standing, State
from pystate.monitor._hangs.subjects import Subjects
from pystate.monitor._records.alert import Alert, Note

ABORT_STATUS = 124  # This is the status of the `timeout` command.
_SECONDS_TO_ASK = 3
_LEAST_SECONDS_BETWEEN_ROUNDS, _SECONDS_PER_RANK = 4, 0.03
_SECONDS_TO_SPREAD, _SECONDS_OF_DOUBT = 1.5, 1


class Vigil:
    """The state of the watchdog's thread, for one process group or for none."""

    def __init__(
        self, subjects: Subjects, rank: int, size: int, timeout: float, inquiry: Inquiry | None
    ) -> None:
        self._inquiry = inquiry
        self._subjects, self._rank, self.size, self._timeout = subjects, rank, size, timeout
        self._motion, self._recorder = Motion(), FlightRecorder()
        self._host_state = State.SILENT
        self._asked_at = 0.0
        """How long this rank had stood unchanged at the latest round."""
        self._alert: Alert | None = None
        """The alert that covers the present standstill."""
        self._spoke_at: float | None = None
        self._times_out_at = math.inf
        self._moving = 0.0

    @property
    def may_be_asked(self) -> bool:
        return self._inquiry is not None

    @property
    def inquiry(self) -> Inquiry | None:
        """None in a single process, and while the store is lost or does not answer."""
        return None if self._inquiry is None or self._inquiry.store.is_stuck else self._inquiry

    def tick(self, seconds: float) -> None:
        subjects, motion = self._subjects, self._motion
        counts = subjects.counts(seconds)
        is_ordinary = subjects.since_update <= max(_SECONDS_TO_ASK, 2 * subjects.usual_step)
        marks = self.size > 1 and subjects.since_update and self._recorder.marks()
        motion.follow((counts, marks), subjects.threads, seconds)
        motion.look_for_work(subjects.threads, subjects.limit)
        if not motion.unchanged:
            self._asked_at = 0
        self._follow_recovery(seconds)

        patience = min(_SECONDS_TO_ASK, subjects.limit, self._timeout / 3)
        own = self.look(False) if motion.unchanged >= patience else None
        is_due = own is not None and (own.seconds_left is not None or own.still >= subjects.limit)
        try:
            if self.inquiry is not None and (is_due or not is_ordinary):
                self._attend(self.inquiry, is_due)
            if own is not None and is_due and self._wants_a_round(own):
                self._inquire(own)
        except RuntimeError:
            self._lose_store()

    def look(self, is_thorough: bool) -> Standing:
        own = self._subjects.standing(self._rank)
        own.still, own.is_using_cpu = self._motion.still, self._motion.is_using_cpu
        looking.fill_in_threads(own, self._subjects.threads, is_thorough)
        if self.size > 1:
            own.collectives = self._recorder.collectives()
            if self._motion.unchanged:
                looking.fill_in_time_left(own, self._timeout, self._motion.unchanged)
        return own

    def sign_off(self, state: State) -> None:
        """Leave word for the ranks that may yet wait for this one."""
        if (inquiry := self.inquiry) is not None:
            self._inquiry, last = None, self._subjects.standing(self._rank)
            last.state, last.loading = state, looking.loading()
            last.place, last.exception = self._subjects.ending or (None, None)
            finished = self._recorder.collectives()
            last.collectives = [one._replace(is_pending=False) for one in finished]
            inquiry.sign_off(last)

    def say_if_moved_on(self) -> None:
        """Call this when the script is known to have gone on."""
        spoke_at, alert = self._spoke_at, self._alert
        self._spoke_at = self._alert = None
        has_timed_out = time.monotonic() > self._times_out_at - _SECONDS_OF_DOUBT
        if spoke_at is not None and alert is not None and not has_timed_out:
            text = f"The job has moved on, {time.monotonic() - spoke_at:.0f} s after that alert."
            if (run := self._subjects.run) is not None:
                run.log.notes.append(Note(HANG, alert.step, [], text))
            _print(f"pystate: Step {alert.step}, {HANG}: {text}")

    def _follow_recovery(self, seconds: float) -> None:
        """A timeout moves the stack too, but its exception soon ends the script."""
        if self._alert is None or (self._motion.still and not self._moving):
            return
        self._moving += seconds
        is_failing = any(map(looking.exception_handled_by, self._subjects.threads))
        if self._moving > seconds and not (is_failing or self._subjects.ending):
            self._moving = 0
            self.say_if_moved_on()

    def _attend(self, inquiry: Inquiry, is_due: bool) -> None:
        known = inquiry.round.alert
        if inquiry.attend(self.look) and is_due:
            self._asked_at = self._motion.unchanged
        latest = inquiry.round
        if latest.alert not in (None, known):
            self._alert = latest.alert if inquiry.has_taken_part else self._alert
            self._subjects.record(latest.alert)
        if latest.aborts:
            _end_process(_SECONDS_TO_SPREAD)

    def _wants_a_round(self, own: Standing) -> bool:
        run, unchanged = self._subjects.run, self._motion.unchanged
        if run is None or (self._alert is not None and run.options.on_hang != "abort"):
            return False
        if self.inquiry is None:
            return self._rank <= 1  # Without the store, all the others would say the same.
        gap = max(_LEAST_SECONDS_BETWEEN_ROUNDS, _SECONDS_PER_RANK * self.size)
        is_urgent = (
            self._is_near_timeout([own]) or self._asked_at < self._subjects.limit <= own.still
        )
        return not self._asked_at or unchanged >= self._asked_at + (1 if is_urgent else gap)

    def _inquire(self, own: Standing) -> None:
        """A verdict is confirmed by a second, thorough round, unless time is short."""
        is_thorough = self._is_near_timeout([own])
        was_missing = self.inquiry and set(self.inquiry.round.missing)
        if (standings := self._ask(is_thorough)) is None:
            return
        self._asked_at = self._motion.unchanged
        if self.inquiry and any(
            x.state is State.SILENT and x.rank not in (was_missing or ()) for x in standings
        ):
            standings = self._ask(is_thorough) or standings  # Now its neighbours look at it.
        is_hung, deadlock = self._judge(standings)
        if is_hung and not is_thorough and self._alert is None:
            standings = self._ask(True) or standings
            is_hung, deadlock = self._judge(standings)
        run = self._subjects.run
        aborts = is_hung and run is not None and run.options.on_hang == "abort"
        aborts = aborts and (deadlock is not None or self._is_near_timeout(standings))
        alert = None
        if is_hung and self._alert is None:
            alert = self._speak(standings, deadlock)
        if aborts:
            _print(f'pystate: on_hang="abort" ends the job now, with the status {ABORT_STATUS}.')
        try:
            if self.inquiry is not None:
                self.inquiry.close(alert, aborts)
        finally:
            if aborts:
                _end_process(_SECONDS_TO_SPREAD * (self.inquiry is not None))

    def _ask(self, is_thorough: bool) -> list[Standing] | None:
        if self.inquiry is not None:
            return self.inquiry.chair(self.look, is_thorough)
        still = self._motion.still
        standings = [Standing(rank, State.SILENT, still) for rank in range(self.size)]
        standings[0].state = self._host_state
        standings[self._rank] = self.look(is_thorough)
        return standings

    def _judge(self, standings: Sequence[Standing]) -> tuple[bool, Deadlock | None]:
        if (deadlock := find_deadlock(standings)) is not None:
            return True, deadlock
        if any(one.seconds_left is not None and self._is_near_timeout([one]) for one in standings):
            return True, None
        if any(one.state is State.UNWATCHED and one.step is not None for one in standings):
            return False, None  # It has finished training, and may be evaluating.
        seen = [one for one in standings if one.state not in (*GONE, State.UNWATCHED)]
        return all(one.still >= self._subjects.limit and not one.excuse for one in seen), None

    def _is_near_timeout(self, standings: Sequence[Standing]) -> bool:
        """Where nothing waits for other ranks, the timeout counts from the last movement."""
        if self.size == 1:
            return self._motion.still >= 2 * self._subjects.limit
        margin = min(self._timeout / 2, max(6, self._timeout / 20))
        return _least_time_left(standings, self._timeout - self._motion.still) <= margin

    def _speak(self, standings: Sequence[Standing], deadlock: Deadlock | None) -> Alert:
        alert, run = report.alert_of(standings, deadlock), self._subjects.run
        if run is not None and run.log.has_room_for(HANG, 0, run.options.max_alerts):
            alert = report.saved(alert, standings, run)
        self._alert, self._moving = alert, 0
        self._times_out_at = time.monotonic() + _least_time_left(standings, math.inf)
        if self._subjects.record(alert) and not (run and run.notices.is_quiet):
            self._spoke_at = time.monotonic()
            try:
                place = standings[self._rank].place or ("pystate", 1)
                warn_user(str(alert), (alert.file or place[0], alert.line or place[1]))
            except Warning:  # A filter has made it an exception, which nobody would catch here.
                _print(f"pystate: {alert}")
        return alert

    def _lose_store(self) -> None:
        """Unless a launcher holds the store, it ends with the process group of rank 0."""
        is_rank_0s = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if self._inquiry is not None and self._inquiry.store.is_closed:  # A stuck one may return.
            self._inquiry, self._host_state = None, State.LOST if is_rank_0s else State.SILENT


def _least_time_left(standings: Sequence[Standing], default: float) -> float:
    return min((x.seconds_left for x in standings if x.seconds_left is not None), default=default)


def _print(text: str) -> None:
    with suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


def _end_process(delay: float) -> None:
    """No exit handler runs, since one may wait for the other ranks.

    The delay lets all ranks hear of it. The first to end makes the others' collectives raise, and
    their tracebacks would bury the report.
    """
    try:
        sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        time.sleep(delay)
        kill_descendants()
    finally:
        os._exit(ABORT_STATUS)
