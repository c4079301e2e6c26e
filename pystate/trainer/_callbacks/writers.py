"""Callbacks that write a run's results. Only the main process writes."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pystate._common.checks import whole_number
from pystate._common.distributed import has_dtensors, is_dtensor
from pystate._common.files import replacing, write_text
from pystate._common.nested import map_leaves
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import full_optimizer_state
from pystate.trainer._core.protocols import Callback
from pystate.trainer._core.status import epoch_results
from pystate.trainer._torch_lib.folders import get_checkpoint_path, get_metric_path
from pystate.trainer._torch_lib.registry import load_json

Period = int | Collection[int]
# Rewriting the full file for each row would take ever longer, so SaveMetrics spends at most this
# share of the time on it in mid-epoch.
_SHARE_OF_TIME = 0.02
_POSITION_KEYS = "step", "epoch"


class _StepRows:
    """Tracks which of the history's per-step rows a callback has already seen."""

    def __init__(self) -> None:
        self._seen = 0

    def start(self, ctx: Context) -> None:
        self._seen = len(ctx.history)

    def new(self, ctx: Context, at_epoch_end: bool = False) -> list[dict[str, float]]:
        """The per-step rows since the last call. At an epoch's end, the last row is the epoch's."""
        rows = ctx.history[self._seen :]
        self._seen = len(ctx.history)
        return [
            row
            for row in (rows[:-1] if at_epoch_end else rows)
            if row.keys() >= set(_POSITION_KEYS)
        ]


class SaveCheckpoint(Callback):
    """Saves the weights with `torch.save` after an epoch. To resume a run, use `Checkpoint`.

    The files go to `get_checkpoint_path()`, so call `set_base_path` first. A single item is saved
    as it is. Several are saved in a dict, under "model", "optimizer" and "epoch".

    Args:
        save_per: Save every this many epochs, or after each epoch in a collection. Epochs count
            from 1.
        checkpoint_name: The file name, or a function of `ctx` that returns it. None gives
            "checkpoint_N.pth" for epoch N.
        save_model: Whether to save the model's state dict.
        save_optimizer: Whether to save the optimizer's state dict.
        save_epoch: Whether to save the number of the epoch.

    Raises:
        ValueError: There is nothing to save, or `save_per` is below 1.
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
        self.save_per = _checked(save_per)
        self.checkpoint_name = checkpoint_name
        self.save_model = save_model
        self.save_optimizer = save_optimizer
        self.save_epoch = save_epoch

    def begin(self, ctx: Context) -> None:
        """Raise ValueError before `ctx` starts to run, if there is no output folder."""
        get_checkpoint_path()

    def epoch_end(self, ctx: Context) -> None:
        """Save the chosen items of `ctx`, if this epoch is due."""
        if not _is_due(ctx, self.save_per):
            return
        items: dict[str, Any] = {}
        if self.save_model:
            items["model"] = ctx.model.state_dict()
        if self.save_optimizer:
            items["optimizer"] = full_optimizer_state(ctx.model, ctx.run.optimizer)
        if self.save_epoch:
            items["epoch"] = ctx.epoch.current + 1
        if has_dtensors(ctx.model):
            items = map_leaves(
                lambda _, leaf: leaf.full_tensor() if is_dtensor(leaf) else leaf, items
            )
        name = self.checkpoint_name or f"checkpoint_{ctx.epoch.current + 1}.pth"
        path = Path(get_checkpoint_path(), name(ctx) if callable(name) else name)

        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                torch.save(items if len(items) > 1 else next(iter(items.values())), draft)

        ctx._run_state.ranks.on_main(write)


class SaveMetrics(Callback):
    """Appends each epoch's results, and the rows of `log_every`, to a JSON array in a file.

    The rows of an existing file are kept, except that a resumed run drops those after its
    checkpoint. NaN and infinity are written as null. Only the main process writes.

    Args:
        save_train: Whether to write the training results.
        save_eval: Whether to write the validation results, whose names start with "val_".
        save_per: Write an epoch's results every this many epochs, or after each epoch in a
            collection. Epochs count from 1.
        path: The file. None means `get_metric_path()`, which needs `set_base_path`.
    """

    def __init__(
        self,
        save_train: bool = True,
        save_eval: bool = True,
        save_per: Period = 1,
        *,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.save_train = save_train
        self.save_eval = save_eval
        self.save_per = _checked(save_per)
        self.path = path
        self._rows: list[Any] = []
        self._resumed: int | None = None
        self._step_rows = _StepRows()
        self._has_unwritten_rows = False
        self._next_write = 0.0

    def begin(self, ctx: Context) -> None:
        """Read the rows that the file already has, as `ctx` starts to run."""
        # Rows that were written after the checkpoint belong to steps that will run again.
        self._rows = ctx._run_state.ranks.on_main(self._read)[: self._resumed]
        self._resumed = None
        self._step_rows.start(ctx)

    def step_end(self, ctx: Context) -> None:
        """Take the new per-step rows of `ctx.history`, and write the file from time to time."""
        if rows := self._step_rows.new(ctx):
            self._add_step_rows(ctx, rows)
            if self._has_unwritten_rows and time.monotonic() >= self._next_write:
                # `epoch_end` tries again, and there all ranks can raise together.
                with suppress(OSError):
                    self._write()

    def epoch_end(self, ctx: Context) -> None:
        """Add the results in `ctx.epoch` if this epoch is due, and write the file."""
        self._add_step_rows(ctx, self._step_rows.new(ctx, at_epoch_end=True))
        if _is_due(ctx, self.save_per):
            self._add(ctx, epoch_results(ctx, self.save_train, self.save_eval))
        ctx._run_state.ranks.on_main(self._write)

    def end(self, ctx: Context) -> None:
        """Write any rows that are still pending when the run of `ctx` ends."""
        # Rows are pending only after an exception, and a failed write must not hide that one.
        with suppress(OSError):
            self._write()

    def state_dict(self) -> dict[str, Any]:
        """Write any pending rows, and return the number of rows for a checkpoint."""
        self._write()  # A checkpoint must not count rows that the file lacks.
        return {"rows": len(self._rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make `begin` keep only as many rows as `state` counts."""
        self._resumed = state["rows"]

    def _add_step_rows(self, ctx: Context, rows: list[dict[str, float]]) -> None:
        for row in rows:
            position = {name: row[name] for name in _POSITION_KEYS}
            kept = {
                name: value
                for name, value in row.items()
                if (self.save_eval if name.startswith("val_") else self.save_train)
            }
            if kept.keys() - position:
                self._add(ctx, position | kept)

    def _add(self, ctx: Context, row: dict[str, float]) -> None:
        # JSON has no NaN.
        self._rows.append(
            {name: value if math.isfinite(value) else None for name, value in row.items()}
        )
        self._has_unwritten_rows = ctx._run_state.ranks.rank == 0

    def _write(self) -> None:
        if self._has_unwritten_rows:
            start = time.monotonic()
            write_text(self._file(), json.dumps(self._rows, indent=1))
            self._has_unwritten_rows = False
            self._next_write = start + (time.monotonic() - start) / _SHARE_OF_TIME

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
    """Logs a training run's results to TensorBoard, from the main process.

    It logs the results of each epoch and each validation at their optimizer step. The rows of
    `log_every` go under "steps/". If tensorboard is not installed, it warns and logs nothing.

    Args:
        log_dir: The folder for the event files.
        every_steps: Log the batch's loss and the learning rate every this many optimizer steps.
    """

    def __init__(self, log_dir: str | os.PathLike[str], every_steps: int = 10) -> None:
        self.log_dir = log_dir
        self.every_steps = whole_number(every_steps, "TensorBoard: every_steps", 1)
        self._writer: Any = None
        self._step_rows = _StepRows()

    def begin(self, ctx: Context) -> None:
        """Open the writer, if `ctx` is training. Events after its current step are purged."""
        if ctx._run_state.ranks.rank > 0 or not ctx._run_state.training:
            return
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError:
            warnings.warn("Nothing is logged to TensorBoard: pip install tensorboard", stacklevel=2)
            return
        self._step_rows.start(ctx)
        self._writer = SummaryWriter(os.fspath(self.log_dir), purge_step=ctx.global_step + 1)

    def step_end(self, ctx: Context) -> None:
        """Log the new per-step rows of `ctx.history`, and the loss and the rate if due."""
        if self._writer is None or not ctx.step.updated:
            return
        self._log_step_rows(self._step_rows.new(ctx))
        if ctx.global_step % self.every_steps == 0:
            rate = float(ctx.run.optimizer.param_groups[0]["lr"])
            self._log(ctx, {"batch_loss": ctx.step.loss.item(), "lr": rate})

    def epoch_end(self, ctx: Context) -> None:
        """Log the training and validation results in `ctx.epoch`."""
        if self._writer is not None:
            self._log_step_rows(self._step_rows.new(ctx, at_epoch_end=True))
        self._log(ctx, epoch_results(ctx))

    def validation_end(self, ctx: Context) -> None:
        """Log the validation results in `ctx.epoch`."""
        self._log(ctx, epoch_results(ctx, train=False))

    def end(self, ctx: Context) -> None:
        """Close the writer when the run of `ctx` ends."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _log_step_rows(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            for name in row.keys() - {"step"}:
                self._writer.add_scalar(f"steps/{name}", row[name], row["step"])

    def _log(self, ctx: Context, results: dict[str, float]) -> None:
        if self._writer is None:
            return
        for name, value in results.items():
            self._writer.add_scalar(name, value, ctx.global_step)


def _checked(period: Period) -> Period:
    return period if isinstance(period, Collection) else whole_number(period, "save_per", 1)


def _is_due(ctx: Context, period: Period) -> bool:
    epoch: int = ctx.epoch.current + 1
    return epoch in period if isinstance(period, Collection) else epoch % period == 0
