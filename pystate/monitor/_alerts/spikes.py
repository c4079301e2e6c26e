"""Responds to a spike: explains it, saves it, and drops the update or raises if asked to."""

from dataclasses import dataclass, field, replace

from pystate._common.text import module_label
from pystate.monitor._alerts.alert import NOT_REPRODUCIBLE, SPIKE, Alert, AlertLog, SpikeError
from pystate.monitor._alerts.reproducibility import describe_gradient_mismatch
from pystate.monitor._alerts.reruns import Reruns
from pystate.monitor._alerts.snapshots import Snapshots
from pystate.monitor._alerts.spike_causes import (
    RankFinding,
    describe_cause,
    investigate_spike,
    layers_with_largest_rise,
)
from pystate.monitor._alerts.spike_rule import Outlier, SpikeDetector
from pystate.monitor._incidents.response import OnSpike, Response
from pystate.monitor._live.curves import Track
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.ranks import PollRequest, RankGroup
from pystate.monitor._replay.result import describe_failure

_ON_ANOTHER_RANK = "The spike originated on another rank. See that rank's alert for details."
_OUTSIDE_THE_MODEL = (
    "The model's own calls give a gradient norm of only {:.3g}, so a term of the loss that does "
    "not come from them caused the spike. Look at penalty terms and their coefficients."
)
_RECURRING = (
    "Spikes keep coming: {} in {} updates. If they come from rare but valid data, or from a "
    'periodic event, the run may be healthy{}. Then pass on_spike="ignore".'
)
_RECURRING_AT = 8  # After this many spikes, a warning says that they may be harmless.


@dataclass
class Spikes:
    """Checks each update for a spike, and applies `on_spike`."""

    on_spike: OnSpike
    log: AlertLog
    reruns: Reruns
    snapshots: Snapshots
    response: Response
    _detectors: dict[WatchedOptimizer, SpikeDetector] = field(default_factory=dict)
    _count: int = 0
    _explained_count: int = 0
    _has_warned: bool = False

    @property
    def stops_updates(self) -> bool:
        return self.on_spike in ("skip", "raise")

    def restart(self) -> None:
        """Forget the normal ranges, as after an optimizer's state is loaded."""
        for detector in self._detectors.values():
            detector.restart()

    def judge(self, track: Track, scale: float, ranks: RankGroup | None) -> bool:
        """Check the latest update in `track` for a spike. Return whether it was dropped."""
        watched, levels = track.watched, track.levels[-1]
        if self.on_spike == "ignore":
            return False
        if watched not in self._detectors:
            # With max_skips, a lasting rise raises an error, so that the user decides about it.
            is_limited = self.on_spike == "skip" and self.response.max_skips is not None
            self._detectors[watched] = SpikeDetector(accepts_new_levels=not is_limited)
        detector = self._detectors[watched]
        outliers = detector.judge(levels)
        may_drop = self.on_spike == "skip" and self.response.may_drop(watched)
        raises = self.stops_updates and not may_drop
        alert = Alert(
            SPIKE, levels.step, [], _describe_outliers(outliers) if outliers else _ON_ANOTHER_RANK
        )
        is_spike = bool(outliers)
        if ranks is not None and ranks.may_join:
            if self.stops_updates:
                request = PollRequest.FATAL_SPIKE if raises else PollRequest.SPIKE
                highest = ranks.poll(request if outliers else PollRequest.NONE)
                is_spike = highest is not PollRequest.NONE
            ranks = None
        if not is_spike:
            return False
        # The ranks explain a spike together, so they must all take the same branch. That rules out
        # `log.has_room`, because one rank's log may hold alerts that the others lack.
        may_explain = self._explained_count < self.log.max_per_kind
        if outliers and (raises or (detector.begins_episode and may_explain)):
            self._explained_count += 1
            alert, mismatch_alert = self._explain(alert, track, detector, outliers, scale, ranks)
            if self.on_spike == "skip":
                action = "The update was dropped." if may_drop else self.response.describe_limit()
                alert = replace(alert, message=f"{alert.message} {action}")
            self.log.add(alert, warns=not raises)
            if mismatch_alert is not None:
                self.log.add(mismatch_alert)
        if detector.begins_episode or may_drop:
            self._count += 1
        if self._count >= _RECURRING_AT and not (self._has_warned or raises):
            self._has_warned = True
            side_effect = ", and the model never learns what is dropped" if may_drop else ""
            self.log.notices.warn(
                "spikes", _RECURRING.format(self._count, track.count, side_effect)
            )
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
        """Find the spike's cause and save the step. All of `ranks` must call this.

        Return the full alert, and a "not reproducible" alert if a replay does not repeat the spike.
        """
        watched = track.watched
        layers = []
        calls_to_save = []
        batch = None
        try:
            layers = layers_with_largest_rise(track)
            calls = self.reruns.calls()
            names = watched.names_of(watched.parameters())
            calls_to_save = calls.model_calls
            previous = [] if detector.consecutive_spikes > 1 else self.reruns.previous_calls()
            own_finding, batch = investigate_spike(
                self.reruns, calls, previous, outliers, names, scale
            )
        except Exception as error:  # The other ranks are waiting, and the run may be healthy.
            own_finding = RankFinding(obstacle=describe_failure(error))
        if (loss := self.reruns.observer.losses.last_taken) is not None:
            own_finding.loss = float(loss)
        findings = [own_finding] if ranks is None else ranks.share(own_finding)
        worst = max(
            findings,
            key=lambda finding: (finding.output_mismatch is not None, finding.norm, finding.loss),
        )
        names = [name for name, _ in layers]
        cause, are_rows_to_blame = describe_cause(worst, track, ranks is not None)
        mismatch_alert = _output_mismatch_alert(worst, alert.step, names, ranks is not None)
        # The mean of the ranks' gradients is no larger than the largest of them.
        replayed_norm = max(finding.repeatable_norm for finding in findings)
        outlier = outliers[-1]
        if mismatch_alert is None and outlier.label != "loss" and replayed_norm <= outlier.limit:
            are_rows_to_blame = False
            if ranks is None and self.reruns.layouts.find().ranks is not None:
                cause = _ON_ANOTHER_RANK
            elif len(outliers) > 1:  # The loss spiked too, which a faulty backward cannot cause.
                cause = _OUTSIDE_THE_MODEL.format(replayed_norm)
            else:
                message = describe_gradient_mismatch(outlier.value, replayed_norm)
                mismatch_alert = Alert(NOT_REPRODUCIBLE, alert.step, names, message)
        if mismatch_alert is not None:
            cause = "A replay does not give the same result."
            are_rows_to_blame = False
        shares = ", ".join(f"{share:.0%} in {module_label(name)}" for name, share in layers[:3])
        rise = f" The rise of the gradient is {shares}." if shares else ""
        rows = worst.rows if are_rows_to_blame else None
        message = f"{alert.message} {cause}{rise}"
        alert = Alert(SPIKE, alert.step, names, message, rows, rank=worst.rank)
        if self._explained_count <= self.log.max_per_kind:
            alert = self.snapshots.save_spike(alert, calls_to_save, batch, worst.healthy_row, ranks)
        if mismatch_alert is not None:
            mismatch_alert = replace(mismatch_alert, path=alert.path)
        return alert, mismatch_alert


def _describe_outliers(outliers: list[Outlier]) -> str:
    parts = [
        f"{outlier.label} jumped from about {outlier.usual:.3g} to {outlier.value:.3g}"
        for outlier in outliers
    ]
    return f"The {', and the '.join(parts)}."


def _output_mismatch_alert(
    worst: RankFinding, step: int, layers: list[str], has_ranks: bool
) -> Alert | None:
    if worst.output_mismatch is None:
        return None
    module, message = worst.output_mismatch
    message = f"On rank {worst.rank}: {message}" if has_ranks else message
    return Alert(NOT_REPRODUCIBLE, step, [module] if module else layers, message, rank=worst.rank)
