"""Runs the checks when they are due, and reports their alerts."""

from collections import defaultdict
from operator import le
from typing import Any

from pystate._common import alert_kinds as kinds
from pystate._common.lines import NO_LINE
from pystate._common.text import describe_failure
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._checks.clipping import Clipping
from pystate.monitor._checks.diverging import Diverging
from pystate.monitor._checks.dropped import DroppedSteps
from pystate.monitor._checks.loss_inputs import LossInputs
from pystate.monitor._checks.memory_growth import MemoryGrowth
from pystate.monitor._checks.no_update import NoUpdate
from pystate.monitor._checks.not_learning import NotLearning
from pystate.monitor._checks.not_loaded import NotLoaded
from pystate.monitor._checks.repeated_data import RepeatedData
from pystate.monitor._checks.replicas import Replicas
from pystate.monitor._checks.reproducibility import Reproducibility
from pystate.monitor._checks.schedule import Schedule
from pystate.monitor._checks.slow_rank import SlowRank
from pystate.monitor._checks.spikes import Spikes
from pystate.monitor._checks.stale_gradients import StaleGradients
from pystate.monitor._checks.stalls import Stalls
from pystate.monitor._checks.state import BadState
from pystate.monitor._checks.trends import Trends
from pystate.monitor._checks.unoptimized import UnoptimizedParameters
from pystate.monitor._checks.updates import LostUpdates
from pystate.monitor._checks.validation import ValidationResults
from pystate.monitor._checks.wrong_mode import WrongMode
from pystate.monitor._records.alert import Alert, Note
from pystate.monitor._records.measures import Limits
from pystate.monitor._step.run import Run

CHECKS: tuple[type[Check], ...] = (
    # These find causes, and so come before the checks that find their consequences.
    NotLoaded,
    StaleGradients,
    Clipping,
    LossInputs,
    Schedule,
    NoUpdate,
    WrongMode,
    RepeatedData,
    Trends,
    Stalls,
    UnoptimizedParameters,
    LostUpdates,
    BadState,
    Replicas,
    Reproducibility,
    DroppedSteps,
    ValidationResults,
    Spikes,
    Diverging,
    NotLearning,
    MemoryGrowth,
    SlowRank,
)
_CONSEQUENCES = {
    kinds.STALE_GRADIENTS: (kinds.SPIKE, kinds.DIVERGING),
    kinds.SCHEDULE: (kinds.NO_UPDATE, kinds.UPDATE_LOST, kinds.DIVERGING, kinds.SPIKE),
    kinds.CLIPPING: (kinds.NO_UPDATE, kinds.UPDATE_LOST),
    kinds.NO_UPDATE: (kinds.UPDATE_LOST,),
    kinds.UPDATE_LOST: (kinds.NO_UPDATE,),
    kinds.LOSS_INPUTS: (kinds.DIVERGING, kinds.ZERO_GRADIENT),
    kinds.NO_GRADIENT: (),
    kinds.ZERO_GRADIENT: (),
    kinds.NOT_IN_OPTIMIZER: (),
    kinds.DIVERGING: (),
}
"""What is not reported after an alert of each kind. All of these also explain "not learning"."""


class Checks:
    """The checks of one watch. `max_alerts` is for each kind, so that spikes cannot hide a stall.

    An error inside a check becomes a blind spot, so that it does not end the user's run.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._checks: list[Check] = []
        self._by_event: dict[Event, list[Check]] = {event: [] for event in Event}
        self._limits: dict[Any, dict[Check, Limits]] = defaultdict(dict)
        self._explained: set[str] = set()
        for kind in CHECKS:
            if (check := kind(run.options)).is_wanted:
                self.add(check)

    def add(self, check: Check) -> None:
        self._checks.append(check)
        for event in check.events:
            self._by_event[event].append(check)

    def watched_kinds(self) -> list[str]:
        applying = (check for check in self._checks if check.applies(self._run.inventory))
        options = self._run.options
        found = (kind for check in applying for kind in check.kinds if options.max_alerts)
        return [kind for kind in found if not options.ignored.covers(kind)]

    def forget_limits(self) -> None:
        """A new optimizer may begin a new trial, which need not share the last one's mistake."""
        self._limits.clear()
        self._explained.clear()

    def look(self, view: View) -> Limits:
        """Show an event to the checks that it concerns. After an update, return its new limits."""
        is_update = view.event is Event.UPDATE
        limits = self._limits[view.watched] if is_update else {}
        # This is `Measures.within`, without a Python frame for each check.
        levels = is_update and view.measures.is_ordinary and view.measures.levels
        for check in self._by_event[view.event]:
            is_within = check in limits and levels and all(map(le, levels, limits[check]))
            if is_within and not (check.reads_timeline and view.timeline):
                continue
            alerts: list[Alert] = []
            try:
                limits[check] = Limits()
                alerts += check.look(view)
                if is_update:
                    limits[check] = check.limits(view)
            except Exception as error:
                self._run.notices.report_blind_spot(
                    "failed check", f"A check for alerts has failed: {describe_failure(error)}"
                )
            for alert in alerts:
                if alert is view.veto or alert.kind not in self._explained:
                    self._report(
                        alert, is_raised=alert is view.veto and bool(view.obstacle_to_dropping)
                    )
        own = Limits(due=0) if view.watched in self._run.timelines else Limits()
        return Limits._make(map(min, zip(own, *limits.values(), Limits(), strict=True)))

    def _report(self, alert: Alert, is_raised: bool) -> None:
        run, limit = self._run, self._run.options.max_alerts
        if not limit or run.options.ignored.covers(alert.kind, next(iter(alert.names), None)):
            if is_raised:  # It ends the run, so the closing line must count it.
                run.tally.alerts[alert.kind] += 1
            return
        if isinstance(alert, Note):
            run.tally.notes[alert.kind] += 1
            run.log.notes += [alert] * (run.tally.notes[alert.kind] <= limit)
            return
        run.tally.alerts[alert.kind] += 1
        if alert.kind in _CONSEQUENCES:
            self._explained |= {*_CONSEQUENCES[alert.kind], kinds.NOT_LEARNING}
        if alert.kind in kinds.OF_ONE_RANK and run.meeting is not None:
            board = run.meeting.board  # The first rank takes its tally from there.
            board.count(alert.kind, int(board.count(f"{alert.kind}/{alert.step}", 1) == 1))
        if not run.log.has_room_for(alert.kind, alert.severity, limit):
            return
        run.log.alerts.append(alert)
        if not is_raised:
            last = "\n  max_alerts is reached, so only graver alerts of this kind will be reported."
            run.notices.warn(
                f"{alert.kind}/{alert.step}/{alert.names[:1]}",
                f"{alert}{last if run.tally.alerts[alert.kind] == limit else ''}",
                (alert.file, alert.line) if alert.file and alert.line else NO_LINE,
            )
