"""How far one tensor lies from another, in one pass over both, whatever their dtypes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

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
    """Places where both have a NaN, or a mask of the same sign, count in none of these."""

    squares: float = 0
    reference_squares: float = 0
    largest: float = 0
    reference_largest: float = 0
    mismatches: float = 0
    """The places where only one of the two is NaN, or that infinity."""

    @property
    def relative(self) -> float:
        """The L2 norm of the difference, over that of the reference."""
        if self.mismatches or (self.squares and not self.reference_squares):
            return math.inf
        return self.squares and math.sqrt(self.squares / self.reference_squares)


def difference(
    reference: Tensor, candidate: Tensor, use_kernels: Callable[[torch.device], bool]
) -> Difference:
    """Of dense tensors of one shape. With the same device and layout, nothing is copied."""
    reference, candidate = as_real(reference), as_real(candidate)
    if not candidate.is_contiguous():
        order = sorted(range(candidate.ndim), key=candidate.stride, reverse=True)
        reference, candidate = reference.permute(order), candidate.permute(order)
    measure = native_difference if use_kernels(candidate.device) else reference_difference
    parts = [measure(*pair) for pair in _flat_pairs(reference, candidate)]
    return parts[0] if len(parts) == 1 else merged(parts)


def merged(parts: Iterable[Sequence[float]]) -> Difference:
    squares, norms, gaps, highs, mismatches = zip(Difference(), *parts, strict=True)
    return Difference(sum(squares), sum(norms), max(gaps), max(highs), sum(mismatches))


def native_difference(reference: Tensor, candidate: Tensor) -> Difference:
    partials = new_partials(reference, width := len(Difference._fields))
    native.difference(reference, candidate, partials)
    if partials.is_cpu:
        return Difference(*partials.tolist())
    return merged(partials.view(-1, width).tolist())


def reference_difference(reference: Tensor, candidate: Tensor) -> Difference:
    parts = []
    for pair in zip(reference.split(PIECE_ELEMENTS), candidate.split(PIECE_ELEMENTS), strict=True):
        ours, theirs = (one.cpu().double() for one in pair)
        are_extreme = (ours.abs() >= extreme_of(reference.dtype)) & (
            theirs.abs() >= extreme_of(candidate.dtype)
        )
        agree = (are_extreme & (ours.sign() == theirs.sign())) | (ours.isnan() & theirs.isnan())
        are_finite = ours.isfinite() & theirs.isfinite()
        both = [x[are_finite & ~agree].abs() for x in (theirs - ours, ours)]
        sums = [float(x.square().sum()) for x in both]
        highs = [float(x.max()) if len(x) else 0.0 for x in both]
        parts.append((*sums, *highs, float((~are_finite & ~agree).sum())))
    return merged(parts)


def _flat_pairs(reference: Tensor, candidate: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    pair = reference, candidate
    is_ready = all(one.is_contiguous() and one.dtype in NATIVE_DTYPES for one in pair)
    if is_ready and reference.device == candidate.device:
        yield reference.view(-1), candidate.view(-1)
    elif reference.numel() <= PIECE_ELEMENTS:
        first, second = (x.to(candidate.device, readable_dtype(x.dtype)).contiguous() for x in pair)
        yield first.view(-1), second.view(-1)
    else:
        outermost = next(dim for dim, size in enumerate(reference.shape) if size > 1)
        for halves in zip(*(one.chunk(2, outermost) for one in pair), strict=True):
            yield from _flat_pairs(*halves)
