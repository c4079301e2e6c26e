"""Copies many small tensors into one block of memory, with one native call for each device."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate.kernels._backend import kernels_work
from pystate.kernels._extension import native

# The extension numbers them by their places here.
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64


class Pack(NamedTuple):
    block: Tensor
    layout: bytes
    """In int64. First, for each item that was given, where its record begins, or 0 if it has none.
    A record holds the offset in bytes, the dtype, the number of dimensions, and the shape."""

    def copy_of(self, place: int) -> Tensor | None:
        """A view of the copy of the item at that place, if it is in this pack."""
        numbers = memoryview(self.layout).cast("q")
        if not (start := numbers[place]):
            return None
        offset, dtype, ndim = numbers[start], _DTYPES[numbers[start + 1]], numbers[start + 2]
        shape = numbers[start + 3 : start + 3 + ndim].tolist()
        return (
            self.block[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        )


def pack_small(tensors: list[Any], most_bytes: int) -> tuple[list[Pack], list[int]]:
    """Copy the contiguous tensors of a common dtype that have at most so many bytes each.

    Also returns the places of the items that were left, except those of None and of masks of bool.
    """
    packs = []
    while True:
        block, layout, left = native.pack(tuple(tensors), most_bytes, _allocate)
        if block is not None:
            packs.append(Pack(block, layout))
        if block is None or not left:
            return packs, left
        remaining = set(left)  # Some of these may lie on another device.
        tensors = [item if place in remaining else None for place, item in enumerate(tensors)]


def _allocate(like: Tensor, nbytes: int) -> Tensor | None:
    if like.is_cpu or kernels_work(like.device):
        return torch.empty(nbytes, dtype=torch.uint8, device=like.device)
    return None
