"""The sums behind `stats`, of one flat piece: by the kernels, and in plain torch."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from pystate.kernels._extension import native
from pystate.kernels._flat import new_partials


class Query(NamedTuple):
    low: float = math.nan
    high: float = math.nan
    rtol: float = 1e-5
    atol: float = 1e-8


# The extension fills these fields by position.
class Moments(NamedTuple):
    min: float = math.inf
    max: float = -math.inf
    sum: float = 0
    abs_sum: float = 0
    zeros: float = 0
    in_range: float = 0
    nans: float = 0
    posinfs: float = 0
    neginfs: float = 0
    abs_change: float = 0
    previous_abs_sum: float = 0
    close: float = 0


def merged(parts: Iterable[Sequence[float]]) -> Moments:
    lows, highs, *sums = zip(Moments(), *parts, strict=True)
    return Moments(min(lows), max(highs), *map(sum, sums))


def native_moments(x: Tensor, previous: Tensor | None, query: Query) -> Moments:
    partials = new_partials(x, width := len(Moments._fields))
    native.stats(x, previous, partials, *query)
    return Moments(*partials.tolist()) if x.is_cpu else merged(partials.view(-1, width).tolist())


def reference_moments(x: Tensor, previous: Tensor | None, query: Query) -> Moments:
    x = _widened(x)
    finite = x[x.isfinite()]
    inside = (query.low <= finite) & (finite <= query.high)
    sums = [finite, finite.abs(), finite == 0, inside, x.isnan(), x.isposinf(), x.isneginf()]
    if previous is not None:
        before = _widened(previous).abs()
        change = (x - _widened(previous)).abs()
        sums += [change, before, (change <= query.atol + query.rtol * before) & change.isfinite()]
    extremes = finite.aminmax() if len(finite) else Moments()[:2]
    return Moments(*map(float, extremes), *(float(one.sum()) for one in sums))


def _widened(x: Tensor) -> Tensor:
    return (x if x.is_cuda else x.cpu()).double()  # not every device has float64
