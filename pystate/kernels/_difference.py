"""Measures how far one tensor lies from another, in one pass over both, in any two dtypes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pystate._common.pieces import piece_indices
from pystate.kernels._extension import native
from pystate.kernels._flat import (
    NATIVE_DTYPES,
    PIECE_ELEMENTS,
    as_real,
    extreme_of,
    new_partials,
    readable_dtype,
)


# The extension fills these fields by position.
class Difference(NamedTuple):
    """Sums of squares and largest magnitudes, of `candidate - reference` and of the reference.

    Positions where both tensors hold a NaN, or both hold a mask value of the same sign (see
    `extreme_of`), count in no field.
    """

    squares: float = 0
    reference_squares: float = 0
    largest: float = 0
    reference_largest: float = 0
    mismatches: float = 0
    """The number of positions where a NaN or an inf in one tensor has no match in the other."""

    @property
    def relative(self) -> float:
        """The L2 norm of the difference, divided by the L2 norm of the reference."""
        if self.mismatches or (self.squares and not self.reference_squares):
            return math.inf
        return self.squares and math.sqrt(self.squares / self.reference_squares)


def difference(
    reference: Tensor, candidate: Tensor, use_kernels: Callable[[torch.device], bool]
) -> Difference:
    """Compare two dense tensors of one shape. If device and layout match, nothing is copied."""
    reference, candidate = as_real(reference), as_real(candidate)
    if not candidate.is_contiguous():
        order = sorted(range(candidate.ndim), key=candidate.stride, reverse=True)
        reference, candidate = reference.permute(order), candidate.permute(order)
    measure = native_difference if use_kernels(candidate.device) else reference_difference
    parts = [measure(*pair) for pair in _flat_pairs(reference, candidate)]
    return parts[0] if len(parts) == 1 else merged(parts)


def merged(parts: Iterable[Sequence[float]]) -> Difference:
    """Combine the `Difference`s of several pieces of a tensor."""
    squares, reference_squares, largest, reference_largest, mismatches = zip(
        Difference(), *parts, strict=True
    )
    return Difference(
        sum(squares), sum(reference_squares), max(largest), max(reference_largest), sum(mismatches)
    )


def native_difference(reference: Tensor, candidate: Tensor) -> Difference:
    width = len(Difference._fields)
    partials = new_partials(reference, width)
    native.difference(reference, candidate, partials)
    if partials.is_cpu:
        return Difference(*partials.tolist())
    return merged(partials.view(-1, width).tolist())


def reference_difference(reference: Tensor, candidate: Tensor) -> Difference:
    """Compute the difference of two flat tensors in plain torch."""
    parts = []
    for pair in zip(reference.split(PIECE_ELEMENTS), candidate.split(PIECE_ELEMENTS), strict=True):
        expected, actual = (piece.cpu().double() for piece in pair)
        are_extreme = (expected.abs() >= extreme_of(reference.dtype)) & (
            actual.abs() >= extreme_of(candidate.dtype)
        )
        agree = (are_extreme & (expected.sign() == actual.sign())) | (
            expected.isnan() & actual.isnan()
        )
        are_finite = expected.isfinite() & actual.isfinite()
        magnitudes = [values[are_finite & ~agree].abs() for values in (actual - expected, expected)]
        sums = [float(values.square().sum()) for values in magnitudes]
        maxima = [float(values.max()) if len(values) else 0.0 for values in magnitudes]
        parts.append((*sums, *maxima, float((~are_finite & ~agree).sum())))
    return merged(parts)


def _flat_pairs(reference: Tensor, candidate: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield matching flat pieces of both tensors, in a dtype and layout that the kernels read."""
    pair = reference, candidate
    is_ready = all(tensor.is_contiguous() and tensor.dtype in NATIVE_DTYPES for tensor in pair)
    if is_ready and reference.device == candidate.device:
        yield reference.view(-1), candidate.view(-1)
        return
    for index in piece_indices(reference.shape, PIECE_ELEMENTS):
        first, second = (
            x[index].to(candidate.device, readable_dtype(x.dtype)).contiguous() for x in pair
        )
        yield first.view(-1), second.view(-1)
