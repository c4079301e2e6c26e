"""Callbacks that write a run's results. Only the main process writes."""

import json
import math
import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from pystate._common.checks import whole_number
from pystate._common.distributed import has_dtensors, is_dtensor
from pystate._common.files import replacing, write_text
from pystate._common.nested import map_leaves
from pystate.trainer._core.context import Context
from pystate.trainer._core.protocols import Callback
from pystate.trainer._core.status import epoch_results
from pystate.trainer._torch_lib.folders import get_checkpoint_path, get_metric_path
from pystate.trainer._torch_lib.registry import load_json

Period = int | Collection[int]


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

        ctx._run_state.ranks.on_main(write)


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
        self._rows, self._resumed = ctx._run_state.ranks.on_main(self._read)[: self._resumed], None

    def epoch_end(self, ctx: Context) -> None:
        if _is_due(ctx, self.save_per):
            results = epoch_results(ctx, self.save_train, self.save_eval)
            # JSON has no NaN.
            self._rows.append(
                {name: x if math.isfinite(x) else None for name, x in results.items()}
            )
            ctx._run_state.ranks.on_main(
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
        if ctx._run_state.ranks.rank > 0 or not ctx._run_state.training:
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
