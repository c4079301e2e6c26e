"""Puts a run back where a checkpoint has left it."""

import os
import warnings
import zlib
from pathlib import Path
from typing import Any

from pystate._common.archive import read_archive
from pystate._common.randomness import seeded_random_state, set_random_state
from pystate.trainer._callbacks import shards
from pystate.trainer._callbacks.checkpoint_folder import newest_whole, read_index, read_start
from pystate.trainer._callbacks.stateful import class_names, stateful_callbacks, stateful_parts
from pystate.trainer._callbacks.weights import archive_name, load_model
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import whole_state_dicts
from pystate.trainer._core.run_state import OpenRow
from pystate.trainer._data.workers import sparing_workers
from pystate.trainer._handlers.gradients import parameters_of
from pystate.trainer._handlers.position import NOT_IDENTICAL
from pystate.trainer._handlers.results import added_up


def resume(ctx: Context, source: str | os.PathLike[str]) -> None:
    ranks, path = ctx._run_state.ranks, Path(source).absolute()
    folder = ranks.on_main(lambda: newest_whole(path))
    if folder is None:
        _load_callbacks(ctx, ranks.on_main(lambda: read_start(path)))
    else:
        ranks.together(lambda: _load(ctx, folder))


def _load(ctx: Context, folder: Path) -> None:
    run_state, ranks, index = ctx._run_state, ctx._run_state.ranks, read_index(folder)
    then = f"{folder} was saved with ranks={index['ranks']}, where this run has {ranks.size}."
    has_other_ranks = index["ranks"] != ranks.size
    if has_other_ranks and index["sharded"] and index["format_version"] == 1:
        raise ValueError(
            f"{then} Format 1 does not say where its shards belong. Resume once with the old "
            "number: the checkpoints of that run can go on with any."
        )
    own = _read_rank(folder, index, ranks.rank % index["ranks"])
    name = archive_name("training", ranks.rank, index)
    training = read_archive(folder, name, index["checksums"])
    load_model(ctx.model, folder, index, ranks.rank)
    _load_training(ctx, training, folder, index)
    for name, buffer in ctx.model.named_buffers() if own["buffers"] else ():
        buffer.copy_(own["buffers"].get(name, buffer))
    _load_callbacks(ctx, own["callbacks"])
    if has_other_ranks or own["shares"] not in (None, ranks.shares):
        own |= _shared_out_anew(ctx, own, folder, index)
    if has_other_ranks and ranks.rank == 0 and not own["batches_done"]:
        warnings.warn(f"{then} {NOT_IDENTICAL}", stacklevel=2)

    run_state.first_epoch, run_state.steps = own["epoch"], own["steps"]
    run_state.history, run_state.open_row = own["history"], OpenRow(**own["open_row"])
    run_state.accumulation.unit = own["unit"] if ranks.shares > 1 else 0
    run_state.resume = own | {"folder": folder}
    validation = getattr(ctx.run.eval_provider, "dataset", None)
    if getattr(validation, "persistent_workers", False) is True and own["epoch"] > 0:
        with sparing_workers(validation):
            iter(validation)  # type: ignore[arg-type]  # Only its first pass draws their seed.
    set_random_state(own["random"], [ctx.device])


def _read_rank(folder: Path, index: dict[str, Any], rank: int) -> dict[str, Any]:
    own: dict[str, Any] = read_archive(folder, f"rank-{rank}", index["checksums"])
    if index["format_version"] == 1:
        cutting = {"ranks": index["ranks"], "grad_acc": own["grad_acc"], "batches": own["batches"]}
        own |= {
            "cutting": cutting,
            "shares": None,
            "remainder": None,
            "open_row": {},
            "buffers": {},
        }
    return own


def _shared_out_anew(
    ctx: Context, own: dict[str, Any], folder: Path, index: dict[str, Any]
) -> dict[str, Any]:
    """The running sums go to the rank with the first share. A new rank draws numbers of its own."""
    ranks = ctx._run_state.ranks
    olds = range(own["shares"] or 1) if ranks.share == 0 else ()
    states = [_read_rank(folder, index, rank) for rank in olds]
    sums = [one["means"]["TRAIN"] for one in states if "TRAIN" in one["means"]]
    row = {key: sum(one["open_row"].get(key, 0) for one in states) for key in ("loss", "weight")}
    changed = {"means": {"TRAIN": added_up(sums)}, "open_row": {**own["open_row"], **row}}
    if ranks.share >= index["ranks"]:
        seed = zlib.crc32(own["random"]["torch"].numpy().tobytes(), ranks.rank)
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
    """With this rank's shards in it."""
    if ctx._run_state.fsdp1_units:
        with whole_state_dicts(ctx.model) as kind:
            return kind.optim_state_dict_to_load(ctx.model, ctx.run.optimizer, saved)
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

    return shards.put_shards_in(saved, shards.folder_of_shards(folder, "training"), parameter_at)


def _load_callbacks(ctx: Context, states: dict[str, Any]) -> None:
    for name, callback in stateful_callbacks(ctx).items():
        if name in states:
            callback.load_state_dict(states[name])
