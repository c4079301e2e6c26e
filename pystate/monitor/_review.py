"""Decides, together with the other ranks, whether a step is healthy, and acts on a fault."""

from torch import nn

from pystate._common import torch_internals
from pystate._common.distributed import own_rank
from pystate._common.lines import NO_LINE, Line
from pystate.monitor._alerts.alert import AlertLog
from pystate.monitor._alerts.alerter import Alerter
from pystate.monitor._alerts.reruns import Reruns
from pystate.monitor._alerts.snapshots import Snapshots
from pystate.monitor._alerts.spikes import Spikes
from pystate.monitor._faults import Faults, StepFault
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._incidents.response import Response
from pystate.monitor._live.checks import Checks, StepFacts, Verdict
from pystate.monitor._live.compiled import probe
from pystate.monitor._live.damage import Damage
from pystate.monitor._live.history import History
from pystate.monitor._live.notices import Notices
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.progress import Progress
from pystate.monitor._live.ranks import PollRequest, RankGroup
from pystate.monitor._live.sampling import STEPS_AFTER_TROUBLE, Sampler
from pystate.monitor._live.step_scans import Readings, StepRanges
from pystate.monitor._live.totals import NonFiniteFlag
from pystate.monitor._live.trends import Trends
from pystate.monitor._live.update_meter import UpdateMeter
from pystate.monitor._options import Options
from pystate.monitor._stacks.layout import LayoutFinder, StackLayout
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape

UNKNOWN_RANKS = (
    "This process is one of several ranks, but no wrapper shows which of them train this model. A "
    "fault would stop or skip this rank alone, and replicas would diverge. Pass group= (a process "
    'group, or "world"), or group="alone" if each rank has a model of its own.'
)
_STEPS_IN_BACKWARD = (
    "An optimizer steps inside backward, so other updates of a step have been applied before a "
    'fault is found. It then raises, also with on_fault="skip".'
)
_ALREADY_APPLIED = (
    "The step function had made its update by the time it returned this loss. To have the update "
    "stopped, pass the loss to check() before it."
)


class Reviewer:
    """Runs the checks at the end of each step, and then handles its fault or looks for alerts."""

    def __init__(
        self,
        investigator: Investigator,
        observer: Observer,
        checks: Checks,
        update_meter: UpdateMeter,
        optimizers: list[WatchedOptimizer],
        options: Options,
    ) -> None:
        self.step = self._updates = 0
        self.history = History(options.history)
        self.notices = Notices()
        self.loss_line: Line = NO_LINE
        self.has_seen_loss: bool | None = None
        """Whether a loss was seen in the latest update. It is None before the first update."""
        self.layouts = LayoutFinder(
            investigator.model_index, observer.index.wrappers, options.group
        )
        self.response = Response(options.on_fault, options.max_skips, investigator)
        self._model_index = investigator.model_index
        self._observer = observer
        self._checks = checks
        self._optimizers = optimizers
        self._options = options
        self._sampler = Sampler(options.ranges_every, len(optimizers))
        self._trends = Trends(self._sampler, self.notices)
        self._progress = Progress(checks.baseline.latest_weights)
        self.faults = Faults(
            investigator,
            observer,
            checks,
            self.history,
            self._progress,
            update_meter.curves,
            self.layouts,
            options,
        )
        self.update_meter = update_meter
        self._reruns = Reruns(self._model_index, observer, self.layouts)
        self.snapshots = Snapshots(investigator, self._reruns, self.history, update_meter.curves)
        log = AlertLog(options.max_alerts, self.notices, update_meter.curves)
        spikes = Spikes(options.on_spike, log, self._reruns, self.snapshots, self.response)
        self.alerter = Alerter(optimizers, log, spikes, self._reruns, self.history, self.notices)
        self._has_stepped = False  # An optimizer has stepped since the scaler's last update.
        # The review before an update leaves these four for `after_update`.
        self._scaler_skips = False
        self._applies_a_fault = False
        self._all_ranks_scan = False
        self._poll_request = PollRequest.NONE
        # Damage that was found when the other ranks expected no poll. It waits for the next poll.
        self._unreported_damage: list[Damage] = []

    @property
    def tape(self) -> LiveTape | None:
        return self._reruns.tape

    @tape.setter
    def tape(self, value: LiveTape | None) -> None:
        self._reruns.tape = value

    @property
    def is_probed(self) -> bool:
        return bool(self._options.probe_every and self.step % self._options.probe_every == 0)

    @property
    def is_sampled(self) -> bool:
        return self._sampler.is_due(self.step) or self.is_probed

    def ranks(self) -> RankGroup | None:
        """The ranks that must agree on each step. It is None in inference, or for a lone rank."""
        return self.layouts.find().ranks if self._optimizers else None

    def after_load(self, loaded: object) -> None:
        """Forget what `load_state_dict` has made stale. `loaded` is the model or an optimizer."""
        self._sampler.request(self.step)
        self._checks.huge_moment_advice = None
        self._progress.restart(self._checks.baseline.latest_weights)
        for watched in self._optimizers:
            watched.proof.forget()
        reloaded = [
            watched
            for watched in self._optimizers
            if any(part is loaded for part in watched.parts())
        ]
        if reloaded:
            self.update_meter.was_reloaded = True
        else:
            self.update_meter.curves.record_weights_load(self.step)
        self.alerter.after_load(self.step, reloaded, model=not reloaded)

    def finish(self) -> None:
        """Give the warnings that are due only at the end of a run."""
        self.alerter.finish(self.step)
        ranks = self.ranks()
        dropped = self.response.dropped
        is_reporting_rank = ranks is None or ranks.may_join or ranks.is_first
        if dropped and is_reporting_rank and self.response.max_skips is None:
            self.notices.warn(
                "dropped",
                f"watch has dropped {dropped} of {self._updates} updates. To end a "
                "run that keeps dropping them, give it max_skips.",
            )

    def before_call(self, module: nn.Module | None) -> None:
        """Review the previous step if it fired no optimizer hook.

        That happens when the scaler skips a step, or the user abandons it. One rank may abandon a
        step by itself, so with several ranks such a step is left for the next update's review.
        """
        observer = self._observer
        checks = self._checks
        has_updated = checks.scaler_has_updated()
        if self.ranks() is None:
            is_cleared = observer.calls.saw_backward and not any(
                watched.has_any_gradient() for watched in self._optimizers
            )
            is_over = observer.step_is_open and bool(observer.calls) and (has_updated or is_cleared)
        else:
            is_over = has_updated and not self._has_stepped
            if is_over and not self.layouts.find().is_called_by_all(module):
                return
        if has_updated:
            checks.record_scaler_round()
            self._has_stepped = False
        if is_over:
            self.review(skipped=checks.scaler is not None)

    def review(
        self,
        watched: WatchedOptimizer | None = None,
        *,
        skipped: bool = False,
        replays_last_step: bool = False,
        is_last: bool = False,
        is_repeat: bool = False,
    ) -> None:
        """Check all that has happened since the last review, and act on the result.

        `watched` is the optimizer that is about to step, if any. Every rank must call this, except
        for the review at `close`, which sets `is_last`. With `replays_last_step`, the calls from
        before the last review are replayed if there have been none since. `is_repeat` says that
        the optimizer has called its closure again within one update.
        """
        observer = self._observer
        self._probe()
        has_call = observer.saw_module or (replays_last_step and bool(observer.calls))
        if watched is not None and not has_call:
            observer.index.search_for_wrappers()
        if not (observer.step_is_open or replays_last_step):
            observer.clear_calls()
        is_sampled = self.is_sampled
        layout = self.layouts.find(renew=is_sampled and bool(self._optimizers))
        ranks = layout.ranks if self._optimizers and not is_last else None
        facts = StepFacts(
            scope=observer.step_scope(),
            buffers_at_start=observer.calls.first_buffers if observer.step_is_open else None,
            sampled=is_sampled,
            skipped=skipped,
            has_calls=bool(observer.calls),
            is_last=is_last,
            ranks=ranks,
            is_suspect=bool(self._unreported_damage),
        )
        try:
            if self._optimizers:
                shares = 1.0 if watched is None else layout.gradient_shares(watched)
                is_compared = is_sampled and watched is not None and ranks is not None
                digest = self.alerter.digest_of_replicas(layout) if is_compared else None
                facts.contribution = self.update_meter.contribution(
                    watched, is_sampled, shares, digest
                )
            if watched is not None:
                self._report_blind_spots(watched, layout)
            verdict = self._checks.before_update(watched, facts)
            is_late = watched is None and replays_last_step
            self._conclude(watched, verdict, ranks, is_repeat, is_late)
        finally:
            # One backward may serve several optimizers, and a step function may have more to do.
            is_shared = watched is not None and len(self._optimizers) > 1
            observer.finish_step(keep_calls=is_shared or observer.running is not None)
            if self.tape is not None:
                self.tape.end_step(is_update=watched is not None)

    def after_update(self, watched: WatchedOptimizer) -> None:
        """Count the step, and check the weights and the state that the update has written."""
        if self.response.dropped:
            watched.return_gradients()
        sampled = watched.wants_scan
        layout = self.layouts.find()
        # A shard is seen by one rank only. Replicas see the same, unless one has loaded bad state.
        may_differ = watched.splits_state or layout.splits_updates or self._all_ranks_scan
        ranks = layout.ranks if may_differ and not self._applies_a_fault else None
        is_poll_due = ranks is not None and self._poll_request is not PollRequest.NONE
        # A rank that waits in Join answers only polls.
        flag = NonFiniteFlag(ranks) if ranks and is_poll_due and not ranks.may_join else None
        damage, name = self._checks.after_update(watched, self._scaler_skips, flag)
        step = self.step
        if not self._scaler_skips:
            self.step += 1
        if self._applies_a_fault:
            return
        if ranks is not None and not is_poll_due:
            self._unreported_damage += damage
            return
        request = PollRequest.UPDATE_FAULT if damage else PollRequest.NONE
        if ranks is not None and (flag is None or flag.is_raised):
            request = ranks.poll(request)
        if request is PollRequest.UPDATE_FAULT:
            self._handle_update_fault(step, watched, damage, name, sampled, ranks)

    def follow(self, request: PollRequest) -> None:
        """Match the collectives that follow a poll, on a rank that is out of inputs under Join."""
        if (ranks := self.ranks()) is None:
            return
        if request is PollRequest.SUSPICION and ranks.flag(False):
            readings = Readings(StepRanges(self.step))
            self._handle_fault(None, StepFault(self.step, [], readings, [], None), None, ranks)
        elif request is PollRequest.UPDATE_FAULT:
            self._handle_update_fault(self.step, self._optimizers[0], [], None, False, ranks)
        elif request is PollRequest.FATAL_SPIKE:
            self.alerter.spikes.raise_for_another_rank(self.step)

    def _report_blind_spots(self, watched: WatchedOptimizer, layout: StackLayout) -> None:
        if layout.lacks_ranks:
            self.notices.report_blind_spot(UNKNOWN_RANKS)
        if torch_internals.current_graph_task_id() != -1 and watched.can_stop_update:
            watched.can_stop_update = False
            self.notices.report_blind_spot(_STEPS_IN_BACKWARD)

    def _conclude(
        self,
        watched: WatchedOptimizer | None,
        verdict: Verdict,
        ranks: RankGroup | None,
        is_repeat: bool,
        is_late: bool,
    ) -> None:
        """Record the step's measurements, and then handle its fault or look for alerts.

        `is_late` says that a step function made the update before it returned its loss.
        """
        self._scaler_skips = verdict.scaling.skips
        self._applies_a_fault = False
        self._poll_request = verdict.request
        counts = verdict.totals and verdict.totals.counts
        self._all_ranks_scan = bool(counts and counts.sampling and counts.updating == counts.ranks)
        loss_line, self.loss_line = self.loss_line, NO_LINE
        sample = self.history.add(self.step, verdict.readings.ranges, self._observer.saw_module)
        if watched is not None:
            self._has_stepped = True
            self.has_seen_loss = bool(verdict.readings.of("loss"))
        updating = None if self._scaler_skips or is_repeat else watched
        self._measure(updating, verdict)
        damage = [*self._unreported_damage, *verdict.damage]
        self._unreported_damage = []
        if ranks is None:
            is_fault = bool(damage)
        elif verdict.request is PollRequest.SUSPICION:
            is_fault = ranks.flag(bool(damage))
        else:  # The other ranks expect no further collective in this step.
            is_fault = False
            self._unreported_damage = damage
        if not is_fault:
            self._follow_trends(verdict, sample)
            return self._look_for_alerts(updating, verdict, ranks)
        parameters = [] if watched is None else watched.parameters()
        tape = None if self.tape is None else self.tape.cut()
        fault = StepFault(self.step, damage, verdict.readings, parameters, tape, loss_line)
        fault.notes = verdict.notes
        fault.is_alone = ranks is None and self.ranks() is not None
        fault.obstacle = None if watched is None else watched.replay_obstacle
        if watched is not None and not self.response.may_drop(watched):
            fault.details = {"cannot_skip": self.response.describe_limit()}
        if is_late and self.step:
            fault.step = self.step - 1
            fault.notes = [*fault.notes, _ALREADY_APPLIED]
        self._handle_fault(watched, fault, verdict, ranks)

    def _handle_fault(
        self,
        watched: WatchedOptimizer | None,
        fault: StepFault,
        verdict: Verdict | None,
        ranks: RankGroup | None,
    ) -> None:
        self._sampler.request(self.step, 1 + STEPS_AFTER_TROUBLE)
        if incident := self.faults.in_step(fault, ranks):
            did_not_repeat = (
                incident.verdict in ("clean", "outside") and incident.rank == own_rank()
            )
            if watched and verdict and did_not_repeat:
                self.alerter.after_clean_replay(incident, verdict, ranks is None)
            buffers = self._observer.calls.first_buffers
            self._applies_a_fault = self.response.to_fault_in_step(incident, watched, buffers)

    def _handle_update_fault(
        self,
        step: int,
        watched: WatchedOptimizer,
        damage: list[Damage],
        name: str | None,
        sampled: bool,
        ranks: RankGroup | None,
    ) -> None:
        self._sampler.request(self.step, STEPS_AFTER_TROUBLE)
        if incident := self.faults.in_update(step, watched, damage, name, sampled, ranks):
            self.response.to_fault_in_update(incident)

    def _probe(self) -> None:
        """Run a compiled model's kept call again eagerly, to scan the modules inside it."""
        observer = self._observer
        call, observer.probe = observer.probe, None
        # A sharded model would gather its weights for the extra forward, and leave them gathered.
        if call is not None and not self.layouts.find().shards_weights:
            with observer.pause(), without_tape():
                probe(self._model_index, call, observer.scans)

    def _follow_trends(self, verdict: Verdict, sample: StepRanges | None) -> None:
        if verdict.scaling.skips:
            self._trends.follow_skipped(self.step, verdict.readings)
        else:
            self._trends.follow_step(self.step, verdict.peaks(), sample)

    def _measure(self, watched: WatchedOptimizer | None, verdict: Verdict) -> None:
        if watched is None:
            self.update_meter.read_late_loss(verdict)
        else:
            self._updates += 1
            levels = self.update_meter.read(self.step, watched, verdict)
            self._progress.add(levels, self._checks.baseline.latest_weights)

    def _look_for_alerts(
        self, watched: WatchedOptimizer | None, verdict: Verdict, ranks: RankGroup | None
    ) -> None:
        if watched is None:
            return
        track = self.update_meter.curves.track_of(watched) if watched.has_gradient_norm else None
        if not (track and self.alerter.before_update(track, verdict, ranks)):
            self.response.to_healthy_update(watched)
