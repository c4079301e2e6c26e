"""Looks at a tensor's non-finite elements, without a temporary that is as large as the tensor.

A replay runs on a card that the step has nearly filled. So a question is put to the scan kernel
where that can answer it, and is otherwise worked out piece by piece.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pystate._common.distributed import local
from pystate._common.pieces import Index, piece_indices
from pystate.kernels import scan
from pystate.kernels._unwrap import has_storage

Mask = Tensor | bool
"""Some of a tensor's non-finite elements. True is all of them, and False none. A tensor has the
same shape, and selects at least one element."""

_SMALLEST_PIECE = 1 << 18
_MOST_PIECES = 64


def values_of(value: Any) -> Tensor | None:
    """Return the plain strided tensor that holds the floating-point elements of `value`, if any."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    if value.is_nested or value.is_meta:
        return None
    value = local(value)
    value = value._values() if value.is_sparse else value
    return value if has_storage(value) else None


def nonfinite_values(value: Any) -> Tensor | None:
    """Return `values_of(value)` if it has a non-finite element, and otherwise None."""
    values = values_of(value)
    return None if values is None or scan(values).finite else values


def widened(values: Tensor) -> Tensor:
    """Convert fp8 to fp32, because few operations support fp8. Other dtypes are unchanged."""
    return values.float() if values.element_size() == 1 else values


def distinct(tensor: Tensor) -> Tensor:
    """Return the part of an expanded tensor that holds all its elements."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def indices_over(values: Tensor) -> Iterator[Index]:
    return piece_indices(values.shape, max(_SMALLEST_PIECE, values.numel() // _MOST_PIECES))


def where(test: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Return the result of an elementwise test. It is expanded if `values` is."""
    source = distinct(values)
    result = torch.empty(source.shape, dtype=torch.bool, device=source.device)
    for index in indices_over(source):
        result[index] = test(widened(source[index]))
    return result.expand(values.shape)


def not_finite(values: Tensor) -> Tensor:
    return where(_is_not_finite, values)


def nan_mask(values: Tensor) -> Mask:
    counts = scan(values)
    if counts.nan_count and (counts.posinf_count or counts.neginf_count):
        return where(torch.isnan, values)
    return counts.nan_count > 0


def split(values: Tensor, mask: Mask, chosen: Mask) -> tuple[Mask, Mask]:
    """Split the elements under `mask` into those that `chosen` selects too, and the others."""
    if mask is False or isinstance(chosen, bool):
        return (mask, False) if chosen is True else (False, mask)
    elements = distinct(not_finite(values) if mask is True else mask)
    if not (inside := elements & distinct(chosen)).any():
        return False, mask
    # A mask that was made here is reused, since each takes a byte for each element.
    is_reusable = mask is True and elements.shape == inside.shape
    if not (outside := elements.logical_xor_(inside) if is_reusable else elements ^ inside).any():
        return mask, False
    return inside.expand(values.shape), outside.expand(values.shape)


def any_under(values: Tensor, mask: Mask, test: Callable[..., Tensor], *others: Tensor) -> bool:
    """Whether `test(values, *others)` holds for an element under `mask`. The tensors broadcast."""
    if mask is False:
        return False
    values, *others = torch.broadcast_tensors(values, *others)
    for index in indices_over(values):
        piece = values[index]
        if not scan(piece).finite:
            piece = widened(piece)
            elements = _is_not_finite(piece) if mask is True else mask.expand(values.shape)[index]
            if (elements & test(piece, *(widened(other[index]) for other in others))).any():
                return True
    return False


def rows_under(values: Tensor, mask: Mask) -> list[int]:
    """Return the indices along the first dimension that have an element under `mask`."""
    has_any = torch.zeros(len(values), dtype=torch.bool, device=values.device)
    for index in indices_over(values):
        piece = mask[index] if isinstance(mask, Tensor) else _is_not_finite(widened(values[index]))
        has_any[index[:1]] |= piece.reshape(len(piece), -1).any(1)
    return has_any.nonzero().flatten().tolist()


def copy_of(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a tensor with its strides, since a fused kernel may insist on their alignment."""
    if not has_storage(values):
        return values.to(dtype or values.dtype, copy=True)
    return _unfilled_like(values, dtype).copy_(distinct(values)).expand(values.shape)


def with_replaced(
    values: Tensor, mask: Mask, number: float, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `copy_of(values, dtype)` with `number` in place of the elements under `mask`."""
    source, copy = distinct(values), _unfilled_like(values, dtype)
    is_common = values.is_floating_point() and values.element_size() > 1
    if mask is True and is_common and copy.dtype == source.dtype:
        return torch.nan_to_num(source, number, number, number, out=copy).expand(values.shape)
    for index in indices_over(source):
        piece = widened(source[index])
        elements = mask[index] if isinstance(mask, Tensor) else _is_not_finite(piece) & mask
        copy[index] = piece.masked_fill(elements[tuple(map(slice, piece.shape))], number)
    return copy.expand(values.shape)


def _unfilled_like(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Allocate for `distinct(values)`, with its strides unless those would waste much memory."""
    source = distinct(values)
    dims = zip(source.shape, source.stride(), strict=True)
    if sum((size - 1) * step for size, step in dims) > 4 * source.numel() + _SMALLEST_PIECE:
        return torch.empty_like(source, dtype=dtype)
    return source.new_empty_strided(source.shape, source.stride(), dtype=dtype)


def _is_not_finite(values: Tensor) -> Tensor:
    return (values - values).isnan()  # This takes two passes, and `isfinite` four.


def are_ignored_labels(tensor: Any) -> bool:
    """Whether all elements are -100, which is torch's default `ignore_index`."""
    is_plain = has_storage(tensor) and tensor.dtype is torch.int64 and tensor.numel() > 0
    return is_plain and bool((tensor == -100).all())
