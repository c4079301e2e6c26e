"""Decides when each check for an alert runs. None of them may end a run by an error of its own."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from pystate.monitor._alerts import stalls
from pystate.monitor._alerts.alert import (
    BAD_STATE,
    KINDS,
    NO_GRADIENT,
    NOT_REPRODUCIBLE,
    REPLICAS_DIFFER,
    SPIKE,
    ZERO_GRADIENT,
    Alert,
    AlertLog,
)
from pystate.monitor._alerts.replicas import Replicas
from pystate.monitor._alerts.reproducibility import (
    describe_other_gradient,
    describe_other_result,
    repeatable_norm,
)
from pystate.monitor._alerts.reruns import Reruns
from pystate.monitor._alerts.spikes import Spikes
from pystate.monitor._alerts.state import StateCheck
from pystate.monitor._alerts.updates import LostUpdates, UnoptimizedParameters
from pystate.monitor._incidents.incident import Incident
from pystate.monitor._live.checks import Verdict
from pystate.monitor._live.curves import Track
from pystate.monitor._live.history import History
from pystate.monitor._live.notices import Notices
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._replay.result import describe_failure

_FIRST_CHECKUP, _CHECKUP_PERIOD = 16, 128


@dataclass
class Alerter:
    optimizers: list[WatchedOptimizer]
    log: AlertLog
    spikes: Spikes
    reruns: Reruns
    history: History
    notices: Notices
    _updates: Counter[WatchedOptimizer] = field(default_factory=Counter)
    _stalls: dict[WatchedOptimizer, stalls.Stalls] = field(default_factory=dict)
    _lost: dict[WatchedOptimizer, LostUpdates] = field(default_factory=dict)

    def __post_init__(self) -> None:
        model_index = self.reruns.model_index
        self._state, self._replicas = StateCheck(model_index), Replicas(model_index)
        self._strays = UnoptimizedParameters(model_index, self.optimizers)
        self._is_on = self.log.most > 0
        model_calls = self.reruns.observer.model_calls
        model_calls.keeps_inner = self._is_on and bool(self.optimizers)
        explains_spikes = self._is_on and self.spikes.on_spike != "ignore"
        model_calls.keeps_previous = explains_spikes and len(self.optimizers) == 1

    def watched_kinds(self) -> list[str]:
        layout, optimizers = self.reruns.layouts.find(), self.optimizers
        by_parameter = bool(optimizers) and all(x.has_gradients_by_parameter for x in optimizers)
        has_norms = any(one.has_gradient_norm for one in optimizers)
        may_join = layout.ranks is not None and layout.ranks.may_join
        is_repeatable = not (layout.shards_weights or self.reruns.is_compiled)
        applies = dict.fromkeys(KINDS, by_parameter) | {
            SPIKE: self.spikes.on_spike != "ignore" and has_norms,
            BAD_STATE: all(one.shows_state for one in optimizers),
            REPLICAS_DIFFER: has_norms and not may_join,
            NOT_REPRODUCIBLE: has_norms and is_repeatable,
        }
        return [kind for kind in KINDS if applies[kind] and self._is_on]

    def after_load(self, step: int, optimizers: list[WatchedOptimizer], *, model: bool) -> None:
        self._report(self._state.look(step, optimizers, model))

    def before_update(self, track: Track, verdict: Verdict, ranks: RankGroup | None) -> bool:
        """For a step without a fault. Returns whether it has been dropped."""
        watched, levels, totals = track.watched, track.levels[-1], verdict.totals
        assert totals is not None
        if totals.counts.updating < totals.counts.ranks:
            return False  # Another rank's scaler has skipped, and that rank does not come here.
        if totals.counts.reloaded:
            self.spikes.restart()
        all_sample = totals.counts.sampling == totals.counts.ranks
        if self._is_on and ranks is not None and not ranks.may_join and all_sample:
            layout = self.reruns.layouts.find()
            for alert in self._replicas.compare(levels.step, levels.rate, layout, ranks):
                self.log.add(alert)
        if self._is_on and watched.has_gradients_by_parameter:
            self._look_for_stalls(track, verdict)
        return self.spikes.judge(track, verdict.scaling.scale, ranks)

    def after_clean_replay(self, incident: Incident, verdict: Verdict, is_alone: bool) -> None:
        """A NaN has not come again."""
        self._report(self._find_other_result(incident, verdict, is_alone))

    def finish(self, step: int) -> None:
        for one in self._stalls.values():
            self._report(one.report(step, is_last=True))
        if self._updates:
            self._report(self._strays.look(step, is_last=True))

    def _look_for_stalls(self, track: Track, verdict: Verdict) -> None:
        watched, step = track.watched, track.levels[-1].step
        done = self._updates[watched]
        self._updates[watched] += 1
        if not done:
            self._stalls[watched] = stalls.Stalls(track, self.reruns, self.history)
            self._lost[watched] = LostUpdates(watched)
        is_due = (done + 1) % stalls.PERIOD == 0
        if is_due and verdict.totals and any(map(self.log.has_room, (NO_GRADIENT, ZERO_GRADIENT))):
            self._report(self._stalls[watched].look(step, verdict.totals))
        # Checkups are after 0, 16, 32, 64 and 128 updates, and then after every 128.
        if done % _CHECKUP_PERIOD == 0 or (done >= _FIRST_CHECKUP and done.bit_count() == 1):
            self._report(self._lost[watched].look(step))
            if watched is next(iter(self._updates)):
                self._report(self._strays.look(step))

    def _find_other_result(
        self, incident: Incident, verdict: Verdict, is_alone: bool
    ) -> Iterable[Alert]:
        calls = self.reruns.calls()
        first = self.reruns.run(calls.recordings)
        if found := describe_other_result(self.reruns, calls, first):
            names = list(filter(None, [incident.module or found[0]]))
            yield Alert(NOT_REPRODUCIBLE, incident.step, names, found[1], path=incident.path)
        elif is_alone and verdict.totals is not None:
            # The probes show that backward itself has made the NaN, and no code after it.
            live = math.hypot(*verdict.totals.probes_before)
            replayed = repeatable_norm(self.reruns, calls, first, list(first.norms))
            if not math.isfinite(live) and math.isfinite(replayed):
                names = [name for target, name in incident.damage if target == "gradient"]
                message = describe_other_gradient(live, replayed / verdict.scaling.scale)
                yield Alert(NOT_REPRODUCIBLE, incident.step, names, message, path=incident.path)

    def _report(self, check: Iterable[Alert]) -> None:
        """`check` is a generator, so it runs here."""
        try:
            alerts = list(check) if self._is_on else []
        except Exception as error:
            self.notices.admit(f"A check for alerts has failed: {describe_failure(error)}")
            return
        for alert in alerts:
            self.log.add(alert)
