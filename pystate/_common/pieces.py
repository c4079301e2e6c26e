"""Splits tensors into views of a bounded size, so that plain torch needs no large temporary."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor

Index = tuple[slice, ...]


def piece_indices(shape: Sequence[int], size: int) -> Iterator[Index]:
    """Yield indices that cover a tensor of this shape, each with at most `size` elements."""
    if math.prod(shape) <= size:
        yield ()
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= size)
    step = size // math.prod(shape[dim + 1 :])
    for outer in product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield *(slice(place, place + 1) for place in outer), slice(start, start + step)


def pieces_of(tensor: Tensor, size: int) -> list[Tensor]:
    if tensor.numel() <= size:
        return [tensor]
    return [tensor[index] for index in piece_indices(tensor.shape, size)]
