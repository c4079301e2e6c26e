"""Writes a run's full state as a checkpoint. docs/formats.md describes the format."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pystate._common.archive import checksum_of, write_archive
from pystate._common.distributed import has_dtensors, is_dtensor, local
from pystate._common.files import new_folder
from pystate._common.frozen import digest_of, fingerprint, link_files
from pystate._common.randomness import get_random_state
from pystate.trainer._callbacks import checkpoint_folder, shards
from pystate.trainer._callbacks.checkpoint_folder import VerifiedFiles
from pystate.trainer._callbacks.stateful import class_names, stateful_callbacks, stateful_parts
from pystate.trainer._callbacks.weights import weights_of
from pystate.trainer._callbacks.writers import SaveMetrics
from pystate.trainer._core.context import Context
from pystate.trainer._core.fsdp1 import full_optimizer_state
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._data.loaders import generator_states

Checksums = dict[str, int]


def prepare(ctx: Context, directory: Path) -> None:
    """Create the directory, and record how many rows each SaveMetrics starts with.

    A run that crashes before its first checkpoint then does not repeat its rows when it resumes.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if ctx.global_step == 0:
        writers = {
            name: callback
            for name, callback in stateful_callbacks(ctx).items()
            if isinstance(callback, SaveMetrics)
        }
        checkpoint_folder.write_start(
            directory, {name: callback.state_dict() for name, callback in writers.items()}
        )


def save(
    ctx: Context, directory: Path, at_epoch_end: bool, score: Any, verified: VerifiedFiles
) -> None:
    """Write a checkpoint. Every rank must call this.

    The folder gets its final name only when all ranks have written their files.
    """
    ranks = ctx._run_state.ranks
    sharded = has_dtensors(ctx.model)
    parts: dict[str, Any] = {}

    def collect() -> dict[str, str]:
        # Under FSDP1, every rank takes part in gathering the state dicts.
        if sharded or ranks.rank == 0 or ctx._run_state.fsdp1_units:
            parts["model"], parts["frozen"] = weights_of(ctx.model)
            parts["training"] = _training_state(ctx)
        # This comes after the collectives above, since a callback's state_dict may raise.
        parts["rank"] = _rank_state(ctx, at_epoch_end)
        return _fingerprints(parts["frozen"]) if sharded or ranks.rank == 0 else {}

    fingerprints = ranks.on_all(collect)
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
        names = ["rank", "model", "training"]
        if digest and not checksums:  # The frozen weights could not be hard-linked.
            names.append("frozen")
        checksums |= _write(folder, {name: parts.get(name) for name in names}, ranks, sharded)
        ranks.on_main(finish)


def _write(folder: Path, parts: dict[str, Any], ranks: TrainerRanks, sharded: bool) -> Checksums:
    """Write the parts on all ranks, and return the checksums of every file."""
    files: list[Path] = []
    for name in [name for name in parts if sharded and name != "rank"]:
        parts[name], dtensors = shards.extract_shards(parts[name])
        if ranks.total(len(dtensors)):
            target = shards.folder_of_shards(folder, name)
            shards.write_shards(target, dtensors)
            files += ranks.on_main(partial(_files_in, target))

    def write_own() -> Checksums:
        own_files = files[ranks.rank :: ranks.size]
        checksums = {file.relative_to(folder).as_posix(): checksum_of(file) for file in own_files}
        for name, state in parts.items():
            is_per_rank = sharded or name == "rank"
            if is_per_rank or ranks.rank == 0:
                archive = f"{name}-{ranks.rank}" if is_per_rank else name
                checksums |= write_archive(folder, archive, state, strict=True)
        return checksums

    return {name: value for of_rank in ranks.on_all(write_own) for name, value in of_rank.items()}


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.iterdir())


def _fingerprints(frozen: dict[str, Tensor]) -> dict[str, str]:
    shardings = {name: str(weight._spec) for name, weight in frozen.items() if is_dtensor(weight)}  # type: ignore[attr-defined]
    return {
        name: fingerprint(local(weight)) + shardings.get(name, "")
        for name, weight in frozen.items()
    }


def _link_frozen(folder: Path, digest: str, verified: VerifiedFiles) -> Checksums:
    """Hard-link the frozen weights from an earlier checkpoint that has an intact copy of them.

    Returns the checksums of the linked files, which are empty if nothing was linked.
    """
    for other in reversed(checkpoint_folder.list_checkpoints(folder.parent)):
        with suppress(ValueError):
            index = checkpoint_folder.read_index(other)
            files = {
                name: checksum
                for name, checksum in index["checksums"].items()
                if name.startswith("frozen")
            }
            is_same = index["frozen_digest"] == digest and verified.is_intact(other, files)
            if is_same and link_files(other, folder, files):
                return files
    return {}


def _training_state(ctx: Context) -> dict[str, Any]:
    states = {
        name: full_optimizer_state(ctx.model, part) if name == "optimizer" else part.state_dict()
        for name, part in stateful_parts(ctx).items()
    }
    return states | {"classes": class_names(ctx)}


def _rank_state(ctx: Context, at_epoch_end: bool) -> dict[str, Any]:
    run_state = ctx._run_state
    start, generators = run_state.data_start or (None, [])
    ctx.epoch._unread.read()
    return {
        "epoch": ctx.epoch.current + 1 if at_epoch_end else ctx.epoch.current,
        "steps": run_state.steps,
        "history": run_state.history,
        "open_row": run_state.open_row,
        "unit": run_state.accumulation.unit,
        "shares": run_state.ranks.shares,
        "cutting": run_state.layout,
        "remainder": None if at_epoch_end else run_state.remainder,
        "batches_done": 0 if at_epoch_end else run_state.batches_done,
        "start": start,
        "generators": generator_states(run_state.data_loader) if at_epoch_end else generators,
        "random": get_random_state([ctx.device]),
        "means": ctx.inner.means or {},
        # Under FSDP1 each rank has its own buffers, but the model's archive holds only rank 0's.
        "buffers": dict(ctx.model.named_buffers()) if run_state.fsdp1_units else {},
        "callbacks": {
            name: callback.state_dict() for name, callback in stateful_callbacks(ctx).items()
        },
    }
