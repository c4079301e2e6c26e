"""Padded copies in plain torch and NumPy, for all that the kernels cannot take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pystate.kernels._padding import padding_element


class RowOrder(NamedTuple):
    """Where the rows of a gathered chunk belong. It holds equally many from each rank, in rank
    order, and a rank's i-th row of all belongs at ``rank * rank_step + i * row_step``."""

    ranks: int = 1
    rank_step: int = 0
    row_step: int = 1

    def rows_of(self, rank: int, start: int, stop: int) -> slice:
        first = rank * self.rank_step
        return slice(first + start * self.row_step, first + stop * self.row_step, self.row_step)


def empty_like(array: Any, shape: Sequence[int]) -> Any:
    """Of the same kind, dtype and device."""
    return array.new_empty(shape) if isinstance(array, Tensor) else np.empty(shape, array.dtype)


def needs_padding(shape: Sequence[int], inner: Sequence[int]) -> bool:
    """Whether an array of this shape leaves gaps in rows of the shape `inner`."""
    return shape[0] > 0 and 0 not in inner and tuple(shape[1:]) != tuple(inner)


def reference_concat(parts: Sequence[Any], padding: Any, left: bool) -> Any:
    """The parts have one dtype. Tensors stay in autograd's graph."""
    inner = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    blocks = []
    for part in parts:
        block, shape = part, (len(part), *inner)
        if part.shape != shape:
            block = empty_like(part, shape)
            _write(block, part, padding, left)
        blocks.append(block)
    return torch.cat(blocks) if isinstance(parts[0], Tensor) else np.concatenate(blocks)


def reference_reorder(
    out: Any, chunks: Sequence[Any], order: RowOrder, done: int, padding: Any, left: bool
) -> None:
    """This casts, with no temporary, where a chunk's dtype is not that of `out`."""
    for chunk in chunks:
        share = len(chunk) // order.ranks
        for rank in range(order.ranks):
            block = out[order.rows_of(rank, done, done + share)]
            _write(block, chunk[rank * share :][: len(block)], padding, left)
        done += share


def _write(block: Any, part: Any, padding: Any, left: bool) -> None:
    if needs_padding(part.shape, block.shape[1:]):
        block[...] = padding_element(padding, block.dtype)[0]
    sizes = zip(part.shape, block.shape, strict=True)
    block[tuple(slice(size - n, size) if left else slice(n) for n, size in sizes)] = part
