"""Attaches to a model and its optimizers, and has each step reviewed when it ends."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from types import FrameType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from pystate._common.hooks import UncopiedHook
from pystate._common.lines import calling_line
from pystate._common.wrappers import unwrapped
from pystate.monitor._exceptions import ExceptionExaminer
from pystate.monitor._exits import add_examiner, remove_examiner
from pystate.monitor._incidents.investigation import Investigator
from pystate.monitor._live.calls import never_compiled
from pystate.monitor._live.checks import Checks
from pystate.monitor._live.clipping import GradientProbes
from pystate.monitor._live.losses import LossSource
from pystate.monitor._live.observer import Observer, is_capturing
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.outputs import returned_losses
from pystate.monitor._live.raised import frames_of
from pystate.monitor._live.ranks import PollRequest
from pystate.monitor._live.step_scans import StepRanges
from pystate.monitor._live.update_meter import UpdateMeter
from pystate.monitor._options import Options
from pystate.monitor._review import Reviewer
from pystate.monitor._stacks.adapters import adapt_optimizers, may_be_taken_over
from pystate.monitor._stacks.ddp import follow_when_joined
from pystate.monitor._tape.live import LiveTape

T = TypeVar("T")
_CAPTURED = (
    "The optimizer's step is being captured in a CUDA graph. Its replays run no Python, so "
    "they are not watched. Leave the step out of the graph, or give the loss to pystate.scan."
)


class StepMonitor:
    """The hooks and state behind a `Watch`.

    The interceptors on the model refer to it, so it lives on if the user drops the `Watch`.
    """

    on_creation: ClassVar[list[Callable[["StepMonitor"], None]]] = []

    def __init__(
        self, investigator: Investigator, optimizers: list[Any], scaler: Any, options: Options
    ) -> None:
        self.investigator = investigator
        self.options = options
        self.is_closed = self.was_captured = False
        self.replays_closures = True
        """Whether an optimizer's closure goes through `run`. A trainer's callback turns this off
        if it passes its own step function to `run`."""
        model_index = self._model_index = investigator.model_index
        self.watched = adapt_optimizers(optimizers, model_index)
        self.optimizer_count = len(self.watched)
        probes = GradientProbes(self.watched)
        observer = self._observer = Observer(
            model_index,
            bool(optimizers),
            options.max_replay_bytes,
            self._before_call,
            self._after_call,
            self._after_exception,
            probes.during_backward,
        )
        self._checks = Checks(model_index, observer.scans, self.watched, scaler)
        update_meter = UpdateMeter(observer, probes)
        self.reviewer = Reviewer(
            investigator, observer, self._checks, update_meter, self.watched, options
        )
        # This check may warn, and warnings can be set to raise, so no hook is set before it.
        self.reviewer.alerter.after_load(0, self.watched, model=True)
        self._examiner = ExceptionExaminer(self.reviewer.faults, self.reviewer.response)
        self._has_been_called = self._has_updated = False

        self.hooks = ExitStack()
        self.hooks.callback(observer.detach)
        observer.index.attach()
        # nn.Module's method is called directly, because a TorchScript module's own refuses hooks.
        on_load = UncopiedHook(self.after_load)
        self.hooks.enter_context(
            nn.Module.register_load_state_dict_post_hook(model_index.model, on_load)
        )
        self._optimizer_hooks = self.hooks.enter_context(ExitStack())
        self._hook_optimizers()
        self.hooks.callback(follow_when_joined(self))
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
        """Turn the tape on. The tape and the kept calls then get half of the budget each."""
        if self.reviewer.tape is None and self.watched:
            half = self.options.max_replay_bytes / 2
            self._observer.calls.budget.limit = half
            self.options = self.reviewer.faults.options = self.options._replace(tape=True)
            self.reviewer.tape = LiveTape.join(self, half)
            self.hooks.callback(self.reviewer.tape.leave, self)

    def add_up_step_losses(self) -> None:
        """Sum the losses of a step function that divides them for gradient accumulation."""
        self._observer.losses.added_up.add(LossSource.STEP_FUNCTION)

    def use_scaler(self, scaler: Any) -> None:
        if self._checks.scaler is not scaler:
            self._checks.scaler = scaler
            self._checks.record_scaler_round()

    def run(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Call a step function, keep the call for a replay, and scan the loss that it returns."""
        observer = self._observer
        if self._is_idle() or observer.running is not None:
            return function(*args, **kwargs)
        call = observer.start(function, args, kwargs)
        faults_before = self.investigator.faults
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
        has_stepped = not observer.step_is_open
        is_loss_checked = has_stepped and any(watched.sees_loss for watched in self.watched)
        if self.investigator.faults == faults_before and not (observer.paused or is_loss_checked):
            losses = returned_losses(result)
            counted = [loss for loss in losses if self.watched or _is_scalar(loss)]
            self._add_losses(counted, LossSource.STEP_FUNCTION)
            if not losses:
                scalars = [pair for pair in model_losses if self.watched or _is_scalar(pair[1])]
                observer.scans.add_each("loss", scalars)
            if has_stepped:
                self.reviewer.review(replays_last_step=True)
            else:
                observer.await_outer_backward(call, result)
                self._after_call()
        return result

    def check(self, loss: Any) -> None:
        if self._is_idle():
            return
        self._add_losses([loss], LossSource.CHECKED)
        if self._observer.running is None:
            self.reviewer.loss_line = calling_line()
            if not self.watched:
                self.reviewer.review()

    def close(self) -> None:
        try:
            if not self.is_closed:
                self.reviewer.review(skipped=self._checks.scaler is not None, is_last=True)
                self.reviewer.finish()
        finally:
            self.detach()

    def detach(self) -> None:
        self.is_closed = True
        self.hooks.close()
        self.reviewer.tape = None

    def samples(self) -> list[StepRanges]:
        """The ranges of the latest sampled steps, and what the running step has scanned so far."""
        recent = self.reviewer.history.recent_samples()
        running = self._observer.scans.peek().ranges
        if not running.outputs:
            return recent
        return [*recent, StepRanges(self.reviewer.step, running.outputs, running.gradients)]

    def examine(
        self, error: BaseException, frames: list[FrameType], *, is_printed: bool = True
    ) -> None:
        reviewer = self.reviewer
        self._examiner.examine(error, frames, reviewer.step, reviewer.tape, is_printed=is_printed)

    def follow(self, wrappers: list[nn.Module], request: PollRequest) -> None:
        """Answer a poll while this rank waits in Join, if one of `wrappers` wraps our model."""
        ours = [wrapper for wrapper in wrappers if unwrapped(wrapper) in self._model_index.names]
        for wrapper in ours:
            self._observer.index.add_wrapper(wrapper)
        if ours:
            self.reviewer.follow(request)

    def before_backward(self, losses: list[Tensor]) -> None:
        """Scan the tensors that backward starts from, which the tape reports.

        If several watches share the tape, their losses cannot be told apart, so none is scanned.
        """
        tape = self.reviewer.tape
        if tape is not None and len(tape.users) == 1 and not self._observer.paused:
            self._observer.scans.add_each("loss", [("backward", loss) for loss in losses])
            for loss in filter(_is_scalar, losses):
                self._observer.losses.add(LossSource.BACKWARD, loss)

    def before_own_backward(self, loss: Tensor) -> None:
        """Scan the loss that is given to an engine's own `backward` method, such as DeepSpeed's."""
        if not self._is_idle():
            self._observer.scans.add_each("loss", [("", loss)])
            self._observer.losses.add(LossSource.ENGINE, loss)
            if self.reviewer.tape is not None:
                self.reviewer.tape.record_backward(loss)

    def after_load(self, loaded: Any, *_: object) -> None:
        self.reviewer.after_load(loaded)

    def before_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> Any:
        """Review the step before the optimizer applies it. This is the optimizer's pre-hook.

        With a closure, the gradients do not exist yet. The hook then returns new arguments for
        `step`, with a closure that reviews after each evaluation.
        """
        if is_capturing():
            self.was_captured = True
            self.reviewer.notices.report_blind_spot(_CAPTURED)
        is_first = not self._has_updated
        self._has_updated = True
        if self._is_idle() or (is_first and self._follow_takeover()):
            return None
        watched.update_is_proven = False
        tape = self.reviewer.tape
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)

        reviews = count()
        is_shared = len(self.watched) > 1

        def review() -> None:
            self.reviewer.review(watched, replays_last_step=is_shared, is_repeat=next(reviews) > 0)
            if tape is not None:
                tape.pause()

        if not callable(closure):
            review()
            return None

        def watched_closure() -> Any:
            if tape is not None:
                tape.resume()
            loss = self.run(closure, (), {}) if self.replays_closures else closure()
            review()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def after_update(self, watched: WatchedOptimizer, args: Any, kwargs: Any) -> None:
        if not self._is_idle():
            if self.reviewer.tape is not None:
                self.reviewer.tape.resume()
            self.reviewer.after_update(watched)

    def _is_idle(self) -> bool:
        return self._observer.paused or is_capturing()

    def _hook_optimizers(self) -> None:
        for watched in self.watched:
            for handle in watched.hook(self):
                self._optimizer_hooks.enter_context(handle)
            if watched.wrapper is not None:
                self._observer.index.add_wrapper(watched.wrapper)
            for blind_spot in watched.blind_spots():
                self.reviewer.notices.report_blind_spot(blind_spot)

    def _follow_takeover(self) -> bool:
        """Move the hooks if a library has wrapped our optimizer since the watch began.

        Returns whether the hooks were moved.
        """
        if not may_be_taken_over() or any(watched.wrapper is not None for watched in self.watched):
            return False
        adapters = adapt_optimizers(
            [watched.optimizer for watched in self.watched], self._model_index
        )
        if all(adapter.wrapper is None for adapter in adapters):
            return False
        self._optimizer_hooks.close()
        self.watched[:] = adapters
        self._hook_optimizers()
        return True

    def _add_losses(self, losses: list[Any], source: LossSource) -> None:
        """Scan each loss. Only the first one's value is recorded, for metrics and spikes."""
        for index, loss in enumerate(losses):
            if isinstance(loss, float):
                loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
            self._observer.scans.add("loss", "", loss)
            if self.watched and index == 0:
                self._observer.losses.add(source, loss)
            if self.reviewer.tape is not None:
                self.reviewer.tape.add_loss(loss)

    def _before_call(self, module: nn.Module | None) -> bool:
        """Prepare for an outermost call, and return whether that call is sampled."""
        if not self._has_been_called:
            self._has_been_called = True
            self._follow_takeover()
        self.reviewer.before_call(module)
        self._observer.wants_probe = self.reviewer.is_probed and self._observer.probe is None
        return self.reviewer.is_sampled

    def _after_call(self) -> None:
        """Review the call if there is no optimizer: in inference, each call is a step."""
        if not self.watched:
            try:
                self.reviewer.review()
            finally:
                self.reviewer.step += 1

    @never_compiled
    def _after_exception(self, error: BaseException) -> None:
        self.examine(error, frames_of(error))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float) or value.ndim == 0
