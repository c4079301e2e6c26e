"""Computes signed statistics of a tensor, and of its change since an earlier value."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pystate._common.pieces import piece_indices
from pystate.kernels._backend import kernels_work
from pystate.kernels._flat import NATIVE_DTYPES, PIECE_ELEMENTS
from pystate.kernels._moments import Moments, Query, merged, native_moments, reference_moments
from pystate.kernels._unwrap import NoValues, dense_values, plain_torch

_PLAIN_PIECE_ELEMENTS = 1 << 19  # Plain torch takes many temporaries in float64.


class Stats(NamedTuple):
    """The result of `stats`.

    Attributes:
        min: The smallest finite element; inf if there is none.
        max: The largest finite element; -inf if there is none.
        mean: The mean of the finite elements; NaN if there is none.
        abs_mean: The mean magnitude of the finite elements; NaN if there is none.
        zero_count: The number of zeros.
        nan_count: The number of NaN elements.
        posinf_count: The number of +inf elements.
        neginf_count: The number of -inf elements.
        numel: The number of elements.
        range_count: The number of finite elements within `range`; None without `range`.
        mean_change: The mean of `abs(tensor - previous)`, including non-finite elements; None
            without `previous`.
        previous_abs_mean: The mean of `abs(previous)`, including non-finite elements; None without
            `previous`.
        close: Whether every element is finite and within `atol + rtol * abs(previous)` of its
            previous value; None without `previous`.
    """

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
    mean_change: float | None
    previous_abs_mean: float | None
    close: bool | None


def stats(
    tensor: Tensor,
    previous: Tensor | None = None,
    *,
    range: tuple[float, float] | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-8,
) -> Stats:
    """Compute signed statistics of a tensor, and of its change since `previous`, in one pass.

    The sums are taken in float64.

    Args:
        tensor: A tensor of any real dtype.
        previous: An earlier value to compare with, of the same shape and on the same device. None
            skips the comparison.
        range: Inclusive bounds `(low, high)` for `range_count`. None skips that count.
        rtol: The tolerance for `close`, relative to `abs(previous)`.
        atol: The absolute tolerance for `close`.

    Returns:
        A `Stats`.

    Raises:
        TypeError: `tensor` or `previous` is complex, or is not a tensor.
        ValueError: The two differ in shape or device, one is nested or has no readable values (see
            `scan`), or `range` does not have two items.

    Example:
        >>> import torch
        >>> from pystate import stats
        >>> weight = torch.tensor([-1.0, 0.0, 4.0])
        >>> result = stats(weight, previous=weight + 0.5, range=(0, 5))
        >>> result.mean, result.range_count, result.mean_change, result.close
        (1.0, 2, 0.5, False)
    """
    if range is not None and len(range) != 2:
        raise ValueError(f"stats: range is {range!r}, but must be (low, high).")
    low, high = (math.nan, math.nan) if range is None else range
    query = Query(float(low), float(high), float(rtol), float(atol))
    with plain_torch():
        values = _values(tensor, "the tensor")
        before = None if previous is None else _values(previous, "previous")
        if before is not None and (before.shape, before.device) != (
            values.shape,
            values.device,
        ):
            raise ValueError(
                f"stats: previous is {tuple(before.shape)} on {before.device}, but the tensor is "
                f"{tuple(values.shape)} on {values.device}. They must be the same."
            )
        result = summarise(moments_of(values, before, query), values.numel(), before is not None)
    return result if range is not None else result._replace(range_count=None)


def moments_of(values: Tensor, previous: Tensor | None, query: Query) -> Moments:
    """Compute the moments of a dense, real tensor. `previous` must have the same shape."""
    dtypes = {values.dtype, values.dtype if previous is None else previous.dtype}
    dtype = values.dtype if len(dtypes) == 1 and values.dtype in NATIVE_DTYPES else torch.float64
    if not (values.is_cpu or (values.is_cuda and kernels_work(values.device))):
        pieces = _pieces(values, previous, None, _PLAIN_PIECE_ELEMENTS)
        return merged(reference_moments(*pair, query) for pair in pieces)
    if (
        dtypes == {dtype}
        and values.is_contiguous()
        and (previous is None or previous.is_contiguous())
    ):
        return native_moments(
            values.view(-1), None if previous is None else previous.view(-1), query
        )
    pieces = _pieces(values, previous, dtype, PIECE_ELEMENTS)
    return merged(native_moments(*pair, query) for pair in pieces)


def summarise(moments: Moments, numel: int, compared: bool) -> Stats:
    """Turn sums into means. `compared` says whether there was a previous tensor."""
    nans, posinfs, neginfs = int(moments.nans), int(moments.posinfs), int(moments.neginfs)
    # Dividing by NaN instead of 0 makes the mean of no elements NaN.
    finite_count = (numel - nans - posinfs - neginfs) or math.nan
    total_count = numel or math.nan
    return Stats(
        min=moments.min,
        max=moments.max,
        mean=moments.sum / finite_count,
        abs_mean=moments.abs_sum / finite_count,
        zero_count=int(moments.zeros),
        nan_count=nans,
        posinf_count=posinfs,
        neginf_count=neginfs,
        numel=numel,
        range_count=int(moments.in_range),
        mean_change=moments.abs_change / total_count if compared else None,
        previous_abs_mean=moments.previous_abs_sum / total_count if compared else None,
        close=moments.close == numel if compared else None,
    )


def _pieces(
    values: Tensor, previous: Tensor | None, dtype: torch.dtype | None, size: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield matching flat pieces of both tensors, of at most `size` elements, in `dtype`."""

    def flat(piece: Tensor) -> Tensor:
        return piece.to(dtype or piece.dtype).contiguous().view(-1)

    for index in piece_indices(values.shape, size):
        yield flat(values[index]), None if previous is None else flat(previous[index])


def _values(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"stats: {name} is of type {kind}, but must be a real torch.Tensor.")
    try:
        return dense_values(tensor)
    except NoValues as error:
        raise ValueError(f"stats: {name} {error}") from None
