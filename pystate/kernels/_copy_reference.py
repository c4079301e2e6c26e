"""Padded copies in plain torch and NumPy, for the inputs that the kernels cannot take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pystate.kernels._padding import padding_element


class RowOrder(NamedTuple):
    """Maps the rows of a gathered chunk to their positions in the result.

    A chunk holds the same number of rows from each rank, in rank order. A rank's i-th row, counted
    over all chunks, belongs at ``rank * rank_step + i * row_step``.
    """

    ranks: int = 1
    rank_step: int = 0
    row_step: int = 1

    def rows_of(self, rank: int, start: int, stop: int) -> slice:
        """Return the slice of the result that holds this rank's rows from `start` to `stop`."""
        first = rank * self.rank_step
        return slice(first + start * self.row_step, first + stop * self.row_step, self.row_step)


def empty_like(array: Any, shape: Sequence[int]) -> Any:
    """Return an uninitialised tensor or array of this shape, with `array`'s dtype and device."""
    return array.new_empty(shape) if isinstance(array, Tensor) else np.empty(shape, array.dtype)


def needs_padding(shape: Sequence[int], row_shape: Sequence[int]) -> bool:
    """Return whether an array of this shape leaves gaps when its rows are put in `row_shape`."""
    return shape[0] > 0 and 0 not in row_shape and tuple(shape[1:]) != tuple(row_shape)


def reference_concat(parts: Sequence[Any], padding: Any, left: bool) -> Any:
    """Pad and concatenate parts that have one dtype. Tensors stay in the autograd graph."""
    row_shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    blocks = []
    for part in parts:
        block, shape = part, (len(part), *row_shape)
        if part.shape != shape:
            block = empty_like(part, shape)
            _write(block, part, padding, left)
        blocks.append(block)
    return torch.cat(blocks) if isinstance(parts[0], Tensor) else np.concatenate(blocks)


def reference_reorder(
    out: Any, chunks: Sequence[Any], order: RowOrder, done: int, padding: Any, left: bool
) -> None:
    """Implement `reorder`. A chunk of another dtype than `out` is cast without a temporary copy."""
    for chunk in chunks:
        rows_per_rank = len(chunk) // order.ranks
        for rank in range(order.ranks):
            block = out[order.rows_of(rank, done, done + rows_per_rank)]
            _write(block, chunk[rank * rows_per_rank :][: len(block)], padding, left)
        done += rows_per_rank


def _write(block: Any, part: Any, padding: Any, left: bool) -> None:
    """Copy `part` into one corner of `block`, and fill the rest with padding."""
    if needs_padding(part.shape, block.shape[1:]):
        block[...] = padding_element(padding, block.dtype)[0]
    sizes = zip(part.shape, block.shape, strict=True)
    block[tuple(slice(size - n, size) if left else slice(n) for n, size in sizes)] = part
