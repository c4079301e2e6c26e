"""A run's whole state on disk. docs/trainer.md describes the format."""

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.anatomy import Anatomy
from pystate._common.archive import read_archive, write_archive
from pystate._common.distributed import has_dtensors, is_dtensor, local
from pystate._common.files import new_folder
from pystate._common.nested import map_leaves
from pystate._common.randomness import get_random_state, set_random_state
from pystate._common.wrappers import unwrapped
from pystate.trainer._callbacks.checkpoint_folder import (
    newest_whole,
    next_name,
    read_index,
    write_index,
)
from pystate.trainer._core.context import Context
from pystate.trainer._data.feed import generator_states
from pystate.trainer._data.workers import sparing_workers
from pystate.trainer._torch_lib.base import NOTHING
from pystate.trainer._torch_lib.util import length_of


def save(ctx: Context, directory: Path, at_epoch_end: bool, score: dict[str, Any] | None) -> Path:
    """Every rank calls this. The folder gets its name only when all have written their files."""
    run_state, ranks = ctx._run_state, ctx._run_state.ranks
    sharded = has_dtensors(ctx.model)
    with ExitStack() as stack:
        drafts = []

        def begin() -> Path:
            name = next_name(directory, run_state.steps)
            drafts.append(stack.enter_context(new_folder(directory, name)))
            return drafts[0].path

        def write() -> dict[str, int]:
            parts = {f"rank-{ranks.rank}": _rank_state(ctx, at_epoch_end)}
            if sharded or ranks.rank == 0:
                suffix = f"-{ranks.rank}" * sharded
                parts |= {name + suffix: state for name, state in _trained_state(ctx).items()}
            checksums: dict[str, int] = {}
            for name, state in parts.items():
                checksums |= write_archive(folder, name, state, strict=True)
            return checksums

        def finish() -> Path:
            index = {"step": run_state.steps, "ranks": ranks.size}
            sums = {name: value for own in written for name, value in own.items()}
            more = {"sharded": sharded, "score": score, "checksums": sums}
            write_index(folder, index | more)
            stack.close()
            return drafts[0].path

        folder = ranks.on_main(begin)
        written = ranks.together(write)
        return ranks.on_main(finish)


def load_weights(model: nn.Module, checkpoint: str | os.PathLike[str], rank: int = 0) -> None:
    """Put a checkpoint's weights and buffers into a model. Given a directory, the newest's."""
    folder = newest_whole(Path(checkpoint))
    if folder is None:
        raise FileNotFoundError(f"There is no checkpoint in {checkpoint}.")
    _load_model(model, folder, read_index(folder), rank)


def resume(ctx: Context, source: str | os.PathLike[str]) -> None:
    ranks = ctx._run_state.ranks
    folder = ranks.on_main(lambda: newest_whole(Path(source).absolute()))
    if folder is not None:
        ranks.together(lambda: _load(ctx, folder))


def _trained_state(ctx: Context) -> dict[str, Any]:
    def shard(_: Any, leaf: Any) -> Any:
        return {"shard": local(leaf)} if is_dtensor(leaf) else leaf

    model = unwrapped(ctx.model)
    plain = Anatomy(model).plain_name
    weights = {
        plain(name): local(x) if is_dtensor(x) else x for name, x in model.state_dict().items()
    }
    parts = {name: part.state_dict() for name, part in _stateful_parts(ctx).items()}
    parts["classes"] = {name: type(part).__name__ for name, part in _stateful_parts(ctx).items()}
    return {
        "model": weights,
        "training": parts | {"optimizer": map_leaves(shard, parts.get("optimizer"))},
    }


def _stateful_parts(ctx: Context) -> dict[str, Any]:
    run = ctx.run
    parts = {"optimizer": run.optimizer, "schedule": run.lr_decay, "scaler": run.scaler}
    if isinstance(run.loss, nn.Module) and list(run.loss.parameters()):
        parts["loss"] = run.loss
    return {name: part for name, part in parts.items() if part is not NOTHING}


def _rank_state(ctx: Context, at_epoch_end: bool) -> dict[str, Any]:
    run_state = ctx._run_state
    start, generators = run_state.data_start or (None, [])
    return {
        "epoch": ctx.epoch.current + at_epoch_end,
        "steps": run_state.steps,
        "history": run_state.history,
        "unit": run_state.accumulation.unit,
        "grad_acc": ctx.run.grad_acc,
        "batches": length_of(run_state.data_loader) or None,
        "batches_done": 0 if at_epoch_end else run_state.batches_done,
        "start": start,
        "generators": generator_states(run_state.data_loader) if at_epoch_end else generators,
        "random": get_random_state([ctx.device]),
        "means": ctx.inner.means or {},
        "callbacks": {name: one.state_dict() for name, one in _stateful_callbacks(ctx).items()},
    }


def _stateful_callbacks(ctx: Context) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    found = {}
    for callback in ctx.run.callbacks.flattened():
        if hasattr(callback, "state_dict"):
            seen[name := type(callback).__name__] += 1
            found[f"{name}-{seen[name]}"] = callback
    return found


def _load(ctx: Context, folder: Path) -> None:
    run_state, ranks, index = ctx._run_state, ctx._run_state.ranks, read_index(folder)
    own = read_archive(folder, f"rank-{ranks.rank % index['ranks']}", index["checksums"])
    changes = {"ranks": (index["ranks"], ranks.size)}
    if own["batches_done"]:
        loader = getattr(ctx.run.train_provider, "dataset", NOTHING)
        changes["grad_acc"] = own["grad_acc"], ctx.run.grad_acc
        changes["batches"] = own["batches"], length_of(loader) or own["batches"]
    for name, (then, now) in changes.items() if own["batches_done"] or index["sharded"] else ():
        if then != now:
            raise ValueError(
                f"{folder} was saved with {name}={then}, but this run has {now}. That can change "
                "only at the end of an epoch, and for a sharded model the ranks never."
            )

    _load_model(ctx.model, folder, index, ranks.rank)
    saved = read_archive(
        folder, "training" + f"-{ranks.rank}" * index["sharded"], index["checksums"]
    )
    for name, part in _stateful_parts(ctx).items():
        if saved.get(name) is None:
            raise ValueError(f"This run has a {name}, but the one in {folder} had none.")
        kind = type(part).__name__
        if (saved_kind := saved.get("classes", {}).get(name, kind)) != kind:
            raise ValueError(
                f"This run's {name} is {kind}, but the one in {folder} was {saved_kind}. To start "
                "from its weights alone, use load_weights."
            )
        part.load_state_dict(
            _with_shards(part, saved[name]) if name == "optimizer" else saved[name]
        )
    for name, callback in _stateful_callbacks(ctx).items():
        if name in own["callbacks"]:
            callback.load_state_dict(own["callbacks"][name])
    run_state.first_epoch, run_state.steps, run_state.history = (
        own["epoch"],
        own["steps"],
        own["history"],
    )
    run_state.accumulation.unit, run_state.resume = own["unit"] if ranks.shares > 1 else 0, own

    validation = getattr(ctx.run.eval_provider, "dataset", None)
    if getattr(validation, "persistent_workers", False) is True and own["epoch"] > 0:
        with sparing_workers(validation):
            iter(validation)  # type: ignore[arg-type]  # only its first pass draws their seed
    set_random_state(own["random"], [ctx.device])


def _load_model(model: nn.Module, folder: Path, index: dict[str, Any], rank: int) -> None:
    model = unwrapped(model)
    weights = read_archive(folder, "model" + f"-{rank}" * index["sharded"], index["checksums"])
    own, plain = model.state_dict(), Anatomy(model).plain_name
    names = {plain(name): name for name in own}
    for name in names.keys() | weights.keys():
        ours, theirs = _describe(own.get(names.get(name, ""))), _describe(weights.get(name))
        if ours != theirs:
            raise ValueError(f"{name} is {ours} in this model, but {theirs} in {folder}.")
    model.load_state_dict({names[name]: _like(own[names[name]], x) for name, x in weights.items()})


def _with_shards(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    for number, entries in state.get("state", {}).items():
        for key, value in entries.items():
            if isinstance(value, dict) and list(value) == ["shard"]:
                entries[key] = _like(parameters[number], value["shard"])
    return state


def _like(model: Any, value: Any) -> Any:
    if not is_dtensor(model):
        return value
    result = torch.empty_like(model, dtype=value.dtype).detach()
    local(result).copy_(value)
    return result


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {list(local(value).shape)}"
    return "absent" if value is None else "present"
