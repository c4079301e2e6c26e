"""Decides, at each step, whether it is healthy, and has a fault looked into."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from pystate._common.distributed import has_dtensors
from pystate._common.hooks import UncopiedHook
from pystate._common.tracing import NO_LINE, Line, calling_line
from pystate.monitor._incidents.incident import Incident, with_note
from pystate.monitor._incidents.investigation import (
    Investigator,
    first_impression,
    optimizer_impression,
)
from pystate.monitor._incidents.response import OnFault, Response
from pystate.monitor._incidents.saving import Evidence
from pystate.monitor._live.calls import is_compiled
from pystate.monitor._live.checks import Checks, StepFacts, Verdict
from pystate.monitor._live.compiled import PROBED, UNPROBED, probe
from pystate.monitor._live.history import History
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.outputs import returned_losses
from pystate.monitor._live.ranks import RankFinder, Ranks
from pystate.monitor._live.sampling import STEPS_AFTER_TROUBLE, Sampler
from pystate.monitor._live.seeds import fill_in_magnitudes
from pystate.monitor._live.step_scans import StepRanges
from pystate.monitor._live.trends import Trends
from pystate.monitor._replay.optimizer import capture_update, replay_update
from pystate.monitor._replay.step import Finding, replay_step

T = TypeVar("T")


class Options(NamedTuple):
    on_fault: OnFault
    history: int
    probe_every: int | None
    ranges_every: int | None
    max_replay_bytes: float


class StepMonitor:
    """The machinery behind a `Watch`. The model's interceptors keep it alive."""

    def __init__(
        self, investigator: Investigator, optimizers: list[Optimizer], scaler: Any, options: Options
    ) -> None:
        self.step = 0
        self.history = History(options.history)
        self.investigator, self.options = investigator, options
        self.is_closed = False
        self._anatomy, self._scaler = investigator.anatomy, scaler
        self._optimizers = [WatchedOptimizer(one, self._anatomy) for one in optimizers]
        self._sampler = Sampler(options.ranges_every, len(optimizers))
        self._trends = Trends(self._sampler)
        self._response = Response(options.on_fault, investigator)
        observer = self._observer = Observer(
            self._anatomy,
            bool(optimizers),
            options.max_replay_bytes,
            self._before_call,
            self._after_call,
        )
        self._checks = Checks(self._anatomy, observer.scans, self._optimizers, scaler)
        self._scaler_skips = self._applies_a_fault = False
        self._scaler_round = self._current_scaler_round()
        self._loss_line: Line = NO_LINE
        self._rank_finder = RankFinder(self._anatomy.model)

        self._hooks = ExitStack()
        self._hooks.callback(observer.detach)
        observer.index.attach()
        on_load = UncopiedHook(self._after_load)
        # This form also works for a TorchScript module, whose own method refuses hooks.
        handles = [nn.Module.register_load_state_dict_post_hook(self._anatomy.model, on_load)]
        for watched in self._optimizers:
            handles += watched.hook(self._before_update, self._after_update)
            handles.append(watched.optimizer.register_load_state_dict_post_hook(on_load))
        for handle in handles:
            self._hooks.enter_context(handle)

    def run(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        observer = self._observer
        if observer.paused or observer.running is not None:
            return function(*args, **kwargs)
        call = observer.start(function, args, kwargs)
        faults = self.investigator.faults
        try:
            observer.running = call
            result = function(*args, **kwargs)
        except BaseException:
            observer.calls.discard(call)
            raise
        finally:
            observer.running = None
            model_losses, observer.model_losses = observer.model_losses, []
        if self.investigator.faults == faults and not observer.paused:
            losses = returned_losses(result) or model_losses
            self._add_losses(losses if self._optimizers else [x for x in losses if _is_scalar(x)])
            if observer.step_is_open:
                observer.calls.expect_backward(call, None)
                self._after_call()
            else:
                self._review(replays_last_step=True)  # The step function has stepped, too.
        return result

    def check(self, loss: Any) -> None:
        if self._observer.paused:
            return
        self._add_losses([loss])
        if self._observer.running is None:
            self._loss_line = calling_line()
            if not self._optimizers:
                self._review()

    def close(self) -> None:
        try:
            if not self.is_closed:
                self._review(skipped=self._scaler is not None, is_last=True)
        finally:
            self.detach()

    def detach(self) -> None:
        self.is_closed = True
        self._hooks.close()

    def samples(self) -> list[StepRanges]:
        """The latest ones, with the part of the running step that has been scanned."""
        running = self._observer.scans.peek().ranges
        if not running.outputs:
            return self.history.recent_samples()
        return [
            *self.history.recent_samples(),
            StepRanges(self.step, running.outputs, running.gradients),
        ]

    def compiled_note(self) -> str | None:
        if not any(map(is_compiled, (*self._observer.index.wrappers, *self._anatomy.names))):
            return None
        return PROBED.format(self.options.probe_every) if self.options.probe_every else UNPROBED

    def _add_losses(self, losses: list[Any]) -> None:
        for loss in losses:
            if isinstance(loss, float):
                loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
            self._observer.scans.add("loss", "", loss)

    def _current_scaler_round(self) -> object:
        """An object that each `update()` replaces."""
        return getattr(self._scaler, "_per_optimizer_states", None)

    def _is_probed(self) -> bool:
        return bool(self.options.probe_every and self.step % self.options.probe_every == 0)

    def _after_load(self, *_: object) -> None:
        self._sampler.request(self.step)
        for watched in self._optimizers:
            watched.proof.forget()

    def _before_call(self) -> bool:
        """Judge a step that fired no hook, as the scaler skipped it or the user gave it up.

        Returns whether the coming call is sampled.
        """
        observer, this_round = self._observer, self._current_scaler_round()
        updated, self._scaler_round = this_round is not self._scaler_round, this_round
        if observer.step_is_open and observer.calls:
            cleared = observer.calls.saw_backward and not any(
                one.has_any_gradient() for one in self._optimizers
            )
            if updated or cleared:
                self._review(skipped=self._scaler is not None)
        observer.wants_probe = self._is_probed() and observer.probe is None
        return self._sampler.is_due(self.step) or self._is_probed()

    def _after_call(self) -> None:
        if not self._optimizers:
            try:
                self._review()
            finally:
                self.step += 1

    def _before_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> Any:
        if self._observer.paused:
            return None
        watched.update_is_proven = False
        review = partial(self._review, watched, replays_last_step=len(self._optimizers) > 1)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            review()
            return None

        def watched_closure() -> Any:
            loss = self.run(closure, (), {})
            review()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _review(
        self,
        watched: WatchedOptimizer | None = None,
        *,
        skipped: bool = False,
        replays_last_step: bool = False,
        is_last: bool = False,
    ) -> None:
        """Judge all that has happened since the last review.

        With `replays_last_step`, the calls from before that one serve if there have been no others.
        """
        observer = self._observer
        self._probe()
        has_call = observer.saw_module or (replays_last_step and bool(observer.calls))
        if watched is not None and not has_call:
            observer.index.search_for_wrappers()
        if not (observer.step_is_open or replays_last_step):
            observer.calls.clear()
        facts = StepFacts(
            scope=observer.step_scope(),
            buffers_at_start=observer.calls.first_buffers if observer.step_is_open else None,
            sampled=self._sampler.is_due(self.step) or self._is_probed(),
            skipped=skipped,
            has_calls=bool(observer.calls),
            is_last=is_last,
        )
        try:
            verdict = self._checks.before_update(watched, facts)
            self._scaler_skips, self._applies_a_fault = verdict.skipped, False
            loss_line, self._loss_line = self._loss_line, NO_LINE
            sample = self.history.add(self.step, verdict.readings.ranges, observer.saw_module)
            ranks = self._find_ranks(renew=facts.sampled) if self._optimizers else None
            is_fault = bool(verdict.damage)
            if is_fault if ranks is None or is_last else ranks.flag(is_fault):
                self._handle_fault(watched, verdict, loss_line, ranks, alone=is_last)
            else:
                self._follow_trends(watched, verdict, sample)
        finally:
            # One backward may serve several optimizers, and a step function may have more to do.
            is_shared = watched is not None and len(self._optimizers) > 1
            observer.finish_step(keep_calls=is_shared or observer.running is not None)

    def _probe(self) -> None:
        observer = self._observer
        call, observer.probe = observer.probe, None
        # FSDP would gather the weights for it, and leave them so.
        if call is not None and not has_dtensors(self._anatomy.model):
            try:
                observer.paused = True
                probe(self._anatomy, call, observer.scans)
            finally:
                observer.paused = self.is_closed

    def _follow_trends(
        self, watched: WatchedOptimizer | None, verdict: Verdict, sample: StepRanges | None
    ) -> None:
        if verdict.skipped:
            self._trends.follow_skipped(self.step, verdict.readings)
            return
        self._trends.follow_step(self.step, verdict.levels(), sample)
        if watched is not None:
            self._response.to_healthy_update()

    def _handle_fault(
        self,
        watched: WatchedOptimizer | None,
        verdict: Verdict,
        loss_line: Line,
        ranks: Ranks | None,
        alone: bool,
    ) -> None:
        observer, readings = self._observer, verdict.readings
        self._sampler.request(self.step, 1 + STEPS_AFTER_TROUBLE)
        self._anatomy.refresh()
        fill_in_magnitudes(readings.of("seed"))
        recordings, omissions = observer.calls.recordings(self._anatomy)
        notes = omissions.notes(self.options.max_replay_bytes)
        sampled = bool(readings.ranges.outputs) or self.options.ranges_every == 1
        incident = first_impression(self.step, verdict.damage, readings, sampled, loss_line)
        if omissions.calls_over_budget:
            incident = replace(
                incident, details=incident.details | {"dropped_calls": omissions.calls_over_budget}
            )
        if verdict.exhausted_scale is not None:
            notes.append(f"The GradScaler's scale is down to {verdict.exhausted_scale:g}.")
        replay: Callable[[], Finding] | str = partial(
            replay_step,
            self._anatomy,
            recordings,
            verdict.damage,
            [] if watched is None else watched.parameters(),
            self._scaler,
            observer.index.wrappers,
        )
        if ranks is not None and alone:
            replay, ranks = "the other ranks would have to take part.", None
        elif not recordings and observer.calls:
            replay = "none of its calls fitted max_replay_bytes."
        elif not recordings:
            replay = "no call of the model was seen. Run the step through watch's run()."
        evidence = Evidence(recordings, was_sampled=sampled)
        if found := self._investigate(reduce(with_note, notes, incident), replay, evidence, ranks):
            buffers = observer.calls.first_buffers
            self._applies_a_fault = self._response.to_fault_in_step(found, watched, buffers)

    def _after_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> None:
        if self._observer.paused:
            return
        sampled = watched.wants_scan
        damage, name = self._checks.after_update(watched, self._scaler_skips)
        step = self.step
        if not self._scaler_skips:
            self.step += 1
        # Replicas all see the same, but a shard is seen by one rank only.
        ranks = self._find_ranks()
        ranks = ranks if ranks and ranks.sharded else None
        if self._applies_a_fault or not (ranks.flag(bool(damage)) if ranks else damage):
            return

        self._sampler.request(self.step, STEPS_AFTER_TROUBLE)
        evidence, optimizer = Evidence(), watched.optimizer

        def replay() -> Finding:
            if name is None:
                return Finding()
            parameters = watched.parameters()
            parameter = parameters[watched.names_of(parameters).index(name)]
            evidence.update = capture_update(optimizer, name, parameter, calling_line())
            return replay_update(self._anatomy, optimizer, evidence.update)

        is_owned = name in self._anatomy.parameters()
        incident = optimizer_impression(step, damage, name, is_owned, sampled)
        if found := self._investigate(incident, replay, evidence, ranks):
            self._response.to_fault_in_update(found)

    def _find_ranks(self, renew: bool = False) -> Ranks | None:
        return self._rank_finder.find(self._observer.index.wrappers, renew)

    def _investigate(
        self,
        incident: Incident,
        replay: Callable[[], Finding] | str,
        evidence: Evidence,
        ranks: Ranks | None,
    ) -> Incident | None:
        if growth := self._checks.baseline.describe_growth():
            incident = with_note(incident, growth)
        self.investigator.compiled_note = self.compiled_note()
        evidence.history = self.history.samples
        try:
            self._observer.paused = True
            return self.investigator.investigate(incident, replay, evidence, ranks)
        finally:
            self._observer.paused = self.is_closed


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or value.ndim == 0
