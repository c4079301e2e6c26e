"""Stock callbacks that stop a run or write its results. Only the main process writes."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable, Collection
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from pystate._common.checks import whole_number
from pystate._common.distributed import has_dtensors, is_dtensor
from pystate._common.files import replacing, write_text
from pystate._common.nested import map_leaves
from pystate.trainer._context import Context
from pystate.trainer._folders import get_checkpoint_path, get_metric_path
from pystate.trainer._monitoring import check_monitor, choose_mode, improves, monitored
from pystate.trainer._protocols import Callback
from pystate.trainer._registry import load_json
from pystate.trainer._status import epoch_results

Period = int | Collection[int]


class EarlyStopping(Callback):
    """Stops when `patience` validations in a row have not beaten the best by over `min_delta`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.monitor, self.mode = monitor, choose_mode(mode, monitor, "EarlyStopping")
        self.patience = whole_number(patience, "EarlyStopping: patience", 0)
        self.min_delta = min_delta
        self.best: float | None = None
        self.waited = 0
        self._judged_step: int | None = None

    def begin(self, ctx: Context) -> None:
        if ctx._flow.training:
            check_monitor(ctx, self.monitor, "EarlyStopping")
            if ctx.global_step == 0:
                self.best, self.waited, self._judged_step = None, 0, None
            self._stop_if_due(ctx)

    def validation_end(self, ctx: Context) -> None:
        if ctx.global_step != self._judged_step:
            value, self._judged_step = (
                monitored(ctx, self.monitor, "EarlyStopping"),
                ctx.global_step,
            )
            better = improves(value, self.best, self.mode, self.min_delta)
            self.best, self.waited = (value, 0) if better else (self.best, self.waited + 1)
            self._stop_if_due(ctx)

    epoch_end = validation_end

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "waited", "_judged_step")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _stop_if_due(self, ctx: Context) -> None:
        if self.waited >= max(self.patience, 1):
            ctx.stop()


class TimeLimit(Callback):
    """Stops after the optimizer step in which the time runs out, counted from `train`'s start."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not self.seconds >= 0:
            raise ValueError(f"TimeLimit: seconds is {seconds!r}, but must be 0 or more.")
        self._deadline = math.inf

    def begin(self, ctx: Context) -> None:
        self._deadline = time.monotonic() + self.seconds

    def step_end(self, ctx: Context) -> None:
        if time.monotonic() >= self._deadline:
            ctx.stop()

    epoch_end = step_end


class SaveCheckpoint(Callback):
    """Saves with torch.save, every `save_per` epochs or after the listed ones, counted from 1.

    One item is saved bare, and several in a dict. To resume a run, use Checkpoint.
    """

    def __init__(
        self,
        save_per: Period,
        checkpoint_name: str | Callable[[Context], str] | None = None,
        save_model: bool = True,
        save_optimizer: bool = False,
        save_epoch: bool = False,
    ) -> None:
        if not (save_model or save_optimizer or save_epoch):
            raise ValueError("SaveCheckpoint has nothing to save: set one of its save_ arguments.")
        self.save_per, self.checkpoint_name = _checked(save_per), checkpoint_name
        self.save_model, self.save_optimizer, self.save_epoch = (
            save_model,
            save_optimizer,
            save_epoch,
        )

    def begin(self, ctx: Context) -> None:
        get_checkpoint_path()

    def epoch_end(self, ctx: Context) -> None:
        if not _is_due(ctx, self.save_per):
            return
        items: dict[str, Any] = {}
        if self.save_model:
            items["model"] = ctx.model.state_dict()
        if self.save_optimizer:
            items["optimizer"] = ctx.run.optimizer.state_dict()
        if self.save_epoch:
            items["epoch"] = ctx.epoch.current + 1
        if has_dtensors(ctx.model):
            items = map_leaves(lambda _, x: x.full_tensor() if is_dtensor(x) else x, items)
        name = self.checkpoint_name or f"checkpoint_{ctx.epoch.current + 1}.pth"
        path = Path(get_checkpoint_path(), name(ctx) if callable(name) else name)

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                torch.save(items if len(items) > 1 else next(iter(items.values())), draft)

        ctx._flow.team.on_main(write)


class SaveMetrics(Callback):
    """Adds each epoch's results to a JSON array: at `path`, or by default in the output folder."""

    def __init__(
        self,
        save_train: bool = True,
        save_eval: bool = True,
        save_per: Period = 1,
        *,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.save_train, self.save_eval, self.save_per = save_train, save_eval, _checked(save_per)
        self.path = path
        self._rows: list[Any] = []
        self._resumed: int | None = None

    def begin(self, ctx: Context) -> None:
        # Rows after the checkpoint's are of epochs that will run again.
        self._rows, self._resumed = ctx._flow.team.on_main(self._read)[: self._resumed], None

    def epoch_end(self, ctx: Context) -> None:
        if _is_due(ctx, self.save_per):
            results = epoch_results(ctx, self.save_train, self.save_eval)
            # JSON has no NaN.
            self._rows.append(
                {name: x if math.isfinite(x) else None for name, x in results.items()}
            )
            ctx._flow.team.on_main(
                lambda: write_text(self._file(), json.dumps(self._rows, indent=1))
            )

    def state_dict(self) -> dict[str, Any]:
        return {"rows": len(self._rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state["rows"]

    def _file(self) -> Path:
        return Path(self.path or get_metric_path())

    def _read(self) -> list[Any]:
        file = self._file()
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = load_json(file) if file.exists() and file.stat().st_size else []
        if not isinstance(rows, list):
            raise ValueError(f"{file} holds no JSON array. Move it away, or choose another path.")
        return rows


class TensorBoard(Callback):
    """Logs each epoch's and validation's results, and every `every_steps` the loss and the rate."""

    def __init__(self, log_dir: str | os.PathLike[str], every_steps: int = 10) -> None:
        self.log_dir = log_dir
        self.every_steps = whole_number(every_steps, "TensorBoard: every_steps", 1)
        self._writer: Any = None

    def begin(self, ctx: Context) -> None:
        if ctx._flow.team.rank > 0 or not ctx._flow.training:
            return
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError:
            warnings.warn("Nothing is logged to TensorBoard: pip install tensorboard", stacklevel=2)
            return
        self._writer = SummaryWriter(os.fspath(self.log_dir), purge_step=ctx.global_step + 1)

    def step_end(self, ctx: Context) -> None:
        if (
            self._writer is not None
            and ctx.step.updated
            and ctx.global_step % self.every_steps == 0
        ):
            rate = float(ctx.run.optimizer.param_groups[0]["lr"])
            self._log(ctx, {"batch_loss": ctx.step.loss.item(), "lr": rate})

    def epoch_end(self, ctx: Context) -> None:
        self._log(ctx, epoch_results(ctx))

    def validation_end(self, ctx: Context) -> None:
        self._log(ctx, epoch_results(ctx, train=False))

    def end(self, ctx: Context) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _log(self, ctx: Context, results: dict[str, float]) -> None:
        for name, value in results.items() if self._writer is not None else ():
            self._writer.add_scalar(name, value, ctx.global_step)


def _checked(period: Period) -> Period:
    return period if isinstance(period, Collection) else whole_number(period, "save_per", 1)


def _is_due(ctx: Context, period: Period) -> bool:
    epoch: int = ctx.epoch.current + 1
    return epoch in period if isinstance(period, Collection) else epoch % period == 0
