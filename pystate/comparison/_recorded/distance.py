"""Measures the distance between two saved tensors, each of which may be only a summary."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pystate.comparison._rounding import eps_of
from pystate.debugger._stored import StoredTensor
from pystate.debugger._summary import Summary
from pystate.kernels._backend import difference_of
from pystate.kernels._sketch import BUCKETS, EXTREMES

Saved = StoredTensor | Summary | Tensor
_NOT_FINITE = "has NaN, inf or a mask at different positions in the two"


class TensorDistance(NamedTuple):
    """How far apart two tensors are."""

    absolute: float
    """The L2 norm of the difference. It is inf if the shapes or the non-finite positions differ."""
    norm: float
    """The L2 norm of the first tensor."""
    numel: int
    eps: float
    is_integer: bool
    peak: float = 0
    """The largest difference divided by the largest magnitude, or 0 if that is not known."""
    description: str | None = None
    """What differs, if a number cannot express it."""

    def relative(self, min_rms: float = 0) -> float:
        """The relative L2 error. A tensor whose RMS is below `min_rms` counts as that large."""
        if not self.absolute:
            return self.absolute
        norm = max(self.norm, min_rms * math.sqrt(self.numel))
        return self.absolute / norm if norm else math.inf

    @property
    def rms(self) -> float:
        """The root mean square of the first tensor."""
        return self.norm / math.sqrt(self.numel or 1)

    @property
    def is_beyond_a_cast(self) -> bool:
        """Whether the tensors differ by more than a cast to the coarser dtype explains."""
        return max(self.relative(), self.peak) > (0 if self.is_integer else self.eps)


def distance_between(first: Saved, second: Saved, factor: float = 1) -> TensorDistance:
    """Measures `first` against `second * factor`. The factor undoes a different loss scale."""
    dtypes = first.dtype, second.dtype
    first_shape, second_shape = list(first.shape), list(second.shape)
    distance = partial(
        TensorDistance,
        numel=math.prod(first_shape),
        eps=max(map(eps_of, dtypes)),
        is_integer=not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes),
    )
    if first_shape != second_shape or first.dtype.is_complex != second.dtype.is_complex:
        return distance(math.inf, 1, description=f"has the shapes {first_shape} and {second_shape}")
    if isinstance(first, Summary) or isinstance(second, Summary):
        first, second = _as_summary(first), _as_summary(second)
        if first._row[EXTREMES] != second._row[EXTREMES]:
            return distance(math.inf, first.norm, description=_NOT_FINITE)
        if dtypes[0] == dtypes[1] and first.checksum == second.checksum and factor == 1:
            return distance(0, first.norm)
        return distance(float((first._row - factor * second._row)[:BUCKETS].norm()), first.norm)
    scaled = _as_tensor(second) if factor == 1 else _as_tensor(second).double() * factor
    difference = difference_of(_as_tensor(first), scaled)
    norm = math.sqrt(difference.reference_squares)
    if difference.mismatches:
        return distance(math.inf, norm, description=_NOT_FINITE)
    peak = difference.largest / (difference.reference_largest or 1)
    return distance(math.sqrt(difference.squares), norm, peak=peak)


def have_same_bits(first: Saved, second: Saved) -> bool:
    if (first.dtype, tuple(first.shape)) != (second.dtype, tuple(second.shape)):
        return False
    if isinstance(first, Summary) or isinstance(second, Summary):
        return _as_summary(first).checksum == _as_summary(second).checksum
    return torch.equal(_as_bytes(first), _as_bytes(second))


def _as_bytes(saved: StoredTensor | Tensor) -> Tensor:
    return _as_tensor(saved).contiguous().view(-1).view(torch.uint8)


def _as_tensor(saved: StoredTensor | Tensor) -> Tensor:
    return saved.whole() if isinstance(saved, StoredTensor) else saved


def _as_summary(saved: Saved) -> Summary:
    return saved if isinstance(saved, Summary) else Summary._of(_as_tensor(saved))
