"""Copies many small tensors into one block of memory, with one native call for each device."""

import math
from array import array
from collections.abc import Iterator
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
    """In int64, for each tensor: its place, its offset in bytes, its dtype, ndim, and its shape."""

    def unpack(self) -> Iterator[tuple[int, Tensor]]:
        """Each tensor's place among those that were given, and a view of its copy."""
        numbers = iter(array("q", self.layout))
        for place in numbers:
            offset, dtype = next(numbers), _DTYPES[next(numbers)]
            shape = [next(numbers) for _ in range(next(numbers))]
            stop = offset + math.prod(shape) * dtype.itemsize
            yield place, self.block[offset:stop].view(dtype).view(shape)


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
