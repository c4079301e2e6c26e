"""Computes a tensor's sketch: a short vector from which distances between tensors are estimated.

csrc/core/sketch.h defines the sketch. Dumps store sketches, so the definition must not change.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pystate.kernels._checksum import LOW_HALF, SAME_SIZE_INTEGERS, scramble
from pystate.kernels._extension import native
from pystate.kernels._flat import PIECE_ELEMENTS, as_real, extreme_of, new_partials, readable_dtype

BUCKETS = 32
SQUARES, LARGEST, EXTREMES, NONFINITE, CHECKSUM, WIDTH = range(BUCKETS, BUCKETS + 6)
"""The indices of the fields after the buckets, and a sketch's length. CHECKSUM holds int64 bits."""
_SALT = 0x9E3779B9


def sketch(tensor: Tensor, use_kernels: Callable[[torch.device], bool]) -> Tensor:
    """Sketch a dense tensor's elements in row-major order. The kernel does not synchronise."""
    values = as_real(tensor)
    flat = values.to(readable_dtype(values.dtype)).contiguous().view(-1)
    return native_sketch(flat) if use_kernels(flat.device) else reference_sketch(flat)


def native_sketch(flat: Tensor) -> Tensor:
    partials = new_partials(flat, WIDTH)
    native.sketch(flat, partials)
    return partials if flat.is_cpu else _merged(partials.view(-1, WIDTH))


def reference_sketch(flat: Tensor) -> Tensor:
    pieces = flat.split(PIECE_ELEMENTS)
    rows = [_sketch_piece(piece.cpu(), n * PIECE_ELEMENTS) for n, piece in enumerate(pieces)]
    return _merged(torch.stack(rows))


def _sketch_piece(piece: Tensor, start: int) -> Tensor:
    """Sketch, in plain torch, the piece of a flat tensor that begins at index `start`."""
    indices = torch.arange(start, start + len(piece), device="cpu")
    wide = piece.double()
    is_ordinary = wide.abs() < extreme_of(piece.dtype)
    values = wide.where(is_ordinary, 0)
    row = wide.new_zeros(WIDTH)
    sign_flips = scramble(indices // BUCKETS + 1 & LOW_HALF) >> indices % BUCKETS & 1
    row.index_add_(0, indices % BUCKETS, values.where(sign_flips == 0, -values))
    row[SQUARES] = values.square().sum()
    row[LARGEST] = values.abs().max() if len(piece) else 0
    row[EXTREMES] = (~is_ordinary).sum()
    row[NONFINITE] = (~wide.isfinite()).sum()
    size = piece.element_size()
    salts = indices * _SALT & LOW_HALF
    bits = piece.view(SAME_SIZE_INTEGERS[size]).long()
    hashes = scramble(bits & min(LOW_HALF, (1 << 8 * size) - 1) ^ salts)
    if size == 8:
        hashes |= scramble(bits >> 32 & LOW_HALF ^ salts) << 32
    row.view(torch.int64)[CHECKSUM] = hashes.sum()
    return row


def _merged(rows: Tensor) -> Tensor:
    """Combine the sketches of several pieces of a tensor, given as one row each."""
    total = rows.sum(0)
    total[LARGEST] = rows[:, LARGEST].max()
    total.view(torch.int64)[CHECKSUM] = rows.view(torch.int64)[:, CHECKSUM].sum()
    return total
