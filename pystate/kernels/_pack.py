"""Copies many small tensors into one block of memory, with one native call for each device."""

import math
from array import array
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate.kernels._backend import kernels_work
from pystate.kernels._extension import native

# The extension identifies a dtype by its index in this tuple.
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64


class Pack(NamedTuple):
    """Copies of several tensors in one block of bytes."""

    block: Tensor | bytearray
    layout: bytes
    """An array of int64. It begins with one entry for each input: the index at which its record
    starts, or 0 if it was not packed. A record holds the copy's offset in bytes, its dtype, its
    number of dimensions, and its shape."""

    def copy_of(self, place: int) -> Tensor | None:
        """Return a view of the copy of the input at index `place`, or None if it is not here."""
        numbers = memoryview(self.layout).cast("q")
        if not (start := numbers[place]):
            return None
        offset, dtype, ndim = numbers[start], _DTYPES[numbers[start + 1]], numbers[start + 2]
        shape = numbers[start + 3 : start + 3 + ndim].tolist()
        block = self.block
        if isinstance(block, bytearray):
            block = torch.frombuffer(block, dtype=torch.uint8)
        return block[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def pack_small(tensors: list[Any], max_bytes: int) -> tuple[list[Pack], list[int]]:
    """Copy the contiguous tensors that have a dtype in `_DTYPES` and at most `max_bytes` each.

    Returns the packs and the indices of the items that were not copied. None and bool masks are
    neither copied nor listed.
    """
    packs = []
    while True:
        block, layout, unpacked = native.pack(tuple(tensors), max_bytes, _allocate)
        if block is not None:
            packs.append(Pack(block, layout))
        if not unpacked:
            return packs, unpacked
        if block is None:
            more, unpacked = _pack_in_plain_torch(tensors, unpacked, max_bytes)
            return packs + more, unpacked
        remaining = set(unpacked)  # Some of these may lie on another device.
        tensors = [item if index in remaining else None for index, item in enumerate(tensors)]


def _pack_in_plain_torch(
    tensors: list[Any], indices: list[int], max_bytes: int
) -> tuple[list[Pack], list[int]]:
    """Pack what lies on a device without the kernels, with one operation for each dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    unpacked: list[int] = []
    for index in indices:
        item = tensors[index]
        fits = native.has_storage(item) and item.dtype in _DTYPES and item.nbytes <= max_bytes
        fits = fits and item.is_contiguous() and not item.requires_grad
        (groups[item.device, item.dtype] if fits else unpacked).append(index)
    packs = []
    for (_, dtype), group in groups.items():
        layout, offset = array("q", [0] * len(tensors)), 0
        for index in group:
            layout[index] = len(layout)
            layout.extend(
                (offset, _DTYPES.index(dtype), tensors[index].ndim, *tensors[index].shape)
            )
            offset += tensors[index].nbytes
        block = torch.cat([tensors[index].view(-1) for index in group])
        packs.append(Pack(block.view(torch.uint8), layout.tobytes()))
    return packs, unpacked


def _allocate(like: Tensor, nbytes: int) -> Tensor | None:
    if kernels_work(like.device):
        return torch.empty(nbytes, dtype=torch.uint8, device=like.device)
    return None
