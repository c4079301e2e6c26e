"""A few numbers that stand for a tensor. csrc/core/sketch.h defines them, and dumps store them."""

from collections.abc import Callable

import torch
from torch import Tensor

from pystate.kernels._checksum import LOW_HALF, SAME_SIZE_INTEGERS, scramble
from pystate.kernels._extension import native
from pystate.kernels._flat import PIECE_ELEMENTS, as_real, extreme_of, new_partials, readable_dtype

BUCKETS = 32
SQUARES, LARGEST, EXTREMES, NONFINITE, CHECKSUM, WIDTH = range(BUCKETS, BUCKETS + 6)
"""The places that follow the buckets, and a sketch's length. The checksum is an int64's bits."""
_SALT = 0x9E3779B9


def sketch(tensor: Tensor, use_kernels: Callable[[torch.device], bool]) -> Tensor:
    """Of a dense tensor's elements in row-major order. With the kernels it does not wait."""
    values = as_real(tensor)
    flat = values.to(readable_dtype(values.dtype)).contiguous().view(-1)
    return native_sketch(flat) if use_kernels(flat.device) else reference_sketch(flat)


def native_sketch(flat: Tensor) -> Tensor:
    native.sketch(flat, partials := new_partials(flat, WIDTH))
    return partials if flat.is_cpu else _merged(partials.view(-1, WIDTH))


def reference_sketch(flat: Tensor) -> Tensor:
    pieces = flat.split(PIECE_ELEMENTS)
    rows = [_of_a_piece(piece.cpu(), n * PIECE_ELEMENTS) for n, piece in enumerate(pieces)]
    return _merged(torch.stack(rows))


def _of_a_piece(piece: Tensor, start: int) -> Tensor:
    places, wide = torch.arange(start, start + len(piece), device="cpu"), piece.double()
    is_ordinary = wide.abs() < extreme_of(piece.dtype)
    values, row = wide.where(is_ordinary, 0), wide.new_zeros(WIDTH)
    flips = scramble(places // BUCKETS + 1 & LOW_HALF) >> places % BUCKETS & 1
    row.index_add_(0, places % BUCKETS, values.where(flips == 0, -values))
    row[SQUARES], row[LARGEST] = values.square().sum(), values.abs().max() if len(piece) else 0
    row[EXTREMES], row[NONFINITE] = (~is_ordinary).sum(), (~wide.isfinite()).sum()
    size, salts = piece.element_size(), places * _SALT & LOW_HALF
    bits = piece.view(SAME_SIZE_INTEGERS[size]).long()
    hashes = scramble(bits & min(LOW_HALF, (1 << 8 * size) - 1) ^ salts)
    if size == 8:
        hashes |= scramble(bits >> 32 & LOW_HALF ^ salts) << 32
    row.view(torch.int64)[CHECKSUM] = hashes.sum()
    return row


def _merged(rows: Tensor) -> Tensor:
    total = rows.sum(0)
    total[LARGEST] = rows[:, LARGEST].max()
    total.view(torch.int64)[CHECKSUM] = rows.view(torch.int64)[:, CHECKSUM].sum()
    return total
