"""A checkpoint's DTensors. torch.distributed.checkpoint stores them, as safetensors files.

The archive of their part holds a reference in the place of each.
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


def take_shards_out(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """The state with references, and the DTensors by their keys."""
    shards: dict[str, Tensor] = {}
    storages: set[Any] = set()

    def take(path: nested.Path, leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        # Tensors of one name are others on another mesh, as in the stages of a pipeline.
        first = int(leaf.device_mesh.mesh.min())
        key = ".".join(map(str, (f"from-rank-{first}", *path) if first else path))
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = local(leaf).untyped_storage()
        shards[key] = leaf.detach().clone() if storage in storages else leaf.detach()
        storages.add(storage)
        return Reference([key, list(leaf.shape), leaf.dtype])

    return nested.map_leaves(take, state), shards


def write_shards(folder: Path, shards: dict[str, Tensor]) -> None:
    """Every rank calls this. If one fails, all raise."""
    with _library(OSError, f"{folder} could not be written") as dcp:
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(shards, storage_writer=writer)


def shape_of(value: Any) -> list[int]:
    """Of a tensor, or of the DTensor that a reference stands for."""
    return list(value.key[1] if isinstance(value, Reference) else value.shape)


def put_shards_in(state: Any, folder: Path, counterpart: Callable[[nested.Path], Any]) -> Any:
    """Each tensor is cut like its counterpart in this run, however it was cut when it was saved.

    No rank waits for another.
    """
    wanted: dict[str, Tensor] = {}

    def put(path: nested.Path, leaf: Any) -> Any:
        if not isinstance(leaf, (Reference, Tensor)):
            return leaf
        like = counterpart(path)
        if isinstance(leaf, Reference):
            key, shape, dtype = leaf.key
            return wanted.setdefault(key, _empty_like(like, shape, dtype))
        return _cut_like(like, leaf) if is_dtensor(like) and like.shape == leaf.shape else leaf

    state = nested.map_leaves(put, state)
    if wanted:
        with _library(ValueError, f"{folder} could not be read") as dcp:
            dcp.load(wanted, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    return state


def from_own_shard(like: Any, shard: Tensor) -> Tensor:
    """Format 1 holds each rank's shard as it was."""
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


def _cut_like(like: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)


@contextmanager
def _library(kind: type[Exception], failure: str) -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # It is slow to import.

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage")
            yield dcp
    except dcp.CheckpointException as error:  # It is no Exception.
        rank, (cause, _) = next(iter(error.failures.items()))
        raise kind(f"{failure} on rank {rank}: {cause}") from None
