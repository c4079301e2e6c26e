"""A model's weights and buffers, on their way into a checkpoint and out of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.archive import Reference, read_archive
from pystate._common.distributed import is_dtensor, local
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import unwrapped
from pystate.trainer._callbacks import shards
from pystate.trainer._callbacks.checkpoint_folder import newest_whole, read_index
from pystate.trainer._core.fsdp1 import outermost_units, whole_state_dicts


def weights_of(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """All that may change from step to step, and the frozen parameters, by their plain names."""
    with _holder_of_weights(model) as holder:
        plain = ModelIndex(holder).plain_name
        weights = {plain(name): value for name, value in holder.state_dict().items()}
        parameters = holder.named_parameters(remove_duplicate=False)
        names = [plain(name) for name, one in parameters if not one.requires_grad]
    return weights, {name: weights.pop(name) for name in names if _is_dense(weights.get(name))}


def load_weights(model: nn.Module, checkpoint: str | os.PathLike[str], rank: int = 0) -> None:
    """Put a checkpoint's weights and buffers into a model. Given a directory, the newest's.

    The model may be sharded in another way than the saved one, or not at all. Of a sharded model's
    buffers, each rank has saved its own, and `rank` says whose to take.
    """
    folder = newest_whole(Path(checkpoint))
    if folder is None:
        raise FileNotFoundError(f"There is no checkpoint in {checkpoint}.")
    load_model(model, folder, read_index(folder), rank)


def load_model(model: nn.Module, folder: Path, index: dict[str, Any], rank: int) -> None:
    names = {part: archive_name(part, rank, index) for part in ("model", "frozen")}
    parts = {
        part: read_archive(folder, name, index["checksums"])
        for part, name in names.items()
        if part == "model" or f"{name}.json" in index["checksums"]
    }
    has_own_shards = index["sharded"] and index["format_version"] == 1
    with _holder_of_weights(model) as holder:
        state, plain = holder.state_dict(), ModelIndex(holder).plain_name
        keys = {plain(key): key for key in state}
        own = {name: state[key] for name, key in keys.items()}
        buffers = {plain(name): name for name, _ in holder.named_buffers(remove_duplicate=False)}
        saved = {name: value for part in parts.values() for name, value in part.items()}
        shown = {
            name: local(x) if has_own_shards and is_dtensor(x) else x for name, x in own.items()
        }
        _check_fit(shown, saved, buffers, folder)

        for part, weights in parts.items():
            if has_own_shards:
                weights = {name: shards.from_own_shard(own[name], x) for name, x in weights.items()}
            else:
                source = shards.folder_of_shards(folder, part)
                weights = shards.put_shards_in(weights, source, lambda path: own[str(path[0])])
            # The model's own dict is filled, as it carries the versions that some modules ask for.
            state.update({keys[name]: value for name, value in weights.items()})
        for name in buffers.keys() & keys.keys():
            _make_room(holder, buffers[name], state[keys[name]])
        try:
            holder.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"{folder} does not fit this model. {error}") from None


def archive_name(part: str, rank: int, index: dict[str, Any]) -> str:
    return f"{part}-{rank % index['ranks']}" if index["sharded"] else part


@contextmanager
def _holder_of_weights(model: nn.Module) -> Iterator[nn.Module]:
    """The module whose state dict has whole weights, or DTensors."""
    has_units = bool(outermost_units(model))
    with whole_state_dicts(model) if has_units else nullcontext():
        yield model if has_units else unwrapped(model)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not hasattr(type(local(value)), "__tensor_flatten__")


def _check_fit(own: dict[str, Any], saved: dict[str, Any], buffers: Any, folder: Path) -> None:
    """It runs before anything is loaded, so that a model which does not fit stays as it was."""
    for name in own | saved:
        ours, theirs = (_describe(one, name) for one in (own, saved))
        value: Any = own.get(name)
        # A lazy weight takes any shape, and a module may resize its buffers, as observers do.
        is_open = nn.parameter.is_lazy(value) or name in buffers
        if ours != theirs and not (is_open and name in own and name in saved):
            raise ValueError(f"{name} is {ours} in this model, but {theirs} in {folder}.")


def _describe(weights: dict[str, Any], name: str) -> str:
    value: Any = weights.get(name)
    if not nn.parameter.is_lazy(value) and isinstance(value, (Tensor, Reference)):
        return f"of shape {shards.shape_of(value)}"
    return "present" if name in weights else "absent"


def _make_room(model: nn.Module, name: str, saved: Any) -> None:
    """torch cannot copy into a buffer that is empty, or sparse with another number of entries."""
    prefix, _, key = name.rpartition(".")
    owner = model.get_submodule(prefix)
    own = getattr(owner, key)
    if nn.parameter.is_lazy(own):
        return
    is_sparse = own.layout != torch.strided and own.shape == saved.shape
    if is_sparse or (own.numel() == 0 and own.shape != saved.shape):
        setattr(owner, key, saved.to(own.device, copy=True))
