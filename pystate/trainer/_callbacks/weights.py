"""Collects a model's weights and buffers for a checkpoint, and loads them from one."""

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
from pystate.trainer._callbacks.checkpoint_folder import newest_intact, read_index
from pystate.trainer._core.fsdp1 import full_state_dicts, outermost_units


def weights_of(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Split the state dict into what may change between steps, and the frozen parameters.

    The keys are plain names, without the prefixes that wrappers add.
    """
    with _state_dict_module(model) as module:
        plain = ModelIndex(module).plain_name
        weights = {plain(name): value for name, value in module.state_dict().items()}
        parameters = module.named_parameters(remove_duplicate=False)
        names = [plain(name) for name, parameter in parameters if not parameter.requires_grad]
    return weights, {name: weights.pop(name) for name in names if _is_dense(weights.get(name))}


def load_weights(model: nn.Module, checkpoint: str | os.PathLike[str], rank: int = 0) -> None:
    """Load only the weights and buffers of a `Checkpoint` into a model.

    The model may be sharded differently from the saved one, or not at all.

    Args:
        model: The model to load into, in place.
        checkpoint: One checkpoint's folder, or a Checkpoint's directory to take the newest intact
            one from.
        rank: Whose buffers to load from a sharded checkpoint, where each rank has saved its own.

    Raises:
        FileNotFoundError: There is no checkpoint.
        ValueError: Every checkpoint is damaged, or the names or shapes do not match the model.
    """
    folder = newest_intact(Path(checkpoint))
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
    # Format 1 stores each rank's local shards as plain tensors.
    has_own_shards = index["sharded"] and index["format_version"] == 1
    with _state_dict_module(model) as module:
        state = module.state_dict()
        plain = ModelIndex(module).plain_name
        keys = {plain(key): key for key in state}
        current = {name: state[key] for name, key in keys.items()}
        buffers = {plain(name): name for name, _ in module.named_buffers(remove_duplicate=False)}
        saved = {name: value for part in parts.values() for name, value in part.items()}
        comparable = {
            name: local(value) if has_own_shards and is_dtensor(value) else value
            for name, value in current.items()
        }
        _check_compatible(comparable, saved, buffers, folder)

        for part, weights in parts.items():
            if has_own_shards:
                weights = {
                    name: shards.from_own_shard(current[name], value)
                    for name, value in weights.items()
                }
            else:
                source = shards.folder_of_shards(folder, part)
                weights = shards.restore_shards(weights, source, lambda path: current[str(path[0])])
            # Reuse the model's state dict, since its metadata holds versions that some modules
            # need.
            state.update({keys[name]: value for name, value in weights.items()})
        for name in buffers.keys() & keys.keys():
            _replace_buffer_if_needed(module, buffers[name], state[keys[name]])
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"{folder} does not fit this model. {error}") from None


def archive_name(part: str, rank: int, index: dict[str, Any]) -> str:
    return f"{part}-{rank % index['ranks']}" if index["sharded"] else part


@contextmanager
def _state_dict_module(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the module whose state dict holds full tensors or DTensors."""
    has_units = bool(outermost_units(model))
    with full_state_dicts(model) if has_units else nullcontext():
        yield model if has_units else unwrapped(model)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not hasattr(type(local(value)), "__tensor_flatten__")


def _check_compatible(
    current: dict[str, Any], saved: dict[str, Any], buffers: Any, folder: Path
) -> None:
    """Raise if names or shapes differ. This runs first, so a mismatch leaves the model as is."""
    for name in current | saved:
        ours, theirs = (_describe(weights, name) for weights in (current, saved))
        value: Any = current.get(name)
        # A lazy weight takes any shape, and quantization observers and the like resize their
        # buffers.
        may_differ = nn.parameter.is_lazy(value) or name in buffers
        if ours != theirs and not (may_differ and name in current and name in saved):
            raise ValueError(f"{name} is {ours} in this model, but {theirs} in {folder}.")


def _describe(weights: dict[str, Any], name: str) -> str:
    value: Any = weights.get(name)
    if not nn.parameter.is_lazy(value) and isinstance(value, (Tensor, Reference)):
        return f"of shape {shards.shape_of(value)}"
    return "present" if name in weights else "absent"


def _replace_buffer_if_needed(model: nn.Module, name: str, saved: Any) -> None:
    """Replace a buffer that torch cannot copy into.

    That is an empty buffer, or a sparse one, whose number of entries may differ.
    """
    prefix, _, key = name.rpartition(".")
    owner = model.get_submodule(prefix)
    buffer = getattr(owner, key)
    if nn.parameter.is_lazy(buffer):
        return
    is_sparse = buffer.layout != torch.strided and buffer.shape == saved.shape
    if is_sparse or (buffer.numel() == 0 and buffer.shape != saved.shape):
        setattr(owner, key, saved.to(buffer.device, copy=True))
