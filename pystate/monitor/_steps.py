"""Decides, at each step, whether it is healthy, and has a fault looked into."""

from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pystate._common.distributed import has_dtensors
from pystate._common.hooks import UncopiedHook
from pystate._common.lines import NO_LINE, Line, calling_line
from pystate.monitor._exceptions import ExceptionExaminer
from pystate.monitor._exits import add_examiner, remove_examiner
from pystate.monitor._faults import Faults, StepFault
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._incidents.response import Response
from pystate.monitor._live.calls import never_compiled
from pystate.monitor._live.checks import Checks, StepFacts, Verdict
from pystate.monitor._live.compiled import probe
from pystate.monitor._live.history import History
from pystate.monitor._live.observer import Observer
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.outputs import returned_losses
from pystate.monitor._live.progress import Progress, StepLevels, rate_of
from pystate.monitor._live.raised import frames_of
from pystate.monitor._live.ranks import RankFinder, Ranks
from pystate.monitor._live.sampling import STEPS_AFTER_TROUBLE, Sampler
from pystate.monitor._live.step_scans import StepRanges
from pystate.monitor._live.trends import Trends
from pystate.monitor._options import Options
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape

T = TypeVar("T")


class StepMonitor:
    """The machinery behind a `Watch`. The model's interceptors keep it alive."""

    on_creation: ClassVar[list[Callable[["StepMonitor"], None]]] = []

    def __init__(
        self, investigator: Investigator, optimizers: list[Optimizer], scaler: Any, options: Options
    ) -> None:
        self.step = 0
        self.history = History(options.history)
        self.investigator, self.options = investigator, options
        self.optimizers, self.optimizer_count = optimizers, len(optimizers)
        self.is_closed = False
        self.replays_closures = True
        """A callback that runs the step function itself turns this off."""
        self._anatomy = investigator.anatomy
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
            self._after_exception,
        )
        checks = self._checks = Checks(self._anatomy, observer.scans, self._optimizers, scaler)
        self._progress = Progress(checks.baseline.latest_weights)
        self.faults = Faults(investigator, observer, checks, self.history, self._progress, options)
        self._examiner = ExceptionExaminer(self.faults, self._response)
        self._tape: LiveTape | None = None
        self._scaler_skips = self._applies_a_fault = False
        self._loss_line: Line = NO_LINE
        self._rank_finder = RankFinder(self._anatomy.model)

        self.hooks = ExitStack()
        self.hooks.callback(observer.detach)
        observer.index.attach()
        on_load = UncopiedHook(self._after_load)
        # This form also works for a TorchScript module, whose own method refuses hooks.
        handles = [nn.Module.register_load_state_dict_post_hook(self._anatomy.model, on_load)]
        for watched in self._optimizers:
            handles += watched.hook(self._before_update, self._after_update)
            handles.append(watched.optimizer.register_load_state_dict_post_hook(on_load))
        for handle in handles:
            self.hooks.enter_context(handle)
        add_examiner(self)
        self.hooks.callback(remove_examiner, self)
        if options.tape:
            self.start_tape()
        for listener in self.on_creation:
            listener(self)

    @property
    def last_call(self) -> int:
        return self._observer.last_call

    def start_tape(self) -> None:
        """The tape and the kept calls then have half of the budget each."""
        if self._tape is None and self._optimizers:
            half = self._observer.calls.budget.limit = self.options.max_replay_bytes / 2
            self.options = self.faults.options = self.options._replace(tape=True)
            self._tape = LiveTape.join(self, half)
            self.hooks.callback(self._tape.leave, self)

    def use_scaler(self, scaler: Any) -> None:
        if self._checks.scaler is not scaler:
            self._checks.scaler = scaler
            self._checks.note_scaler_round()

    def run(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        observer = self._observer
        if observer.paused or observer.running is not None:
            return function(*args, **kwargs)
        call = observer.start(function, args, kwargs)
        faults = self.investigator.faults
        try:
            observer.running = call
            result = function(*args, **kwargs)
        except BaseException as error:
            observer.scans.add_each("loss", observer.model_losses)
            self._after_exception(error)
            observer.calls.discard(call)
            raise
        finally:
            observer.running = None
            model_losses, observer.model_losses = observer.model_losses, []
        if self.investigator.faults == faults and not observer.paused:
            losses = returned_losses(result)
            self._add_losses([x for x in losses if self._optimizers or _is_scalar(x)])
            if not losses:
                scalars = [one for one in model_losses if self._optimizers or _is_scalar(one[1])]
                observer.scans.add_each("loss", scalars)
            if observer.step_is_open:
                observer.await_outer_backward(call, result)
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

    def before_backward(self, losses: list[Tensor]) -> None:
        """The tape has seen them. With several watches, it is not known whose they are."""
        if self._tape is not None and len(self._tape.users) == 1 and not self._observer.paused:
            self._observer.scans.add_each("loss", [("backward", one) for one in losses])

    def examine(
        self, error: BaseException, frames: list[FrameType], *, is_printed: bool = True
    ) -> None:
        self._examiner.examine(error, frames, self.step, self._tape, is_printed=is_printed)

    def close(self) -> None:
        try:
            if not self.is_closed:
                self._review(skipped=self._checks.scaler is not None, is_last=True)
        finally:
            self.detach()

    def detach(self) -> None:
        self.is_closed = True
        self.hooks.close()
        self._tape = None

    def samples(self) -> list[StepRanges]:
        """The latest ones, with the part of the running step that has been scanned."""
        running = self._observer.scans.peek().ranges
        if not running.outputs:
            return self.history.recent_samples()
        return [
            *self.history.recent_samples(),
            StepRanges(self.step, running.outputs, running.gradients),
        ]

    def _add_losses(self, losses: list[Any]) -> None:
        for loss in losses:
            if isinstance(loss, float):
                loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
            self._observer.scans.add("loss", "", loss)
            if self._tape is not None:
                self._tape.add_loss(loss)

    def _is_probed(self) -> bool:
        return bool(self.options.probe_every and self.step % self.options.probe_every == 0)

    def _after_load(self, *_: object) -> None:
        self._sampler.request(self.step)
        self._progress.restart(self._checks.baseline.latest_weights)
        for watched in self._optimizers:
            watched.proof.forget()

    def _before_call(self) -> bool:
        """Judge a step that fired no hook, as the scaler skipped it or the user gave it up.

        Returns whether the coming call is sampled.
        """
        observer, updated = self._observer, self._checks.scaler_has_updated()
        self._checks.note_scaler_round()
        if observer.step_is_open and observer.calls:
            cleared = observer.calls.saw_backward and not any(
                one.has_any_gradient() for one in self._optimizers
            )
            if updated or cleared:
                self._review(skipped=self._checks.scaler is not None)
        observer.wants_probe = self._is_probed() and observer.probe is None
        return self._sampler.is_due(self.step) or self._is_probed()

    def _after_call(self) -> None:
        if not self._optimizers:
            try:
                self._review()
            finally:
                self.step += 1

    @never_compiled
    def _after_exception(self, error: BaseException) -> None:
        self.examine(error, frames_of(error))

    def _before_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> Any:
        if self._observer.paused:
            return None
        watched.update_is_proven = False
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)

        def review() -> None:
            self._review(watched, replays_last_step=len(self._optimizers) > 1)
            if self._tape is not None:
                self._tape.pause()

        if not callable(closure):
            review()
            return None

        def watched_closure() -> Any:
            if self._tape is not None:
                self._tape.resume()
            loss = self.run(closure, (), {}) if self.replays_closures else closure()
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
            if watched is not None and not verdict.skipped:
                self._note_progress(watched, verdict)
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
            if self._tape is not None:
                self._tape.end_step(is_update=watched is not None)

    def _probe(self) -> None:
        observer = self._observer
        call, observer.probe = observer.probe, None
        # FSDP would gather the weights for it, and leave them so.
        if call is not None and not has_dtensors(self._anatomy.model):
            with observer.pause(), without_tape():
                probe(self._anatomy, call, observer.scans)

    def _follow_trends(
        self, watched: WatchedOptimizer | None, verdict: Verdict, sample: StepRanges | None
    ) -> None:
        if verdict.skipped:
            self._trends.follow_skipped(self.step, verdict.readings)
            return
        self._trends.follow_step(self.step, verdict.levels(), sample)
        if watched is not None:
            self._response.to_healthy_update()

    def _note_progress(self, watched: WatchedOptimizer, verdict: Verdict) -> None:
        scans = verdict.readings.of("loss")
        # What backward starts from is multiplied by the scaler's scale.
        loss = scans.get("") or (scans.get("backward") if self._checks.scaler is None else None)
        loss = next((one for one in verdict.readings.losses() if not one.finite), loss)
        rate, magnitude = rate_of(watched.optimizer), loss and loss.abs_max
        levels = StepLevels(self.step, rate, magnitude, verdict.gradient_norm())
        self._progress.add(levels, self._checks.baseline.latest_weights)

    def _handle_fault(
        self,
        watched: WatchedOptimizer | None,
        verdict: Verdict,
        loss_line: Line,
        ranks: Ranks | None,
        alone: bool,
    ) -> None:
        self._sampler.request(self.step, 1 + STEPS_AFTER_TROUBLE)
        parameters = [] if watched is None else watched.parameters()
        tape = None if self._tape is None else self._tape.cut()
        fault = StepFault(self.step, verdict.damage, verdict.readings, parameters, tape, loss_line)
        if verdict.exhausted_scale is not None:
            fault.notes = [f"The GradScaler's scale is down to {verdict.exhausted_scale:g}."]
        if ranks is not None and alone:
            fault.obstacle, ranks = "the other ranks would have to take part.", None
        if found := self.faults.in_step(fault, ranks):
            buffers = self._observer.calls.first_buffers
            self._applies_a_fault = self._response.to_fault_in_step(found, watched, buffers)

    def _after_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> None:
        if self._observer.paused:
            return
        if self._tape is not None:
            self._tape.resume()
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
        if found := self.faults.in_update(step, watched, damage, name, sampled, ranks):
            self._response.to_fault_in_update(found)

    def _find_ranks(self, renew: bool = False) -> Ranks | None:
        return self._rank_finder.find(self._observer.index.wrappers, renew)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or value.ndim == 0
