"""Computes the sums behind `stats` for one flat piece of a tensor, natively or in plain torch."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from pystate.kernels._extension import native
from pystate.kernels._flat import new_partials


class Query(NamedTuple):
    """The range and the tolerances that were passed to `stats`. NaN bounds match no element."""

    low: float = math.nan
    high: float = math.nan
    rtol: float = 1e-5
    atol: float = 1e-8


# The extension fills these fields by position.
class Moments(NamedTuple):
    """The extremes, sums and counts from which a `Stats` is derived."""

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
    """Combine the `Moments` of several pieces of a tensor."""
    lows, highs, *sums = zip(Moments(), *parts, strict=True)
    return Moments(min(lows), max(highs), *map(sum, sums))


def native_moments(values: Tensor, previous: Tensor | None, query: Query) -> Moments:
    width = len(Moments._fields)
    partials = new_partials(values, width)
    native.stats(values, previous, partials, *query)
    return (
        Moments(*partials.tolist()) if values.is_cpu else merged(partials.view(-1, width).tolist())
    )


def reference_moments(values: Tensor, previous: Tensor | None, query: Query) -> Moments:
    values = _widened(values)
    finite = values[values.isfinite()]
    in_range = (query.low <= finite) & (finite <= query.high)
    terms = [
        finite,
        finite.abs(),
        finite == 0,
        in_range,
        values.isnan(),
        values.isposinf(),
        values.isneginf(),
    ]
    if previous is not None:
        previous_abs = _widened(previous).abs()
        change = (values - _widened(previous)).abs()
        terms += [
            change,
            previous_abs,
            (change <= query.atol + query.rtol * previous_abs) & change.isfinite(),
        ]
    extremes = finite.aminmax() if len(finite) else Moments()[:2]
    return Moments(*map(float, extremes), *(float(term.sum()) for term in terms))


def _widened(tensor: Tensor) -> Tensor:
    return (tensor if tensor.is_cuda else tensor.cpu()).double()  # Not every device has float64.
