"""Follows the events of a training loop. It owns the `Step`, and alone decides when one ends."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from types import FrameType
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.alert_kinds import HANG
from pystate._common.deliveries import deliveries
from pystate._common.hooks import uncopied_hook
from pystate._common.journal import journal
from pystate._common.received import noting_receipts
from pystate._common.wrappers import unwrapped
from pystate._instrument.intercept import is_capturing, never_compiled, pickling_rnns_plainly
from pystate.kernels._unwrap import unobserved
from pystate.monitor._attendance import Attendance
from pystate.monitor._blame.raised import frames_of
from pystate.monitor._crashes.explain import explain_crash
from pystate.monitor._faults.exits import examining_the_end
from pystate.monitor._hangs.watchdog import watchdog
from pystate.monitor._passes import PassReview
from pystate.monitor._records.measures import Limits, Measures
from pystate.monitor._records.outputs import EndOfBackward
from pystate.monitor._replay.probe import probe
from pystate.monitor._reports import Reports
from pystate.monitor._review import REVIEW_NEXT, Aftermath, Ending, Review
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._stacks.scalers import reporting_scalers
from pystate.monitor._step.calls import Calls
from pystate.monitor._step.kept_calls import KeptCalls
from pystate.monitor._step.losses import Loss, LossSource, SharedLosses, value_of, without_abandoned
from pystate.monitor._step.measure import measure
from pystate.monitor._step.outputs import Outputs
from pystate.monitor._step.rows import RowSurvey
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step
from pystate.monitor._step.stopwatch import Activity
from pystate.monitor._step.timeline import reporting_clipping
from pystate.monitor._tape.boundaries import without_tape
from pystate.monitor._tape.live import LiveTape
from pystate.monitor._updaters import Updaters
from pystate.monitor._validating import ValidationReview

T = TypeVar("T")

_CAPTURED = (
    "The optimizer's step is being captured in a CUDA graph. Its replays run no Python, so "
    "they are not watched. Leave the step out of the graph, or give the loss to pystate.scan."
)
_PROVEN, _UNPROVEN = Aftermath(), Aftermath(must_scan=True)


class Loop:
    """The hooks behind a `Watch`. The model refers to it, so it lives on if the user drops that."""

    on_creation: ClassVar[list[Callable[["Loop"], None]]] = []
    before_deletion: Callable[[Run], None] | None = None

    def __init__(self, run: Run) -> None:
        self.run = run
        self.step, self.previous = Step(), Step()
        self.review = Review(run)
        self.validations = ValidationReview(run, self, self.review.checks)
        self.was_captured = False
        self.replays_closures = True
        """Whether an optimizer's closure goes through `run_step`. A trainer turns this off if it
        passes its own step function."""
        self.optimizer_count = len(run.inventory.optimizers)
        self._end_of_backward = EndOfBackward(self._after_backward)
        self._end_of_backward.before_reductions_end = self._after_own_backward
        self._outputs = Outputs(run, self, self._end_of_backward.request)
        self._calls = Calls(run, self, self._outputs)
        self.reports = Reports(run, self, self._calls, self._outputs, self.review.investigator)
        self._limits: dict[WatchedOptimizer | None, Limits] = {}
        self.updaters = Updaters(run, self, self._follow_optimizers)
        self.passes = PassReview(run, self.review.checks, self.updaters)
        # These optimizers have not updated since the last sampled step.
        self._unscanned: set[WatchedOptimizer] = set()
        self._outcome = _UNPROVEN
        self._attendance = Attendance(run, self.review, self)
        self._is_new = True
        self._has_own_step = False

        # These checks may warn, and warnings can be set to raise, so no hook is set before them.
        self._follow_loaded(run.inventory.optimizers)
        self.review.after_load(None)
        self.hooks = ExitStack()
        self.hooks.callback(run.inventory.detach)
        run.inventory.attach(self._calls.observe)
        # nn.Module's method is called directly, because a TorchScript module's own refuses hooks.
        model = run.inventory.model_index.model
        register = partial(nn.Module.register_load_state_dict_post_hook, model)
        self.hooks.enter_context(uncopied_hook(register, self.after_load))
        self.hooks.enter_context(pickling_rnns_plainly())
        self.hooks.callback(self.updaters.detach)
        self.updaters.attach()
        self.hooks.enter_context(examining_the_end(self))
        self.hooks.enter_context(noting_receipts())
        if run.options.max_alerts and self.optimizer_count:
            self.hooks.enter_context(journal.recording())
            self.hooks.enter_context(reporting_clipping())
        if run.scaler is None and self.optimizer_count:
            self.hooks.enter_context(reporting_scalers(self._before_scaler_step))
        self.hooks.enter_context(deliveries.recording())
        self.looks_for_hangs = bool(self.optimizer_count) and run.options.looks_for(HANG)
        if self.looks_for_hangs:
            self.hooks.enter_context(watchdog.guarding(self))
        if run.options.tape:
            self.start_tape()
        for listener in self.on_creation:
            listener(self)

    # The ordinary step: a call, a backward pass, and an update.

    def before_call(self, module: nn.Module | None) -> Step:
        """Return the step that an outermost call belongs to. None stands for a step function."""
        run, step = self.run, self.step
        if step.scope is not None and self._has_been_dropped(step):
            self._end_dropped_step(step)
            step = self.step
        step.evaluations, step.failures = None, ()
        if step.scope is not None:
            return step

        inventory = run.inventory
        step.is_sampled = run.sampler.is_due(run.step_number)
        if step.is_sampled or run.inspections or run.options.probe_every:
            self._begin_thoroughly(step)
        if inventory.layout is not self._attendance.layout:
            self._follow_layout()
        if run.meeting is not None:
            run.meeting.sums = None
        if self.optimizer_count > 1 or self._calls.running:
            self.previous.calls = None
        # In inference each call is a step, which must not pay for the rest of the model.
        root = inventory.model_index.model if inventory.optimizers or module is None else module
        scope = inventory.scope_of(root)
        with unobserved():
            calls = KeptCalls(scope, run.max_kept_bytes, self.previous.scope is not None)
        step.scaler_round = run.scaler and run.scaler_round()
        step.calls, step.rows, step.scope = calls, calls.rows, scope
        return step

    @never_compiled
    def _after_backward(self) -> None:
        self.step.has_ended_backward = True
        self.run.tally.backward_passes += 1
        if self.run.stopwatch is not None:
            self.run.stopwatch.mark(Activity.BETWEEN, self.run.step_number)
        if self._end_of_backward.is_last:
            self.step.has_hidden_gradients = self.run.inventory.layout.holds_gradients_back
        with unobserved():
            for probes in self.run.probes.values():
                probes.measure()
            for inspection in self.run.inspections.values():
                inspection.after_backward()

    def before_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> Any:
        """End the step before the optimizer applies it. This is the optimizer's pre-hook.

        With a closure, the gradients do not exist yet. The hook then returns new arguments for
        `step`, with a closure that ends a step after each evaluation.
        """
        if self.run.is_paused or (is_capturing() and self._note_capture()):
            return None
        if self._is_new and self.step.scope is None and self._follow_takeover():
            return None
        self._outcome = _UNPROVEN
        if self.run.validation.latest is not None:
            self.validations.check(has_ended=True)
        if self.optimizer_count > 1:
            self.updaters.rounds.before_update(watched)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure):
            closure = self._watched_closure(watched, closure)
            return (
                (args, {**kwargs, "closure": closure})
                if "closure" in kwargs
                else ((args[0], closure, *args[2:]), kwargs)
            )
        self._end_step(watched, Ending.UPDATE)
        if self.run.tape is not None:
            self.run.tape.pause()
        return None

    def _end_step(self, watched: WatchedOptimizer | None, ending: Ending) -> None:
        """Measure the step, and review it only if it is not within its limits."""
        run, step, self.step = self.run, self.step, Step()
        try:
            if step.scope is None or step.is_sampled or self._unscanned:
                self._prepare_unusual(step, watched, ending)
            if run.tape is not None and run.tape.shared_losses is not None:
                self._settle_shared_losses(step, watched, run.tape.shared_losses)
            if watched is not None:
                if run.idle.count:
                    run.idle.after_update()
                    step.losses = without_abandoned(step.losses)
                if (opener := step.opener) is not None or step.scope is not None:
                    trained = opener.module if opener and opener.is_training else None
                    if trained is None and run.idle.trained_module is not None:
                        run.sampler.follow_change_of_mode(run.step_number + 1)
                    run.idle.trained_module = trained
            is_skipped = watched is None and run.scaler is not None and ending is not Ending.LATE
            polls = watched is not None or (
                ending is Ending.DROPPED and is_skipped and not run.inventory.layout.stacks
            )
            with unobserved():
                measures = measure(
                    run, step, watched, self.review.known.tolerances, is_skipped, polls
                )
                is_proven = watched is not None and self.updaters.proofs[watched].advance(
                    measures.rates, measures.largest_gradient
                )
            is_update = ending is Ending.UPDATE and not measures.scaling.skips
            run.log.append(measures, watched if is_update else None, step.saw_module)
            outcome = _PROVEN
            if ending is not Ending.UPDATE or not measures.within(
                self._limits.get(watched, REVIEW_NEXT)
            ):
                outcome = self._review(step, watched, measures, ending)
            self._outcome = outcome if is_proven else outcome._replace(must_scan=True)
        finally:
            # One backward may serve several optimizers, and a step function may have more to do.
            if not (watched is not None and (self.optimizer_count > 1 or self._calls.running)):
                step.trim()
            self.previous = step
            if run.tape is not None:
                run.tape.end_step(is_update=watched is not None)

    def after_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> None:
        """Count the step, and check what the update has written unless it was proven finite."""
        run, outcome = self.run, self._outcome
        if run.is_paused or (self.was_captured and is_capturing()):
            return
        if run.tape is not None:
            run.tape.resume()
        if self.optimizer_count > 1:
            self.updaters.rounds.after_update(watched, outcome.is_counted)
        else:
            run.step_number += outcome.is_counted
        run.tally.updates += outcome.is_counted
        if run.stopwatch is not None:
            run.stopwatch.mark(Activity.BETWEEN, run.step_number)
        if outcome.is_dropped:
            watched.return_gradients()
        if outcome.must_scan and not self.review.after_update(
            watched, self.updaters.proofs[watched], outcome
        ):
            self._limits.clear()

    # What only some steps need.

    def _review(
        self, step: Step, watched: WatchedOptimizer | None, measures: Measures, ending: Ending
    ) -> Aftermath:
        if ending is Ending.LATE:
            self.run.log.fill_in_loss(measures.loss)
        if step.survey is not None and step.calls is not None and step.calls.saw_backward:
            self.run.inventory.use_row_source(step.survey.source(step.calls.outputs_have_rows))
        if watched is not None:
            self.run.inspections.pop(self.run.log.tracks[watched], None)
        limits = self._limits.pop(watched, REVIEW_NEXT)  # The review may raise.
        outcome, new_limits = self.review.before_update(
            step, self.previous, watched, measures, ending
        )
        if new_limits is REVIEW_NEXT:
            self._limits.clear()
        self._limits[watched] = new_limits or limits
        return outcome

    def _end_dropped_step(self, step: Step) -> None:
        if not self.run.has_scaler_updated(step):
            self.passes.after_clearing(step)
        self._end_step(None, Ending.DROPPED)

    def _has_been_dropped(self, step: Step) -> bool:
        """Whether a GradScaler has skipped the step's update, or the user has abandoned it."""
        if self.run.has_scaler_updated(step):
            return True
        if step.calls is None or not step.calls.saw_backward or step.has_hidden_gradients:
            return False
        return not any(watched.has_any_gradient() for watched in self.run.inventory.optimizers)

    def _begin_thoroughly(self, step: Step) -> None:
        run, inventory = self.run, self.run.inventory
        if self._is_new:
            self._follow_takeover()
        inventory.stop_awaiting_wrappers()
        step.wants_probe = bool(
            run.options.probe_every and run.step_number % run.options.probe_every == 0
        )
        step.is_sampled |= step.wants_probe or bool(run.inspections)
        if step.is_sampled:
            inventory.refresh()
            if self.looks_for_hangs:
                watchdog.attend(self)
            if (
                inventory.row_source is None
                and inventory.optimizers
                and run.options.on_spike != "ignore"
            ):
                step.survey = RowSurvey()
        for inspection in run.inspections.values():
            if not inventory.runs_compiled:
                inspection.start()

    def _prepare_unusual(
        self, step: Step, watched: WatchedOptimizer | None, ending: Ending
    ) -> None:
        """Get a sampled step, or one without a call, ready to be measured."""
        run, inventory = self.run, self.run.inventory
        for inspection in run.inspections.values():
            inspection.stop()
        # A sharded model would gather its weights for the extra forward, and leave them gathered.
        if step.probe is not None and not inventory.layout.shards_weights:
            with run.paused():
                probe(inventory.model_index, step.probe, run.scans)
        if step.scope is None and (ending is Ending.LATE or (watched and self.optimizer_count > 1)):
            step.calls, step.rows = self.previous.calls, self.previous.rows
            step.excerpt = self.previous.excerpt
        if step.scope is None and watched is not None:
            step.is_sampled = run.sampler.is_due(run.step_number)
            if step.calls is None:
                inventory.search_for_wrappers()
            if inventory.layout is not self._attendance.layout:
                self._follow_layout()
        if step.is_sampled:
            self._unscanned.update(inventory.optimizers)
        if step.is_sampled and step.scope is not None and watched is not None:
            with unobserved():
                step.resting = run.resting.next_turn()
        if watched is not None and watched in self._unscanned:
            self._unscanned.remove(watched)
            step.is_sampled = True

    def _follow_layout(self) -> None:
        self._end_of_backward.is_last = bool(self.run.inventory.layout.stacks)
        self._attendance.arrange()

    @never_compiled
    def _after_own_backward(self) -> None:
        if self.run.stopwatch is not None:
            self.run.stopwatch.mark(Activity.WAITING, self.run.step_number)

    def _watched_closure(
        self, watched: WatchedOptimizer, closure: Callable[[], T]
    ) -> Callable[[], T]:
        endings = chain([Ending.UPDATE], repeat(Ending.REPEAT))

        def watched_closure() -> T:
            if (tape := self.run.tape) is not None:
                tape.resume()
            loss = self.reports.run_step(closure, (), {}) if self.replays_closures else closure()
            self._end_step(watched, next(endings))
            if tape is not None:
                tape.pause()
            return loss

        return watched_closure

    def _note_capture(self) -> bool:
        self.was_captured = True
        self.run.notices.report_blind_spot("CUDA graph", _CAPTURED)
        return True

    def _follow_takeover(self) -> bool:
        self._is_new = False
        return self.updaters.follow_takeover()

    def _follow_optimizers(self, new: list[WatchedOptimizer]) -> None:
        """Drop all that refers to the earlier set of optimizers."""
        run = self.run
        self.optimizer_count = len(run.inventory.optimizers)
        self._limits, self._unscanned = {}, set()
        run.idle.count = 0
        self._attendance.arrange()
        self.review.checks.forget_limits()
        self._follow_loaded(new)

    def _settle_shared_losses(
        self, step: Step, watched: WatchedOptimizer | None, latest: SharedLosses
    ) -> None:
        """An update that no call leads to, as of bare tensors, takes the latest losses."""
        if watched is None:
            return step.drop_applied_losses()
        if not (step.losses or latest.has_been_applied):
            step.take_losses(latest)
        if step.shared_losses is not None:
            step.shared_losses.has_been_applied = True

    def __del__(self) -> None:
        """A script may free its model right after validating or saving it."""
        is_safe = not (sys.is_finalizing() or torch_internals.count_dispatch_modes())
        if is_safe and not (self.run.is_closed or is_capturing()):
            with without_tape():
                if self.run.validation.latest is not None:
                    self.validations.check(has_ended=True)
                if self.before_deletion is not None:
                    self.before_deletion(self.run)

    # What the user, the tape or an engine reports.

    def after_inference(self) -> None:
        """Without an optimizer, each call is a step."""
        try:
            self._end_step(None, Ending.UPDATE)
        finally:
            self.run.step_number += 1

    def after_checked_inference(self) -> None:
        self._end_step(None, Ending.UPDATE)

    def after_late_loss(self) -> None:
        """A step function has made its update, and only then returned the loss."""
        self._end_step(None, Ending.LATE)

    def before_backward(self, losses: list[Tensor]) -> None:
        """Record the tensors that backward starts from. The tape calls this under `unobserved`."""
        tape = self.run.tape
        if tape is None or self.run.is_paused:
            return
        if self.run.validation.latest is not None and self.step.opener is None:
            self.validations.check(has_ended=True)  # Another model's update would drop its entries.
        if len(tape.users) == 1:
            for loss in losses:
                self.step.add_loss(loss, LossSource.BACKWARD, not loss.ndim)
        elif tape.shared_losses is None:
            shared = (Loss(value_of(one), LossSource.BACKWARD, not one.ndim) for one in losses)
            tape.shared_losses = SharedLosses([one for one in shared if one.value is not None])

    def before_own_backward(self, loss: Tensor) -> None:
        """Record the loss that is given to an engine's own `backward`, such as DeepSpeed's."""
        if not (self.run.is_paused or is_capturing()):
            self.reports.add_losses([loss], LossSource.ENGINE)
            if self.run.tape is not None:
                self.run.tape.record_backward(loss)

    def after_load(self, loaded: Any, *_: object) -> None:
        """Forget what `load_state_dict` has made stale. `loaded` is the model or an optimizer."""
        run = self.run
        self.review.known.after_load()
        for proof in self.updaters.proofs.values():
            proof.forget()
        reloaded: list[Any] = [
            one for one in run.inventory.optimizers if any(part is loaded for part in one.parts())
        ]
        self.step.follows_load |= bool(reloaded)
        self._follow_loaded(reloaded)
        run.sampler.request(run.step_number)
        run.log.loaded_at = run.step_number
        if not reloaded:
            run.log.weights_loaded_at = run.step_number
            self.review.after_load(None)

    def _follow_loaded(self, optimizers: list[WatchedOptimizer]) -> None:
        """Go on from the step that these optimizers have reached, and check their state."""
        for watched in optimizers:
            if not self._has_own_step and (made := watched.steps_made()) > self.run.step_number:
                self.run.step_number = made
            self.review.after_load(watched)

    def set_step(self, number: int) -> None:
        self.run.step_number, self._has_own_step = number, True
        if self.optimizer_count > 1:
            self.updaters.rounds.restart()

    @property
    def last_call(self) -> int:
        return self._calls.last_call

    @never_compiled
    def after_exception(self, error: BaseException) -> None:
        """Examine an exception that the script may yet catch."""
        watchdog.subjects.note_exception(error)
        self.review.examiner.examine(self.step, error, frames_of(error), False, True)

    def examine(
        self, error: BaseException, frames: list[FrameType], *, is_printed: bool = True
    ) -> None:
        """Examine an exception that ends the watch or the program."""
        watchdog.note_ending(error, frames)
        self.review.examiner.examine(self.step, error, frames, True, is_printed)

    def explain_crash(self, error: BaseException, *, is_printed: bool = True) -> None:
        crash = explain_crash(self.run, self.step, error, self.last_call, is_printed=is_printed)
        if crash is not None:
            self.review.investigator.incidents.append(crash)

    def start_tape(self) -> None:
        """Turn the tape on. The tape and the kept calls then get half of the budget each."""
        run = self.run
        if run.tape is None and self.optimizer_count:
            run.options = run.options._replace(tape=True)
            run.max_kept_bytes = run.options.max_replay_bytes / 2
            run.tape = LiveTape.join(self, run.max_kept_bytes)
            self.hooks.callback(run.tape.leave, self)
            run.tape.users_by_class[type(unwrapped(run.inventory.model_index.model))] = (
                self.validations
            )

    def _before_scaler_step(self, scaler: Any, optimizer: Any) -> None:
        run = self.run
        if run.scaler is not scaler and not run.is_paused and self.updaters.holds(optimizer):
            run.scaler = scaler
            self.step.scaler_round = run.scaler_round()

    def close(self) -> None:
        try:
            if not self.run.is_closed:
                self.validations.check(has_ended=True)
                self._look_at_last_pass()
                self._end_step(None, Ending.CLOSE)
                self.review.finish()
        finally:
            self.detach()

    def finish(self, *, checks_weights: bool) -> None:
        """Do the work of `close`, but leave the hooks and the running step for the exit's hooks."""
        self.validations.check(has_ended=True)
        self.before_deletion = None
        with ExitStack() as stack:
            stack.callback(self.review.finish)
            if checks_weights:
                self._look_at_last_pass()
                stack.callback(setattr, self, "step", self.step)
                stack.callback(setattr, self.run, "tape", self.run.tape)
                self.step, self.run.tape = Step(), None
                self._end_step(None, Ending.CLOSE)

    def _look_at_last_pass(self) -> None:
        step = self.step
        may_be_cleared = step.opener is not None and not self.run.has_scaler_updated(step)
        if may_be_cleared and self._has_been_dropped(step):
            self._end_dropped_step(step)
        else:
            self.passes.at_the_end(step)

    def detach(self) -> None:
        run = self.run
        run.is_paused = run.is_closed = True
        for inspection in run.inspections.values():
            inspection.stop()
        run.validation.end(run.tape)
        self.hooks.close()
        self.step, self.previous, run.tape = Step(), Step(), None
        self._attendance.leave()
