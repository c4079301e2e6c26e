"""Moves the step's gradients from a GPU to the host, while a replay computes them a second time."""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pystate._common.distributed import local
from pystate._common.nested import tensors_in
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._blame.tracer import BlameTracer

# Gradients that take less than this share of the allocated memory are not worth moving.
_SMALLEST_SHARE = 1 / 32
# All the ranks of a machine may replay at once, and must leave most of its memory alone.
_LARGEST_SHARE_OF_HOST = 1 / 4


@contextmanager
def parked_on_host(blame: BlameTracer, gradients: Iterable[Tensor | None]) -> Iterator[None]:
    """Frees the gradients' storages for the block. Every view of them is valid again afterwards.

    Another object may hold such a storage, as DDP's buckets do. If the replay uses it, it is
    brought back before the operation runs.
    """
    parked: dict[UntypedStorage, Tensor] = {}

    def bring_back_used(arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            if tensor.layout == torch.strided and tensor.untyped_storage() in parked:
                _bring_back(tensor.untyped_storage(), parked.pop(tensor.untyped_storage()))

    try:
        with unobserved():
            for storage in _worth_parking(gradients):
                parked[storage] = _bytes_of(storage).cpu()
                storage.resize_(0)
        blame.before_operation = bring_back_used if parked else None
        yield
    finally:
        blame.before_operation = None
        if parked:
            gc.collect()  # A cycle may hold the replay's activations, whose memory is needed now.
        with unobserved():
            while parked:
                _bring_back(*parked.popitem())


def _worth_parking(gradients: Iterable[Tensor | None]) -> list[UntypedStorage]:
    shards = [local(gradient) for gradient in gradients if gradient is not None]
    storages = {shard.untyped_storage() for shard in shards if shard.is_cuda and has_storage(shard)}
    devices = {storage.device for storage in storages}
    nbytes = sum(storage.nbytes() for storage in storages)
    if not storages or nbytes < _SMALLEST_SHARE * sum(map(torch.cuda.memory_allocated, devices)):
        return []
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes / len(devices) * torch.cuda.device_count() > _LARGEST_SHARE_OF_HOST * host_bytes:
        return []
    if _may_have_fixed_addresses():
        return []
    for device in devices:
        torch.cuda.synchronize(device)  # Any stream may have written a gradient.
    return [storage for storage in storages if storage.resizable()]


def _may_have_fixed_addresses() -> bool:
    """A storage comes back at another address, which a CUDA graph would not know of."""
    if torch.cuda.get_allocator_backend() != "native":  # Other allocators do not show their pools.
        return True
    return any(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())


def _bring_back(storage: UntypedStorage, content: Tensor) -> None:
    storage.resize_(len(content))
    _bytes_of(storage).copy_(content)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
