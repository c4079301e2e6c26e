"""How far apart two saved tensors are, whether each is whole or only a summary."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pystate.comparison._rounding import eps_of
from pystate.debugger._stored import StoredTensor
from pystate.debugger._summary import Summary
from pystate.kernels._backend import difference_of
from pystate.kernels._sketch import BUCKETS, EXTREMES

Saved = StoredTensor | Summary | Tensor
_NOT_FINITE = "has NaN, inf or a mask in other places"


class Gap(NamedTuple):
    distance: float
    """The L2 norm of the difference. It is inf for other shapes, or where one has a NaN."""
    norm: float
    """Of the first of the two."""
    numel: int
    eps: float
    is_integer: bool
    peak: float = 0
    """The largest difference over the largest magnitude; 0 if that is not known."""
    words: str | None = None

    def relative(self, least_rms: float = 0) -> float:
        """With `least_rms`, a tensor of smaller values is held against that size."""
        norm = max(self.norm, least_rms * math.sqrt(self.numel))
        return self.distance and (self.distance / norm if norm else math.inf)

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.numel or 1)

    @property
    def is_beyond_a_cast(self) -> bool:
        return max(self.relative(), self.peak) > (0 if self.is_integer else self.eps)


def gap_between(first: Saved, second: Saved, factor: float = 1) -> Gap:
    """The second is multiplied by `factor`, which undoes another loss scale."""
    dtypes, shapes = (first.dtype, second.dtype), [list(one.shape) for one in (first, second)]
    is_integer = not any(one.is_floating_point or one.is_complex for one in dtypes)
    facts = math.prod(shapes[0]), max(map(eps_of, dtypes)), is_integer
    if shapes[0] != shapes[1] or dtypes[0].is_complex != dtypes[1].is_complex:
        return Gap(math.inf, 1, *facts, words="has the shapes {} and {}".format(*shapes))
    if isinstance(first, Summary) or isinstance(second, Summary):
        ours, theirs = _summary(first), _summary(second)
        distance = float((ours._row - factor * theirs._row)[:BUCKETS].norm())
        if ours._row[EXTREMES] != theirs._row[EXTREMES]:
            return Gap(math.inf, ours.norm, *facts, words=_NOT_FINITE)
        is_same = dtypes[0] == dtypes[1] and ours.checksum == theirs.checksum and factor == 1
        return Gap(0 if is_same else distance, ours.norm, *facts)
    other = _whole(second) if factor == 1 else _whole(second).double() * factor
    found = difference_of(_whole(first), other)
    if found.mismatches:
        return Gap(math.inf, math.sqrt(found.reference_squares), *facts, words=_NOT_FINITE)
    peak = found.largest / (found.reference_largest or 1)
    return Gap(math.sqrt(found.squares), math.sqrt(found.reference_squares), *facts, peak)


def have_same_bits(first: Saved, second: Saved) -> bool:
    if (first.dtype, tuple(first.shape)) != (second.dtype, tuple(second.shape)):
        return False
    if isinstance(first, Summary) or isinstance(second, Summary):
        return _summary(first).checksum == _summary(second).checksum
    ours, theirs = (_whole(x).contiguous().view(-1).view(torch.uint8) for x in (first, second))
    return torch.equal(ours, theirs)


def _whole(saved: StoredTensor | Tensor) -> Tensor:
    return saved.whole() if isinstance(saved, StoredTensor) else saved


def _summary(saved: Saved) -> Summary:
    return saved if isinstance(saved, Summary) else Summary._of(_whole(saved))
