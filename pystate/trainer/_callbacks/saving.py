"""Writes a run's whole state. docs/trainer.md describes the format."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from pystate._common.archive import checksum_of, write_archive
from pystate._common.distributed import has_dtensors, is_dtensor, local
from pystate._common.files import new_folder
from pystate._common.frozen import digest_of, fingerprint, link_files
from pystate._common.randomness import get_random_state
from pystate.trainer._callbacks import checkpoint_folder, shards
from pystate.trainer._callbacks.checkpoint_folder import Verified
from pystate.trainer._callbacks.stateful import class_names, stateful_callbacks, stateful_parts
from pystate.trainer._callbacks.weights import weights_of
from pystate.trainer._callbacks.writers import SaveMetrics
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import whole_optimizer_state
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._data.loaders import generator_states

Checksums = dict[str, int]


def prepare(ctx: Context, directory: Path) -> None:
    """A run that crashes before its first checkpoint must not repeat its rows of metrics."""
    directory.mkdir(parents=True, exist_ok=True)
    if ctx.global_step == 0:
        writers = {n: x for n, x in stateful_callbacks(ctx).items() if isinstance(x, SaveMetrics)}
        checkpoint_folder.write_start(directory, {n: x.state_dict() for n, x in writers.items()})


def save(ctx: Context, directory: Path, at_epoch_end: bool, score: Any, verified: Verified) -> None:
    """Every rank calls this. The folder gets its name only when all have written their files."""
    ranks, sharded = ctx._run_state.ranks, has_dtensors(ctx.model)
    parts: dict[str, Any] = {}

    def collect() -> dict[str, str]:
        if sharded or ranks.rank == 0 or ctx._run_state.fsdp1_units:  # FSDP1 gathers them.
            parts["model"], parts["frozen"] = weights_of(ctx.model)
            parts["training"] = _training_state(ctx)
        parts["rank"] = _rank_state(ctx, at_epoch_end)  # A callback may fail, so it comes last.
        return _fingerprints(parts["frozen"]) if sharded or ranks.rank == 0 else {}

    fingerprints = ranks.together(collect)
    digest = digest_of(fingerprints if sharded else fingerprints[0]) if any(fingerprints) else None
    with ExitStack() as stack:
        drafts = []

        def begin() -> tuple[Path, Checksums]:
            name = checkpoint_folder.next_name(directory, ctx.global_step)
            drafts.append(stack.enter_context(new_folder(directory, name)))
            return drafts[0].path, _link_frozen(drafts[0].path, digest, verified) if digest else {}

        def finish() -> None:
            index = {"step": ctx.global_step, "ranks": ranks.size, "sharded": sharded}
            index |= {"score": score, "frozen_digest": digest, "checksums": checksums}  # type: ignore[dict-item]
            checkpoint_folder.write_index(folder, index)
            stack.close()
            verified.add(drafts[0].path, checksums)
            checkpoint_folder.write_start(directory, None)

        folder, checksums = ranks.on_main(begin)
        names = ["rank", "model", "training", *(["frozen"] if digest and not checksums else [])]
        checksums |= _write(folder, {name: parts.get(name) for name in names}, ranks, sharded)
        ranks.on_main(finish)


def _write(folder: Path, parts: dict[str, Any], ranks: TrainerRanks, sharded: bool) -> Checksums:
    files: list[Path] = []
    for name in [name for name in parts if sharded and name != "rank"]:
        parts[name], taken = shards.take_shards_out(parts[name])
        if ranks.total(len(taken)):
            shards.write_shards(target := shards.folder_of_shards(folder, name), taken)
            files += ranks.on_main(lambda: sorted(target.iterdir()))

    def write_own() -> Checksums:
        own = files[ranks.rank :: ranks.size]
        checksums = {file.relative_to(folder).as_posix(): checksum_of(file) for file in own}
        for name, state in parts.items():
            is_of_each_rank = sharded or name == "rank"
            if is_of_each_rank or ranks.rank == 0:
                archive = f"{name}-{ranks.rank}" if is_of_each_rank else name
                checksums |= write_archive(folder, archive, state, strict=True, keeps_sparse=True)
        return checksums

    return {name: value for own in ranks.together(write_own) for name, value in own.items()}


def _fingerprints(frozen: dict[str, Tensor]) -> dict[str, str]:
    cuts = {name: str(x._spec) for name, x in frozen.items() if is_dtensor(x)}  # type: ignore[attr-defined]
    return {name: fingerprint(local(x)) + cuts.get(name, "") for name, x in frozen.items()}


def _link_frozen(folder: Path, digest: str, verified: Verified) -> Checksums:
    """Share the files of a checkpoint beside this one, if one has these weights whole."""
    for other in reversed(checkpoint_folder.list_checkpoints(folder.parent)):
        with suppress(ValueError):
            index = checkpoint_folder.read_index(other)
            files = {n: x for n, x in index["checksums"].items() if n.startswith("frozen")}
            is_same = index["frozen_digest"] == digest and verified.has_whole(other, files)
            if is_same and link_files(other, folder, files):
                return files
    return {}


def _training_state(ctx: Context) -> dict[str, Any]:
    states = {
        name: whole_optimizer_state(ctx.model, part) if name == "optimizer" else part.state_dict()
        for name, part in stateful_parts(ctx).items()
    }
    return states | {"classes": class_names(ctx)}


def _rank_state(ctx: Context, at_epoch_end: bool) -> dict[str, Any]:
    run_state = ctx._run_state
    start, generators = run_state.data_start or (None, [])
    return {
        "epoch": ctx.epoch.current + at_epoch_end,
        "steps": run_state.steps,
        "history": run_state.history,
        "open_row": run_state.open_row,
        "unit": run_state.accumulation.unit,
        "shares": run_state.ranks.shares,
        "cutting": run_state.cutting,
        "remainder": None if at_epoch_end else run_state.remainder,
        "batches_done": 0 if at_epoch_end else run_state.batches_done,
        "start": start,
        "generators": generator_states(run_state.data_loader) if at_epoch_end else generators,
        "random": get_random_state([ctx.device]),
        "means": ctx.inner.means or {},
        # FSDP1 leaves each rank its own, and the model's archive has those of rank 0.
        "buffers": dict(ctx.model.named_buffers()) if run_state.fsdp1_units else {},
        "callbacks": {name: one.state_dict() for name, one in stateful_callbacks(ctx).items()},
    }
