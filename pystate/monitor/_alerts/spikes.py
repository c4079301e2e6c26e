"""What is done about a spike: it is explained and saved, and its update may be stopped."""

from dataclasses import dataclass, field, replace

from pystate.monitor._alerts.alert import NOT_REPRODUCIBLE, SPIKE, Alert, AlertLog, SpikeError
from pystate.monitor._alerts.reproducibility import describe_other_gradient
from pystate.monitor._alerts.reruns import Reruns
from pystate.monitor._alerts.snapshots import Snapshots
from pystate.monitor._alerts.spike_causes import (
    RankFinding,
    describe_cause,
    layers_of_the_rise,
    look_into_spike,
)
from pystate.monitor._alerts.spike_rule import Outlier, SpikeDetector
from pystate.monitor._incidents.response import OnSpike, Response
from pystate.monitor._live.curves import Track
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.ranks import PollRequest, RankGroup
from pystate.monitor._replay.result import describe_failure

_ON_ANOTHER_RANK = "It has arisen on another rank, which says more."
_OUTSIDE = (
    "The model's own calls give a gradient norm of only {:.3g}, so a term of the loss that does "
    "not come from them has made it. Look at penalties, and at their weights."
)
_RECURRING = (
    "Spikes keep coming: {} in {} updates. If they are of rare but sound data, or of a periodic "
    'event, the run may be healthy{}. Then pass on_spike="ignore".'
)
_RECURRING_AT = 8


@dataclass
class Spikes:
    on_spike: OnSpike
    log: AlertLog
    reruns: Reruns
    snapshots: Snapshots
    response: Response
    _detectors: dict[WatchedOptimizer, SpikeDetector] = field(default_factory=dict)
    _count: int = 0
    _explained: int = 0
    _has_warned: bool = False

    @property
    def stops_updates(self) -> bool:
        return self.on_spike in ("skip", "raise")

    def restart(self) -> None:
        for detector in self._detectors.values():
            detector.restart()

    def judge(self, track: Track, scale: float, ranks: RankGroup | None) -> bool:
        """Of the update that has just been added. Returns whether it has been dropped."""
        watched, levels = track.watched, track.levels[-1]
        if self.on_spike == "ignore":
            return False
        if watched not in self._detectors:
            # With a limit on the skips, it is the user who decides about a lasting change.
            is_limited = self.on_spike == "skip" and self.response.max_skips is not None
            self._detectors[watched] = SpikeDetector(accepts_new_levels=not is_limited)
        detector = self._detectors[watched]
        outliers = detector.judge(levels)
        may_drop = self.on_spike == "skip" and self.response.may_drop(watched)
        raises = self.stops_updates and not may_drop
        alert = Alert(
            SPIKE, levels.step, [], _describe_leaps(outliers) if outliers else _ON_ANOTHER_RANK
        )
        is_spike = bool(outliers)
        if ranks is not None and ranks.may_join:
            if self.stops_updates:
                own = PollRequest.FATAL_SPIKE if raises else PollRequest.SPIKE
                is_spike = ranks.poll(own if outliers else PollRequest.NONE) is not PollRequest.NONE
            ranks = None
        if not is_spike:
            return False
        # The ranks explain it together, so they must not go by a log that one has filled alone.
        if outliers and (raises or (detector.begins_episode and self._explained < self.log.most)):
            self._explained += 1
            alert, doubt = self._explain(alert, track, detector, outliers, scale, ranks)
            if self.on_spike == "skip":
                action = "The update was dropped." if may_drop else self.response.describe_limit()
                alert = replace(alert, message=f"{alert.message} {action}")
            self.log.add(alert, warns=not raises)
            if doubt is not None:
                self.log.add(doubt)
        self._count += 1 if detector.begins_episode or may_drop else 0
        if self._count >= _RECURRING_AT and not (self._has_warned or raises):
            self._has_warned = True
            harm = ", and the model never learns what is dropped" if may_drop else ""
            self.log.notices.warn("spikes", _RECURRING.format(self._count, track.count, harm))
        if raises:
            watched.abandon_step()
            raise SpikeError(alert)
        if may_drop:
            self.response.drop_step(watched, self.reruns.observer.calls.first_buffers)
        return may_drop

    def raise_for_another_rank(self, step: int) -> None:
        raise SpikeError(Alert(SPIKE, step, [], _ON_ANOTHER_RANK))

    def _explain(
        self,
        alert: Alert,
        track: Track,
        detector: SpikeDetector,
        outliers: list[Outlier],
        scale: float,
        ranks: RankGroup | None,
    ) -> tuple[Alert, Alert | None]:
        """All ranks come here. The second alert says that the spike does not repeat."""
        watched, saved, batch, layers = track.watched, [], None, []
        try:
            layers, calls = layers_of_the_rise(track), self.reruns.calls()
            names, saved = watched.names_of(watched.parameters()), calls.of_model
            previous = [] if detector.in_a_row > 1 else self.reruns.previous_calls()
            own, batch = look_into_spike(self.reruns, calls, previous, outliers, names, scale)
        except Exception as error:  # The other ranks are waiting, and the run may be healthy.
            own = RankFinding(obstacle=describe_failure(error))
        if (loss := self.reruns.observer.losses.last_taken) is not None:
            own.loss = float(loss)
        findings = [own] if ranks is None else ranks.share(own)
        worst = max(findings, key=lambda one: (one.other_result is not None, one.norm, one.loss))
        names = [name for name, _ in layers]
        cause, are_rows_to_blame = describe_cause(worst, track, ranks is not None)
        doubt = _doubt_of_forward(worst, alert.step, names, ranks is not None)
        # The mean of the ranks' gradients is no larger than the largest of them.
        replayed, outlier = max(one.repeatable_norm for one in findings), outliers[-1]
        if doubt is None and outlier.label != "loss" and replayed <= outlier.limit:
            are_rows_to_blame = False
            if ranks is None and self.reruns.layouts.find().ranks is not None:
                cause = _ON_ANOTHER_RANK
            elif outliers[1:]:  # A faulty backward would have left the loss as it was.
                cause = _OUTSIDE.format(replayed)
            else:
                message = describe_other_gradient(outlier.value, replayed)
                doubt = Alert(NOT_REPRODUCIBLE, alert.step, names, message)
        if doubt is not None:
            cause, are_rows_to_blame = "A replay does not give the same result.", False
        shares = ", ".join(f"{name} ({share:.0%})" for name, share in layers[:3])
        rise = f" The gradient has risen most in {shares}." if shares else ""
        rows = worst.rows if are_rows_to_blame else None
        alert = Alert(
            SPIKE, alert.step, names, f"{alert.message} {cause}{rise}", rows, None, worst.rank
        )
        if self._explained <= self.log.most:
            alert = self.snapshots.save_spike(alert, saved, batch, worst.healthy_row, ranks)
        return alert, doubt and replace(doubt, path=alert.path)


def _describe_leaps(outliers: list[Outlier]) -> str:
    parts = [
        f"{one.label} has leapt from about {one.usual:.3g} to {one.value:.3g}" for one in outliers
    ]
    return f"The {', and the '.join(parts)}."


def _doubt_of_forward(
    worst: RankFinding, step: int, layers: list[str], has_ranks: bool
) -> Alert | None:
    if worst.other_result is None:
        return None
    module, message = worst.other_result
    message = f"On rank {worst.rank}: {message}" if has_ranks else message
    return Alert(NOT_REPRODUCIBLE, step, [module] if module else layers, message, rank=worst.rank)
