"""The scan in plain torch. It handles tensors that the kernels cannot, and checks the kernels."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pystate._common.pieces import pieces_of
from pystate.kernels._result import Scan

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1
# The temporaries of a piece take about six times its widened size.
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class PendingScan:
    """A scan whose numbers are still on the tensor's device, so nothing has synchronised yet."""

    numbers: Tensor  # int64: min_nonzero, max_finite, then counts of non-zeros, NaN, +inf and -inf
    magnitude_dtype: torch.dtype
    numel: int

    def finish(self, numbers: Sequence[int]) -> Scan:
        """Build the `Scan` from a host copy of `self.numbers`."""
        nonzeros, nans, posinfs, neginfs = numbers[2:]
        nonfinite = nans + posinfs + neginfs
        min_nonzero = self._decode(numbers[0]) if nonzeros > nonfinite else math.inf
        max_finite = self._decode(numbers[1])
        abs_min = type(max_finite)(0) if nonzeros < self.numel else min_nonzero
        abs_max = math.inf if nonfinite else max_finite
        if nans:
            abs_min = abs_max = math.nan
        extremes = abs_min, abs_max, min_nonzero, max_finite
        return Scan(*extremes, nans, posinfs, neginfs, self.numel, nonfinite == 0)

    def _decode(self, number: int) -> float:
        """Recover a magnitude from the integer that `start_scan` stored for it."""
        if self.magnitude_dtype == torch.int64:
            return number - _INT64_MIN
        as_int, as_float = ("q", "d") if self.magnitude_dtype == torch.float64 else ("i", "f")
        return float(struct.unpack(as_float, struct.pack(as_int, number))[0])


def start_scan(tensor: Tensor) -> PendingScan:
    """Queue the reductions on the tensor's device, without waiting for them."""
    values, numel = stored_values(tensor.detach())
    if values.numel() == 0:
        # One zero gives every reduction something to work on, and changes none of their results.
        values = torch.zeros(1, dtype=_wide_dtype(values), device=values.device)
    size = _PIECE_BYTES // _wide_dtype(values).itemsize
    rows, dtypes = zip(*map(_scan_piece, pieces_of(values, size)), strict=True)
    if len(rows) == 1:
        return PendingScan(rows[0], dtypes[0], numel)
    # Magnitudes keep their order as integers.
    table = torch.stack(rows)
    numbers = torch.cat([table[:, :1].amin(0), table[:, 1:2].amax(0), table[:, 2:].sum(0)])
    return PendingScan(numbers, dtypes[0], numel)


def _scan_piece(piece: Tensor) -> tuple[Tensor, torch.dtype]:
    values = _widen(piece)
    reduce = _reduce_integers if values.dtype in (torch.int64, torch.uint64) else _reduce_floats
    min_nonzero, max_finite, masks = reduce(values)
    bits = torch.int32 if max_finite.dtype == torch.float32 else torch.int64
    extremes = [extreme.view(bits).long() for extreme in (min_nonzero, max_finite)]
    return torch.stack([*extremes, *(mask.sum() for mask in masks)]), max_finite.dtype


def reference_scan(tensor: Tensor) -> Scan:
    pending = start_scan(tensor)
    return pending.finish(pending.numbers.tolist())


def stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    """Return the stored values, and the number of elements including implicit sparse zeros."""
    if tensor.is_nested:
        parts = [part.reshape(-1) for part in tensor.unbind()]
        values = torch.cat(parts) if parts else torch.empty(0, dtype=tensor.dtype)
        return values, values.numel()
    if tensor.layout == torch.sparse_coo:
        return tensor.coalesce().values(), tensor.numel()
    if tensor.layout != torch.strided:
        return tensor.values(), tensor.numel()
    return tensor, tensor.numel()


def _wide_dtype(values: Tensor) -> torch.dtype:
    if values.is_complex():
        # The modulus of a finite complex64 can exceed float32. Apple's GPUs have nothing wider.
        return torch.complex64 if values.is_mps else torch.complex128
    if values.is_floating_point():
        return torch.float64 if values.dtype == torch.float64 else torch.float32
    return torch.uint64 if values.dtype == torch.uint64 else torch.int64


def _widen(values: Tensor) -> Tensor:
    return values.to(_wide_dtype(values)).resolve_conj().resolve_neg()


def _reduce_floats(values: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return min_nonzero, max_finite, and the masks of non-zero, NaN, +inf and -inf elements."""
    nan = values.isnan()
    infinite = values.isinf() & ~nan
    parts = (values.real, values.imag) if values.is_complex() else (values,)
    positive = (parts[0] == math.inf) | (parts[-1] == math.inf)
    nonzero = values != 0
    finite = ~(nan | infinite)
    magnitude = values.abs()
    return (
        torch.where(finite & nonzero, magnitude, math.inf).amin(),
        torch.where(finite, magnitude, 0.0).amax(),
        [nonzero, nan, infinite & positive, infinite & ~positive],
    )


def _reduce_integers(values: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    # A magnitude needs all 64 bits. Subtracting 2**63 makes it fit an int64 and keeps the order.
    magnitude = values.view(torch.int64) if values.dtype == torch.uint64 else values.abs()
    shifted = magnitude ^ _INT64_MIN
    nonzero = magnitude != 0
    never = nonzero.new_zeros(1)  # An integer is never NaN, +inf or -inf.
    masks = [nonzero, never, never, never]
    return torch.where(nonzero, shifted, _INT64_MAX).amin(), shifted.amax(), masks
