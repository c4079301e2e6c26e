"""The `Checkpoint` callback, which decides when to save and which checkpoints to keep."""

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
    """Saves all that `train(resume_from=directory)` needs to continue as if it had not stopped.

    It saves after each epoch, when training stops early, and after a mid-epoch validation that is
    the best so far. On SIGTERM it saves after the running step, and the process then exits with
    status 143. Each checkpoint is a folder that is written atomically, without pickle. This
    callback runs after all the others.

    Args:
        directory: The folder that holds the checkpoints. All ranks must be able to reach it.
        every_steps: Also save every this many optimizer steps.
        keep_last: Keep this many of the newest checkpoints and the best one, and delete the rest.
            None keeps all.
        monitor: The result that decides which checkpoint is the best, such as "val_loss". With None
            there is no best one.
        mode: "min" or "max", whichever is better for `monitor`. None infers it from the name. For
            an unknown name such as "val_quality", it then warns, and keeps both the highest and the
            lowest.

    Raises:
        ValueError: `every_steps` or `keep_last` is below 1, or `mode` is unknown.

    Example:
        >>> import torch
        >>> from pystate.trainer import Checkpoint, Proxy
        >>> batches = [(torch.ones(4, 2), torch.zeros(4, 1))] * 3
        >>> proxy = Proxy(torch.nn.Linear(2, 1)).build(loss=torch.nn.MSELoss(), optimizer="sgd")
        >>> checkpoint = Checkpoint("run", keep_last=2)
        >>> history = proxy.train(batches, 1, callbacks=checkpoint)
        >>> checkpoint.latest.name
        '000001-step-3'
        >>> history = proxy.train(batches, 2, callbacks=checkpoint, resume_from="run")
        >>> checkpoint.latest.name
        '000002-step-6'
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every_steps: int | None = None,
        keep_last: int | None = None,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.every_steps = every_steps and whole_number(every_steps, "Checkpoint: every_steps", 1)
        self.keep_last = keep_last and whole_number(keep_last, "Checkpoint: keep_last", 1)
        if 0 in (every_steps, keep_last):
            raise ValueError("Checkpoint: every_steps and keep_last must be 1 or more, or None.")
        remark = " It deletes neither the highest nor the lowest."
        self.monitor = monitor
        self.mode = choose_mode(mode, monitor, "Checkpoint", remark)
        self._is_mode_known = bool(mode or known_mode(monitor))
        self._verified = checkpoint_folder.VerifiedFiles()
        self._score: dict[str, Any] | None = None  # From a validation in the current step.
        self._earlier_handler: Any = None

    @property
    def latest(self) -> Path | None:
        """The folder of the newest checkpoint, or None. It is not checked for damage."""
        return next(reversed(checkpoint_folder.list_checkpoints(self.directory)), None)

    @property
    def best(self) -> Path | None:
        """The folder of the intact checkpoint with the best `monitor` result, or None."""
        return self._find_best(self.mode)[0]

    @property
    def _kept_modes(self) -> tuple[str, ...]:
        return (self.mode,) if self._is_mode_known else ("min", "max")

    def begin(self, ctx: Context) -> None:
        """If `ctx` is training, check `monitor`, create the directory, and catch SIGTERM."""
        if not ctx._run_state.training:
            return
        check_monitor(ctx, self.monitor, "Checkpoint")
        run_state = ctx._run_state
        run_state.ranks.on_main(lambda: saving.prepare(ctx, self.directory))
        # One signal handler serves every Checkpoint of the run.
        if threading.current_thread() is threading.main_thread() and not run_state.catches_sigterm:
            earlier = signal.signal(signal.SIGTERM, lambda *_: run_state.request_stop(TERMINATE))
            self._earlier_handler = signal.SIG_DFL if earlier is None else earlier
            run_state.catches_sigterm = True

    def end(self, ctx: Context) -> None:
        """Restore the earlier SIGTERM handler when the training of `ctx` ends."""
        if self._earlier_handler is not None and ctx._run_state.training:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            self._earlier_handler = None
            ctx._run_state.catches_sigterm = False

    def validation_end(self, ctx: Context) -> None:
        """Record the monitored result in `ctx.epoch`, for the `step_end` that follows."""
        self._score = self._current_score(ctx)

    def step_end(self, ctx: Context) -> None:
        """Save `ctx` if `every_steps` is due, training stops, or a validation was the best."""
        step, run_state = ctx.step, ctx._run_state
        if not step.updated:
            return
        stopping = run_state.stopping()
        score = self._score
        self._score = None
        if step.current + 1 == step.total and stopping != TERMINATE:
            return  # `epoch_end` follows, and saves.
        due = stopping or (self.every_steps and run_state.steps % self.every_steps == 0)
        if due or (score and run_state.ranks.on_main(lambda: self._is_best(score))):
            self._save(ctx, at_epoch_end=False, score=score)

    def epoch_end(self, ctx: Context) -> None:
        """Save `ctx` after a completed epoch. After an early stop, score the last checkpoint."""
        run_state = ctx._run_state
        score = self._current_score(ctx)
        # The ranks settle the stop level now, so that a later SIGTERM waits for the next save.
        run_state.stopping()
        if run_state.epoch_completed:
            self._save(ctx, at_epoch_end=True, score=score)
        elif score:  # The checkpoint that was saved at the stop already has these weights.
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
        """The best intact checkpoint and its score. In a tie, the oldest wins."""
        scores = {}
        for folder in checkpoint_folder.list_checkpoints(self.directory):
            try:
                score = checkpoint_folder.read_index(folder)["score"]
                if score and score["name"] == self.monitor:
                    scores[folder] = float(score["value"])
            except NewerFormat:
                raise  # Otherwise this checkpoint would be pruned as damaged.
            except ValueError:
                continue
        ranked = [item for item in scores.items() if not math.isnan(item[1])]
        ranked.sort(key=lambda item: item[1], reverse=mode == "max")
        return next((item for item in ranked if self._verified.is_intact(item[0])), (None, None))

    def _save(self, ctx: Context, at_epoch_end: bool, score: dict[str, Any] | None) -> None:
        saving.save(ctx, self.directory, at_epoch_end, score, self._verified)
        if self.keep_last:
            ctx._run_state.ranks.on_main(lambda: self._prune(ctx))

    def _prune(self, ctx: Context) -> None:
        """Delete old checkpoints. A damaged one counts neither as the best nor as a recent one."""
        callbacks = ctx.run.callbacks.flattened()
        savers = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
        sharing = {self, *(saver for saver in savers if saver.directory == self.directory)}
        best = {saver._find_best(mode)[0] for saver in sharing for mode in saver._kept_modes}
        kept = 0
        for folder in reversed(checkpoint_folder.list_checkpoints(self.directory)):
            if kept != self.keep_last:
                if self._verified.is_intact(folder):
                    kept += 1
            elif folder not in best:
                checkpoint_folder.remove(folder)
