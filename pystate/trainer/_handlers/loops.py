"""The handlers that repeat their children, and those that set a pass up."""

import itertools
import time

from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler, HandlerContainer, TorchGrad
from pystate.trainer._core.run_state import TERMINATE
from pystate.trainer._core.status import epoch_results, proxy_status, restore_training_modes
from pystate.trainer._data.feed import Feed
from pystate.trainer._data.workers import sparing_workers
from pystate.trainer._handlers.ddp import reshard
from pystate.trainer._handlers.position import training_feed
from pystate.trainer._torch_lib.base import NOTHING

EXIT_ON_SIGTERM = 143


class EpochIterationHandler(HandlerContainer):
    def handle(self, ctx: Context) -> None:
        run_state, total = ctx._run_state, ctx.epoch.total
        first = run_state.first_epoch
        for ctx.epoch.current in (
            itertools.count(first) if total is NOTHING else range(first, total)
        ):
            if not (run_state.resume and run_state.resume["batches_done"]) and _stops(ctx):
                break
            super().handle(ctx)
        _stops(ctx)


class IterationHandler(HandlerContainer):
    """Runs its children for each batch of `ctx.dataset`."""

    @TorchGrad
    def handle(self, ctx: Context) -> None:
        if ctx.dataset is NOTHING:
            return
        run_state, step, phase = ctx._run_state, ctx.step, str(ctx.status)
        training, handlers = phase == "TRAIN", self.find_all(Handler)
        step.initialize()
        with sparing_workers(ctx.dataset if run_state.catches_sigterm else None):
            feed = training_feed(ctx) if training else Feed(ctx.dataset, run_state.ranks, phase, 0)
        done, step.total = run_state.batches_done if training else 0, feed.total
        for handler in handlers:
            handler.start_pass(ctx)

        is_resumed = training and (done > 0 or run_state.remainder is not None)
        stopped = is_resumed and done != feed.total and _stops(ctx)
        for step.batch, step.filler in () if stopped else feed:
            step.current, step.total = step.progress = done, feed.total
            step.time, step.updated, step.weight = time.time(), False, NOTHING
            done += 1
            if training:
                run_state.batches_done = done
            for handler in self:
                handler(ctx)
            # At the last batch the loop ends by itself, so that a sampler ends as it always does.
            if step.updated and _stops(ctx) and done != feed.total:
                stopped = True
                break
        if done == 0 and not is_resumed:
            raise ValueError(
                f"The loader for {phase.lower()} gave no batch. Check that its dataset is not "
                "empty or shorter than a batch with drop_last, and is no used-up generator."
            )
        if training:
            run_state.epoch_is_whole = not stopped
        else:
            reshard(ctx.model)
        for handler in handlers:
            handler.end_pass(ctx)


class StatusHandler(Handler):
    def __init__(self, status: str = "train") -> None:
        proxy_status.get(status)
        self.status = status

    def handle(self, ctx: Context) -> None:
        ctx.status = proxy_status.build(self.status)
        ctx.status.set_model_mode(ctx)


class DatasetHandler(Handler):
    def handle(self, ctx: Context) -> None:
        ctx.status.get_dataset(ctx)


class BeginHandler(Handler):
    def handle(self, ctx: Context) -> None:
        ctx.inner.ended = False
        ctx.run.callbacks.begin(ctx)


class EndHandler(Handler):
    def handle(self, ctx: Context) -> None:
        ctx.inner.ended = True
        ctx.run.callbacks.end(ctx)


class EpochBeginHandler(Handler):
    def handle(self, ctx: Context) -> None:
        if ctx.inner.training_modes is not NOTHING:
            restore_training_modes(ctx)  # or a callback's eval() of one part would not show
        ctx.run.callbacks.epoch_begin(ctx)


class EpochEndHandler(Handler):
    def handle(self, ctx: Context) -> None:
        ctx.history.append(epoch_results(ctx))
        ctx._run_state.epochs_ended += 1
        ctx.run.callbacks.epoch_end(ctx)


class StepBeginHandler(Handler):
    def handle(self, ctx: Context) -> None:
        if (callbacks := ctx.run.callbacks) is not NOTHING:
            callbacks.step_begin(ctx)


class StepEndHandler(Handler):
    def handle(self, ctx: Context) -> None:
        if (callbacks := ctx.run.callbacks) is not NOTHING:
            callbacks.step_end(ctx)


def _stops(ctx: Context) -> bool:
    level = ctx._run_state.stopping()
    if level == TERMINATE:
        raise SystemExit(EXIT_ON_SIGTERM)
    return bool(level)
