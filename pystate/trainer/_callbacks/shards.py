"""Saves and loads a checkpoint's DTensors, as safetensors through torch.distributed.checkpoint.

In the archive of the model or the optimizer, a Reference stands in for each DTensor.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pystate._common import nested
from pystate._common.archive import Reference
from pystate._common.distributed import is_dtensor, local


def folder_of_shards(checkpoint: Path, part: str) -> Path:
    return checkpoint / f"{part}-shards"


def extract_shards(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """Replace each DTensor with a Reference. Returns the new state, and the DTensors by key."""
    shards: dict[str, Tensor] = {}
    storages: set[Any] = set()

    def take(path: nested.Path, leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        # Different meshes, such as pipeline stages, may use one name for different tensors, so the
        # key includes the mesh's first rank.
        first_rank = int(leaf.device_mesh.mesh.min())
        key = ".".join(map(str, (f"from-rank-{first_rank}", *path) if first_rank else path))
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = local(leaf).untyped_storage()
        shards[key] = leaf.detach().clone() if storage in storages else leaf.detach()
        storages.add(storage)
        return Reference([key, list(leaf.shape), leaf.dtype])

    return nested.map_leaves(take, state), shards


def write_shards(folder: Path, shards: dict[str, Tensor]) -> None:
    """Write the DTensors. Every rank must call this, and if one fails, all raise."""
    with _library(OSError, f"{folder} could not be written") as dcp:
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(shards, storage_writer=writer)


def shape_of(value: Any) -> list[int]:
    """The shape of a tensor, or of the DTensor that a Reference stands for."""
    return list(value.key[1] if isinstance(value, Reference) else value.shape)


def restore_shards(state: Any, folder: Path, counterpart: Callable[[nested.Path], Any]) -> Any:
    """Load the referenced DTensors, and shard each tensor like its counterpart in this run.

    The sharding at the time of saving does not matter. No collective is used.
    """
    wanted: dict[str, Tensor] = {}

    def put(path: nested.Path, leaf: Any) -> Any:
        if not isinstance(leaf, (Reference, Tensor)):
            return leaf
        like = counterpart(path)
        if isinstance(leaf, Reference):
            key, shape, dtype = leaf.key
            return wanted.setdefault(key, _empty_like(like, shape, dtype))
        return _shard_like(like, leaf) if is_dtensor(like) and like.shape == leaf.shape else leaf

    state = nested.map_leaves(put, state)
    if wanted:
        with _library(ValueError, f"{folder} could not be read") as dcp:
            dcp.load(wanted, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    return state


def from_own_shard(like: Any, shard: Tensor) -> Tensor:
    """Wrap a format 1 shard, which is a rank's local tensor, in a DTensor like `like`."""
    if not is_dtensor(like):
        return shard
    result: Any = torch.empty_like(like, dtype=shard.dtype).detach()
    result._local_tensor.copy_(shard)
    return result  # type: ignore[no-any-return]


def _empty_like(like: Any, shape: list[int], dtype: torch.dtype) -> Tensor:
    if not is_dtensor(like):
        return torch.empty(shape, dtype=dtype)
    if list(like.shape) == shape:
        return torch.empty_like(like, dtype=dtype).detach()
    return like.new_zeros(shape, dtype=dtype).detach()  # type: ignore[no-any-return]


def _shard_like(like: Any, full: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full.detach(), like.device_mesh, like.placements, src_data_rank=None)


@contextmanager
def _library(kind: type[Exception], failure: str) -> Iterator[Any]:
    """Yield torch.distributed.checkpoint, and convert its failures into a `kind` error."""
    import torch.distributed.checkpoint as dcp  # It is slow to import.

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage")
            yield dcp
    except dcp.CheckpointException as error:  # This derives from BaseException, not Exception.
        rank, (cause, _) = next(iter(error.failures.items()))
        raise kind(f"{failure} on rank {rank}: {cause}") from None
