"""Restores a run's state from a checkpoint."""

import os
import warnings
import zlib
from pathlib import Path
from typing import Any

from pystate._common.archive import read_archive
from pystate._common.randomness import seeded_random_state, set_random_state
from pystate.trainer._callbacks import shards
from pystate.trainer._callbacks.checkpoint import Checkpoint
from pystate.trainer._callbacks.checkpoint_folder import newest_intact, read_index, read_start
from pystate.trainer._callbacks.stateful import class_names, stateful_callbacks, stateful_parts
from pystate.trainer._callbacks.weights import archive_name, load_model
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import full_state_dicts
from pystate.trainer._core.run_state import OpenRow
from pystate.trainer._data.workers import shielding_workers
from pystate.trainer._handlers.gradients import parameters_of
from pystate.trainer._handlers.position import NOT_IDENTICAL
from pystate.trainer._handlers.results import merged_sums


def resume(ctx: Context, source: str | os.PathLike[str]) -> None:
    """Load the newest intact checkpoint. A run that has yet to save one starts from scratch."""
    ranks = ctx._run_state.ranks
    path = Path(source).expanduser().absolute()
    folder = ranks.on_main(lambda: newest_intact(path))
    if folder is None:
        ranks.on_main(lambda: _refuse_other_folder(ctx, path))
        _load_callbacks(ctx, ranks.on_main(lambda: read_start(path)))
    else:
        ranks.on_all(lambda: _load(ctx, folder))


def _refuse_other_folder(ctx: Context, path: Path) -> None:
    callbacks = ctx.run.callbacks.flattened()
    own = [callback.directory for callback in callbacks if isinstance(callback, Checkpoint)]
    if path.resolve() not in map(Path.resolve, own):
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        saves = f"This run saves into {own[0]}" if own else "This run has no Checkpoint"
        raise (ValueError if path.exists() else FileNotFoundError)(
            f"resume_from: {path} {problem}. {saves}. Correct the path, or leave resume_from out "
            "to start from scratch."
        )


def _load(ctx: Context, folder: Path) -> None:
    run_state = ctx._run_state
    ranks = ctx._run_state.ranks
    index = read_index(folder)
    rank_change = (
        f"{folder} was saved with ranks={index['ranks']}, where this run has {ranks.size}."
    )
    has_other_ranks = index["ranks"] != ranks.size
    if has_other_ranks and index["sharded"] and index["format_version"] == 1:
        raise ValueError(
            f"{rank_change} Format 1 does not say where its shards belong. Resume once with the "
            "old number of ranks: that run's checkpoints can then be resumed with any number."
        )
    saved = _read_rank(folder, index, ranks.rank % index["ranks"])
    name = archive_name("training", ranks.rank, index)
    training = read_archive(folder, name, index["checksums"])
    load_model(ctx.model, folder, index, ranks.rank)
    _load_training(ctx, training, folder, index)
    if saved["buffers"]:
        for name, buffer in ctx.model.named_buffers():
            buffer.copy_(saved["buffers"].get(name, buffer))
    _load_callbacks(ctx, saved["callbacks"])
    if has_other_ranks or saved["shares"] not in (None, ranks.shares):
        saved |= _redistributed_state(ctx, saved, folder, index)
    if has_other_ranks and ranks.rank == 0 and not saved["batches_done"]:
        warnings.warn(f"{rank_change} {NOT_IDENTICAL}", stacklevel=2)

    run_state.first_epoch = saved["epoch"]
    run_state.steps = saved["steps"]
    run_state.history = saved["history"]
    run_state.open_row = OpenRow(**saved["open_row"])
    run_state.accumulation.unit = saved["unit"] if ranks.shares > 1 else 0
    run_state.resume = saved | {"folder": folder}
    validation = getattr(ctx.run.eval_provider, "dataset", None)
    if getattr(validation, "persistent_workers", False) is True and saved["epoch"] > 0:
        # Persistent workers are seeded in the first pass only. Start them before the random state
        # is restored, so that this draw does not change it.
        with shielding_workers(validation):
            iter(validation)  # type: ignore[arg-type]
    set_random_state(saved["random"], [ctx.device])


def _read_rank(folder: Path, index: dict[str, Any], rank: int) -> dict[str, Any]:
    """One rank's saved state, with the fields that format 1 lacks filled in."""
    state: dict[str, Any] = read_archive(folder, f"rank-{rank}", index["checksums"])
    if index["format_version"] == 1:
        layout = {
            "ranks": index["ranks"],
            "grad_acc": state["grad_acc"],
            "batches": state["batches"],
        }
        state |= {
            "cutting": layout,
            "shares": None,
            "remainder": None,
            "open_row": {},
            "buffers": {},
        }
    return state


def _redistributed_state(
    ctx: Context, saved: dict[str, Any], folder: Path, index: dict[str, Any]
) -> dict[str, Any]:
    """The changes to a rank's saved state when the number of ranks or shares has changed.

    The rank with the first share takes over all the running sums, and each new rank gets its own
    random state.
    """
    ranks = ctx._run_state.ranks
    old_ranks = range(saved["shares"] or 1) if ranks.share == 0 else ()
    states = [_read_rank(folder, index, rank) for rank in old_ranks]
    sums = [state["means"]["TRAIN"] for state in states if "TRAIN" in state["means"]]
    row = {
        key: sum(state["open_row"].get(key, 0) for state in states) for key in ("loss", "weight")
    }
    changed = {"means": {"TRAIN": merged_sums(sums)}, "open_row": {**saved["open_row"], **row}}
    if ranks.share >= index["ranks"]:
        seed = zlib.crc32(saved["random"]["torch"].numpy().tobytes(), ranks.rank)
        changed["random"] = seeded_random_state(seed, [ctx.device])
    return changed


def _load_training(ctx: Context, saved: Any, folder: Path, index: dict[str, Any]) -> None:
    kinds = class_names(ctx)
    for name, part in stateful_parts(ctx).items():
        if saved.get(name) is None:
            raise ValueError(f"This run has a {name}, but the one in {folder} had none.")
        if (saved_kind := saved.get("classes", {}).get(name, kinds[name])) != kinds[name]:
            raise ValueError(
                f"This run's {name} is {kinds[name]}, but the one in {folder} was {saved_kind}. "
                "To start from its weights alone, use load_weights."
            )
        is_optimizer = name == "optimizer"
        state = _optimizer_state(ctx, saved[name], folder, index) if is_optimizer else saved[name]
        part.load_state_dict(state)


def _optimizer_state(ctx: Context, saved: Any, folder: Path, index: dict[str, Any]) -> Any:
    """The saved optimizer state, sharded as this rank needs it."""
    if ctx._run_state.fsdp1_units:
        with full_state_dicts(ctx.model) as fsdp_class:
            return fsdp_class.optim_state_dict_to_load(ctx.model, ctx.run.optimizer, saved)
    parameters = dict(enumerate(parameters_of(ctx.run.optimizer)))
    if index["format_version"] == 1 and index["sharded"]:
        for number, entries in saved.get("state", {}).items():
            for key, value in entries.items():
                if isinstance(value, dict) and list(value) == ["shard"]:
                    entries[key] = shards.from_own_shard(parameters[number], value["shard"])
        return saved

    def parameter_at(path: Any) -> Any:
        is_moment = len(path) > 2 and path[0] == "state" and path[2] != "step"
        return parameters.get(path[1]) if is_moment else None

    return shards.restore_shards(saved, shards.folder_of_shards(folder, "training"), parameter_at)


def _load_callbacks(ctx: Context, states: dict[str, Any]) -> None:
    for name, callback in stateful_callbacks(ctx).items():
        if name in states:
            callback.load_state_dict(states[name])
