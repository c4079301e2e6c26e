"""The handlers that loop over epochs and batches, set up a pass, and call the callbacks' hooks."""

import itertools
import time

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler, HandlerContainer, TorchGrad
from pystate.trainer._core.run_state import TERMINATE
from pystate.trainer._core.status import epoch_results, proxy_status, restore_training_modes
from pystate.trainer._data.feed import Feed
from pystate.trainer._data.workers import shielding_workers
from pystate.trainer._handlers.ddp import reshard
from pystate.trainer._handlers.position import training_feed
from pystate.trainer._torch_lib.base import NOTHING

EXIT_ON_SIGTERM = 143


class EpochIterationHandler(HandlerContainer):
    """Runs its children once per epoch, until `ctx.epoch.total` is reached or training stops.

    Args:
        handlers: The children: a handler, a sequence of them, or None.
    """

    def handle(self, ctx: Context) -> None:
        run_state, total = ctx._run_state, ctx.epoch.total
        first = run_state.first_epoch
        epochs = itertools.count(first) if total is NOTHING else range(first, total)
        for ctx.epoch.current in epochs:
            resumes_mid_epoch = run_state.resume and run_state.resume["batches_done"]
            if not resumes_mid_epoch and _stops(ctx):
                break
            super().handle(ctx)
        _stops(ctx)


class IterationHandler(HandlerContainer):
    """Runs its children for each of this rank's batches of `ctx.dataset`.

    It puts the batch and its position in `ctx.step`, and calls `start_pass` and `end_pass` on every
    handler inside it. Autograd is on only in training. If there is no dataset it does nothing, and
    a loader that gives no batch raises ValueError.

    Args:
        handlers: The children: a handler, a sequence of them, or None.
    """

    @TorchGrad
    def handle(self, ctx: Context) -> None:
        if ctx.dataset is NOTHING:
            return
        run_state = ctx._run_state
        step = ctx.step
        phase = str(ctx.status)
        training = phase == "TRAIN"
        handlers = self.find_all(Handler)
        step.initialize()
        with shielding_workers(ctx.dataset if run_state.catches_sigterm else None):
            feed = training_feed(ctx) if training else Feed(ctx.dataset, run_state.ranks, phase, 0)
        done = run_state.batches_done if training else 0
        step.total = feed.total
        for handler in handlers:
            handler.start_pass(ctx)

        is_resumed = training and (done > 0 or run_state.remainder is not None)
        stopped = is_resumed and done != feed.total and _stops(ctx)
        for step.batch, step.filler in () if stopped else feed:
            step.current = done
            step.total = feed.total
            step.progress = done, feed.total
            step.time = time.time()
            step.updated = False
            step.weight = NOTHING
            done += 1
            if training:
                run_state.batches_done = done
            for handler in self:
                handler(ctx)
            # After the last batch, let the loop end by itself so that the sampler finishes as
            # usual.
            if step.updated and _stops(ctx) and done != feed.total:
                stopped = True
                break
        if done == 0 and not is_resumed:
            raise ValueError(
                f"The loader for {phase.lower()} gave no batch. Check that its dataset is not "
                "empty or shorter than a batch with drop_last, and is not an exhausted generator."
            )
        if training:
            run_state.epoch_completed = not stopped
        else:
            reshard(ctx.model)
        for handler in handlers:
            handler.end_pass(ctx)


class StatusHandler(Handler):
    """Starts a phase: it sets `ctx.status`, and puts the model in that phase's mode.

    Args:
        status: "train", "val", "eval", "predict", or another name in `proxy_status`.

    Raises:
        ValueError: `status` is not registered.
    """

    def __init__(self, status: str = "train") -> None:
        proxy_status.get(status)  # This raises for an unknown name.
        self.status = status

    def handle(self, ctx: Context) -> None:
        ctx.status = proxy_status.build(self.status)
        ctx.status.set_model_mode(ctx)


class DatasetHandler(Handler):
    """Gets the current phase's loader from its `DataProvider`, and puts it in `ctx.dataset`."""

    def handle(self, ctx: Context) -> None:
        ctx.status.get_dataset(ctx)


class BeginHandler(Handler):
    """Calls the callbacks' `begin` hook."""

    def handle(self, ctx: Context) -> None:
        ctx.inner.ended = False
        ctx.run.callbacks.begin(ctx)


class EndHandler(Handler):
    """Calls the callbacks' `end` hook."""

    def handle(self, ctx: Context) -> None:
        ctx.inner.ended = True
        ctx.run.callbacks.end(ctx)


class EpochBeginHandler(Handler):
    """Calls the callbacks' `epoch_begin` hook, after undoing the eval mode of a validation."""

    def handle(self, ctx: Context) -> None:
        if ctx.inner.training_modes is not NOTHING:
            # Do this first, or it would later undo a callback's eval() on a submodule.
            restore_training_modes(ctx)
        ctx.run.callbacks.epoch_begin(ctx)


class EpochEndHandler(Handler):
    """Appends the epoch's results to `ctx.history`, and calls the callbacks' `epoch_end` hook."""

    def handle(self, ctx: Context) -> None:
        ctx.history.append(epoch_results(ctx))
        ctx._run_state.epochs_ended += 1
        ctx.run.callbacks.epoch_end(ctx)


class StepBeginHandler(Handler):
    """Calls the callbacks' `step_begin` hook."""

    def handle(self, ctx: Context) -> None:
        if (callbacks := ctx.run.callbacks) is not NOTHING:
            callbacks.step_begin(ctx)


class StepEndHandler(Handler):
    """Calls the callbacks' `step_end` hook."""

    def handle(self, ctx: Context) -> None:
        if (callbacks := ctx.run.callbacks) is not NOTHING:
            callbacks.step_end(ctx)


def _stops(ctx: Context) -> bool:
    """Whether training should stop now. After SIGTERM, this exits the process instead."""
    level = ctx._run_state.stopping()
    if level == TERMINATE:
        raise SystemExit(EXIT_ON_SIGTERM)
    return bool(level)
