"""The places of a tensor that must not count in its error: masked scores, and padding."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pystate.kernels._backend import difference_of

_SMALLEST_MASK = 9000  # This is a little below 1e4, which bf16 rounds down.


def padding_in(keywords: Mapping[str, Any]) -> Tensor | None:
    """The positions that transformers' mask leaves out. Each attention fills them differently."""
    mask = keywords.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    return mask == 0 if mask.any() and not mask.all() else None


def without_padding(values: Tensor, padding: Tensor | None) -> Tensor:
    if padding is None or values.ndim != 3 or values.shape[:2] != padding.shape:
        return values
    return values.masked_fill(padding.to(values.device)[..., None], 0)


def relative_error(reference: Tensor, candidate: Tensor, padding: Tensor | None) -> float:
    reference, candidate = (without_padding(one, padding) for one in (reference, candidate))
    found = difference_of(reference, candidate)
    if not (found.squares and found.reference_largest >= _SMALLEST_MASK) or candidate.is_complex():
        return found.relative
    # A finite mask, such as -1e9, would drown the error of all other elements.
    is_masked = reference.double() <= -0.99 * found.reference_largest
    rest = (one.masked_fill(is_masked.to(one.device), 0) for one in (reference, candidate))
    return max(found.relative, difference_of(*rest).relative)
