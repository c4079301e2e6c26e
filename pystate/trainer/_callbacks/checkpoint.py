import math
import os
import signal
import threading
from pathlib import Path
from typing import Any

from pystate._common.checks import whole_number
from pystate._common.formats import NewerFormat
from pystate.trainer._callbacks import checkpoint_folder, saving
from pystate.trainer._core.best_metric import (
    check_monitor,
    choose_mode,
    improves,
    known_mode,
    monitored,
)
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
        mode: "min" or "max". It is needed for a name that pystate does not know, such as
            "val_quality". Without it, both the highest and the lowest are kept.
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
        remark = " It deletes neither the highest nor the lowest."
        self.monitor, self.mode = monitor, choose_mode(mode, monitor, "Checkpoint", remark)
        self._is_mode_known = bool(mode or known_mode(monitor))
        self._verified = checkpoint_folder.Verified()
        self._score: dict[str, Any] | None = None  # of a validation since the last save
        self._earlier_handler: Any = None

    @property
    def latest(self) -> Path | None:
        return next(reversed(checkpoint_folder.list_checkpoints(self.directory)), None)

    @property
    def best(self) -> Path | None:
        return self._find_best(self.mode)[0]

    @property
    def _kept_modes(self) -> tuple[str, ...]:
        return (self.mode,) if self._is_mode_known else ("min", "max")

    def begin(self, ctx: Context) -> None:
        if not ctx._run_state.training:
            return
        check_monitor(ctx, self.monitor, "Checkpoint")
        run_state = ctx._run_state
        run_state.ranks.on_main(lambda: saving.prepare(ctx, self.directory))
        # One handler serves every Checkpoint.
        if threading.current_thread() is threading.main_thread() and not run_state.catches_sigterm:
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
        value = float(score["value"])
        return any(improves(value, self._find_best(mode)[1], mode) for mode in self._kept_modes)

    def _find_best(self, mode: str) -> tuple[Path | None, float | None]:
        """Of those that are whole. Of equals it is the oldest."""
        scores = {}
        for folder in checkpoint_folder.list_checkpoints(self.directory):
            try:
                score = checkpoint_folder.read_index(folder)["score"]
                if score and score["name"] == self.monitor:
                    scores[folder] = float(score["value"])
            except NewerFormat:
                raise  # Otherwise it would be pruned.
            except ValueError:
                continue
        ranked = [item for item in scores.items() if not math.isnan(item[1])]
        ranked.sort(key=lambda item: item[1], reverse=mode == "max")
        return next((item for item in ranked if self._verified.has_whole(item[0])), (None, None))

    def _save(self, ctx: Context, at_epoch_end: bool, score: dict[str, Any] | None) -> None:
        saving.save(ctx, self.directory, at_epoch_end, score, self._verified)
        if self.keep_last:
            ctx._run_state.ranks.on_main(lambda: self._prune(ctx))

    def _prune(self, ctx: Context) -> None:
        """One that is damaged counts neither as the best nor among the newest."""
        savers = [one for one in ctx.run.callbacks.flattened() if isinstance(one, Checkpoint)]
        sharing = {self, *(one for one in savers if one.directory == self.directory)}
        best = {one._find_best(mode)[0] for one in sharing for mode in one._kept_modes}
        newer = 0
        for folder in reversed(checkpoint_folder.list_checkpoints(self.directory)):
            if newer != self.keep_last:
                newer += 1 if self._verified.has_whole(folder) else 0
            elif folder not in best:
                checkpoint_folder.remove(folder)
