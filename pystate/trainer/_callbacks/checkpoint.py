import os
import signal
import threading
from pathlib import Path
from typing import Any

from pystate._common.checks import whole_number
from pystate._common.formats import NewerFormat
from pystate.trainer._callbacks import checkpoint_folder, checkpoint_state
from pystate.trainer._core.best_metric import check_monitor, choose_mode, improves, monitored
from pystate.trainer._core.context import Context
from pystate.trainer._core.protocols import LastCallback
from pystate.trainer._core.run_state import TERMINATE


class Checkpoint(LastCallback):
    """Saves all that `train(resume_from=directory)` needs to go on as if it had never stopped.

    It saves after each epoch, when training stops early, and on SIGTERM, after which it exits.

    Args:
        every_steps: Save after this many optimizer steps too.
        keep_last: Delete all but this many of the newest, and the best.
        monitor: The result, such as "val_loss", by which one is the best.
        mode: "min" or "max". By default losses and errors are better low, and all else high.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every_steps: int | None = None,
        keep_last: int | None = None,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        self.directory = Path(directory).absolute()
        self.every_steps = every_steps and whole_number(every_steps, "Checkpoint: every_steps", 1)
        self.keep_last = keep_last and whole_number(keep_last, "Checkpoint: keep_last", 1)
        if 0 in (every_steps, keep_last):
            raise ValueError("Checkpoint: every_steps and keep_last must be 1 or more, or None.")
        self.monitor, self.mode = monitor, choose_mode(mode, monitor, "Checkpoint")
        self._score: dict[str, Any] | None = None  # of a validation since the last save
        self._earlier_handler: Any = None

    @property
    def latest(self) -> Path | None:
        return next(reversed(checkpoint_folder.list_checkpoints(self.directory)), None)

    @property
    def best(self) -> Path | None:
        return self._find_best()[0]

    def begin(self, ctx: Context) -> None:
        if not ctx._run_state.training:
            return
        check_monitor(ctx, self.monitor, "Checkpoint")
        ctx._run_state.ranks.on_main(lambda: self.directory.mkdir(parents=True, exist_ok=True))
        if threading.current_thread() is threading.main_thread():
            run_state = ctx._run_state
            earlier = signal.signal(signal.SIGTERM, lambda *_: run_state.request_stop(TERMINATE))
            self._earlier_handler = signal.SIG_DFL if earlier is None else earlier
            run_state.catches_sigterm = True

    def end(self, ctx: Context) -> None:
        if self._earlier_handler is not None and ctx._run_state.training:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler, ctx._run_state.catches_sigterm = None, False

    def validation_end(self, ctx: Context) -> None:
        self._score = self._current_score(ctx)

    def step_end(self, ctx: Context) -> None:
        step, run_state = ctx.step, ctx._run_state
        if not step.updated:
            return
        stopping, score, self._score = run_state.stopping(), self._score, None
        if step.current + 1 == step.total and stopping != TERMINATE:
            return  # the end of the epoch follows
        due = stopping or (self.every_steps and run_state.steps % self.every_steps == 0)
        if due or (score and run_state.ranks.on_main(lambda: self._is_best(score))):
            self._save(ctx, False, score)

    def epoch_end(self, ctx: Context) -> None:
        run_state, score = ctx._run_state, self._current_score(ctx)
        run_state.stopping()  # settled now, so that a later SIGTERM waits for the next save
        if run_state.epoch_is_whole:
            self._save(ctx, True, score)
        elif score:  # the weights are those of the save at the stop
            run_state.ranks.on_main(lambda: self._rescore(score))

    def _current_score(self, ctx: Context) -> dict[str, Any] | None:
        if self.monitor is None:
            return None
        return {"name": self.monitor, "value": repr(monitored(ctx, self.monitor, "Checkpoint"))}

    def _rescore(self, score: dict[str, Any]) -> None:
        if latest := self.latest:
            checkpoint_folder.set_score(latest, score)

    def _is_best(self, score: dict[str, Any]) -> bool:
        return improves(float(score["value"]), self._find_best()[1], self.mode)

    def _find_best(self) -> tuple[Path | None, float | None]:
        best: tuple[Path | None, float | None] = None, None
        for folder in checkpoint_folder.list_checkpoints(self.directory):
            try:
                score = checkpoint_folder.read_index(folder)["score"]
                if score and score["name"] == self.monitor:
                    value = float(score["value"])
                    best = (folder, value) if improves(value, best[1], self.mode) else best
            except NewerFormat:
                raise  # or it would be pruned
            except ValueError:
                continue
        return best

    def _save(self, ctx: Context, at_epoch_end: bool, score: dict[str, Any] | None) -> None:
        checkpoint_state.save(ctx, self.directory, at_epoch_end, score)
        if self.keep_last:
            ctx._run_state.ranks.on_main(self._prune)

    def _prune(self) -> None:
        best = self.best
        for folder in checkpoint_folder.list_checkpoints(self.directory)[: -(self.keep_last or 1)]:
            if folder != best:
                checkpoint_folder.remove(folder)
