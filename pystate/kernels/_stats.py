import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pystate.kernels._backend import kernels_work
from pystate.kernels._flat import NATIVE_DTYPES, PIECE_ELEMENTS
from pystate.kernels._moments import Moments, Query, merged, native_moments, reference_moments
from pystate.kernels._unwrap import NoValues, dense_values, plain_torch


class Stats(NamedTuple):
    """The first four are of the finite elements: inf, -inf, NaN and NaN if there is none."""

    min: float
    max: float
    mean: float
    abs_mean: float
    zero_count: int
    nan_count: int
    posinf_count: int
    neginf_count: int
    numel: int
    range_count: int | None
    """The finite elements from `range[0]` to `range[1]`, both included."""
    mean_change: float | None
    """The mean of `abs(tensor - previous)`."""
    previous_abs_mean: float | None
    close: bool | None
    """Whether every element is finite and within `atol + rtol * abs(previous)` of the previous."""


def stats(
    tensor: Tensor,
    previous: Tensor | None = None,
    *,
    range: tuple[float, float] | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-8,
) -> Stats:
    """Signed statistics of a tensor, and of its change since `previous`, summed in float64."""
    if range is not None and len(range) != 2:
        raise ValueError(f"stats: range is {range!r}, but must be (low, high).")
    low, high = (math.nan, math.nan) if range is None else range
    query = Query(float(low), float(high), float(rtol), float(atol))
    with plain_torch():
        x = _values(tensor, "the tensor")
        before = None if previous is None else _values(previous, "previous")
        if before is not None and (before.shape, before.device) != (x.shape, x.device):
            raise ValueError(
                f"stats: previous is {tuple(before.shape)} on {before.device}, but the tensor is "
                f"{tuple(x.shape)} on {x.device}. They must be the same."
            )
        found = summarise(moments_of(x, before, query), x.numel(), before is not None)
    return found if range is not None else found._replace(range_count=None)


def moments_of(x: Tensor, previous: Tensor | None, query: Query) -> Moments:
    """Of plain, real tensors of one shape."""
    dtypes = {x.dtype, x.dtype if previous is None else previous.dtype}
    dtype = x.dtype if len(dtypes) == 1 and x.dtype in NATIVE_DTYPES else torch.float64
    if not (x.is_cpu or (x.is_cuda and kernels_work(x.device))):
        return merged(reference_moments(*pair, query) for pair in _pieces(x, previous, None))
    if dtypes == {dtype} and x.is_contiguous() and (previous is None or previous.is_contiguous()):
        return native_moments(x.view(-1), None if previous is None else previous.view(-1), query)
    return merged(native_moments(*pair, query) for pair in _pieces(x, previous, dtype))


def summarise(m: Moments, numel: int, compared: bool) -> Stats:
    counts = [int(count) for count in (m.zeros, m.nans, m.posinfs, m.neginfs)]
    finite = numel - sum(counts[1:]) or math.nan
    change = m.abs_change / (numel or math.nan), m.previous_abs_sum / (numel or math.nan)
    return Stats._make(
        (
            *(m.min, m.max, m.sum / finite, m.abs_sum / finite, *counts, numel, int(m.in_range)),
            *((*change, m.close == numel) if compared else (None, None, None)),
        )
    )


def _pieces(
    x: Tensor, previous: Tensor | None, dtype: torch.dtype | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    def flat(piece: Tensor) -> Tensor:
        return piece.to(dtype or piece.dtype).contiguous().view(-1)

    if x.numel() <= PIECE_ELEMENTS:
        yield flat(x), None if previous is None else flat(previous)
        return
    longest = max(range(x.ndim), key=x.size)
    for index, half in enumerate(x.chunk(2, longest)):
        before = None if previous is None else previous.chunk(2, longest)[index]
        yield from _pieces(half, before, dtype)


def _values(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"stats: {name} is of type {kind}, but must be a real torch.Tensor.")
    try:
        return dense_values(tensor)
    except NoValues as error:
        raise ValueError(f"stats: {name} {error}") from None
