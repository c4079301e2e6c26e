"""Schedules the checks for alerts.

An error inside a check becomes a warning, so that it does not end the user's run. The checks for
replicas and spikes make collectives, which no rank may leave on its own. So they are not guarded
here as a whole, but guard their own work on tensors.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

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
    describe_gradient_mismatch,
    describe_output_mismatch,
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
from pystate.monitor._stacks.layout import StackLayout

_FIRST_WEIGHT_CHECK, _WEIGHT_CHECK_PERIOD = 16, 128


@dataclass
class Alerter:
    """Owns the checks of one watch, and runs each of them when it is due."""

    optimizers: list[WatchedOptimizer]
    log: AlertLog
    spikes: Spikes
    reruns: Reruns
    history: History
    notices: Notices
    _update_counts: Counter[WatchedOptimizer] = field(default_factory=Counter)
    _stalls: dict[WatchedOptimizer, stalls.Stalls] = field(default_factory=dict)
    _lost_updates: dict[WatchedOptimizer, LostUpdates] = field(default_factory=dict)

    def __post_init__(self) -> None:
        model_index = self.reruns.model_index
        self._state_check = StateCheck(model_index)
        self._replicas = Replicas(model_index, self.notices)
        self._unoptimized = UnoptimizedParameters(model_index, self.optimizers)
        self._is_enabled = self.log.max_per_kind > 0
        model_calls = self.reruns.observer.model_calls
        model_calls.keeps_inner = self._is_enabled and bool(self.optimizers)
        explains_spikes = self._is_enabled and self.spikes.on_spike != "ignore"
        model_calls.keeps_previous = explains_spikes and len(self.optimizers) == 1

    def watched_kinds(self) -> list[str]:
        """Return the kinds of alert that can be detected with these optimizers and this stack."""
        layout = self.reruns.layouts.find()
        optimizers = self.optimizers
        by_parameter = bool(optimizers) and all(
            watched.has_gradients_by_parameter for watched in optimizers
        )
        has_norms = any(watched.has_gradient_norm for watched in optimizers)
        may_join = layout.ranks is not None and layout.ranks.may_join
        is_repeatable = not (layout.shards_weights or self.reruns.is_compiled)
        applies = dict.fromkeys(KINDS, by_parameter) | {
            SPIKE: self.spikes.on_spike != "ignore" and has_norms,
            BAD_STATE: all(watched.shows_state for watched in optimizers),
            REPLICAS_DIFFER: has_norms and not may_join,
            NOT_REPRODUCIBLE: has_norms and is_repeatable,
        }
        return [kind for kind in KINDS if applies[kind] and self._is_enabled]

    def after_load(self, step: int, optimizers: list[WatchedOptimizer], *, model: bool) -> None:
        """Check the state of `optimizers`, and the model's buffers if `model` is true."""
        self._report(self._state_check.check(step, optimizers, model))

    def digest_of_replicas(self, layout: StackLayout) -> Tensor | None:
        may_join = layout.ranks is None or layout.ranks.may_join
        return self._replicas.start_digest(layout) if self._is_enabled and not may_join else None

    def before_update(self, track: Track, verdict: Verdict, ranks: RankGroup | None) -> bool:
        """Run the checks for a step without a fault. Return whether its update was dropped."""
        watched, levels = track.watched, track.levels[-1]
        totals = verdict.totals
        assert totals is not None
        if totals.counts.updating < totals.counts.ranks:
            return False  # Another rank's scaler skipped the step, so that rank is not here.
        if totals.counts.reloaded:
            self.spikes.restart()
        all_ranks_sample = totals.counts.sampling == totals.counts.ranks
        if self._is_enabled and ranks is not None and not ranks.may_join and all_ranks_sample:
            layout = self.reruns.layouts.find()
            agree = totals.do_digests_agree
            for alert in self._replicas.compare(levels.step, levels.rate, layout, ranks, agree):
                self.log.add(alert)
        if self._is_enabled and watched.has_gradients_by_parameter:
            self._check_for_stalls(track, verdict)
        return self.spikes.judge(track, verdict.scaling.scale, ranks)

    def after_clean_replay(self, incident: Incident, verdict: Verdict, is_alone: bool) -> None:
        """Check for a "not reproducible" alert after a replay failed to reproduce a NaN."""
        self._report(self._check_reproducibility(incident, verdict, is_alone))

    def finish(self, step: int) -> None:
        """Report the pending findings at the end of the run."""
        for stall_check in self._stalls.values():
            self._report(stall_check.report(step, is_last=True))
        if self._update_counts:
            self._report(self._unoptimized.check(step, is_last=True))

    def _check_for_stalls(self, track: Track, verdict: Verdict) -> None:
        watched, step = track.watched, track.levels[-1].step
        completed = self._update_counts[watched]
        self._update_counts[watched] += 1
        if not completed:
            self._stalls[watched] = stalls.Stalls(track, self.reruns, self.history)
            self._lost_updates[watched] = LostUpdates(watched)
        is_due = (completed + 1) % stalls.PERIOD == 0
        if is_due and verdict.totals and any(map(self.log.has_room, (NO_GRADIENT, ZERO_GRADIENT))):
            self._report(self._stalls[watched].check(step, verdict.totals))
        # The weights are checked after 0, 16, 32, 64 and 128 updates, and then every 128.
        if completed % _WEIGHT_CHECK_PERIOD == 0 or (
            completed >= _FIRST_WEIGHT_CHECK and completed.bit_count() == 1
        ):
            self._report(self._lost_updates[watched].check(step))
            if watched is next(iter(self._update_counts)):
                self._report(self._unoptimized.check(step))

    def _check_reproducibility(
        self, incident: Incident, verdict: Verdict, is_alone: bool
    ) -> Iterable[Alert]:
        calls = self.reruns.calls()
        first_replay = self.reruns.run(calls.recordings)
        if mismatch := describe_output_mismatch(self.reruns, calls, first_replay):
            called_module, message = mismatch
            module = incident.module or called_module
            names = [module] if module else []
            yield Alert(NOT_REPRODUCIBLE, incident.step, names, message, path=incident.path)
        elif is_alone and verdict.totals is not None:
            # These gradients were measured at the end of backward, so a NaN in them was produced
            # by backward itself and not by later code.
            live_norm = math.hypot(*verdict.totals.probes_before)
            replayed_norm = repeatable_norm(
                self.reruns, calls, first_replay, list(first_replay.norms)
            )
            if not math.isfinite(live_norm) and math.isfinite(replayed_norm):
                names = [name for target, name in incident.damage if target == "gradient"]
                message = describe_gradient_mismatch(
                    live_norm, replayed_norm / verdict.scaling.scale
                )
                yield Alert(NOT_REPRODUCIBLE, incident.step, names, message, path=incident.path)

    def _report(self, check: Iterable[Alert]) -> None:
        """Log the alerts of a check. `check` is a generator, so its errors are caught here."""
        try:
            alerts = list(check) if self._is_enabled else []
        except Exception as error:
            self.notices.report_blind_spot(
                f"A check for alerts has failed: {describe_failure(error)}"
            )
            return
        for alert in alerts:
            self.log.add(alert)
