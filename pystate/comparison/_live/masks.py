"""Measures a tensor's error without its masked scores and its padding."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pystate.kernels._backend import difference_of

_SMALLEST_MASK = 9000  # A mask of -1e4 must count, and bf16 rounds its magnitude down.


def padding_in(keywords: Mapping[str, Any]) -> Tensor | None:
    """The positions that a transformers `attention_mask` marks as padding, or None if none are.

    Each implementation of attention fills those positions with other values.
    """
    mask = keywords.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    return mask == 0 if mask.any() and not mask.all() else None


def without_padding(values: Tensor, padding: Tensor | None) -> Tensor:
    """Zeroes the padding in a tensor of [batch, sequence, features]. Others pass unchanged."""
    if padding is None or values.ndim != 3 or values.shape[:2] != padding.shape:
        return values
    return values.masked_fill(padding.to(values.device)[..., None], 0)


def relative_error(reference: Tensor, candidate: Tensor, padding: Tensor | None) -> float:
    reference = without_padding(reference, padding)
    candidate = without_padding(candidate, padding)
    difference = difference_of(reference, candidate)
    may_hold_a_mask = difference.reference_largest >= _SMALLEST_MASK
    if not (difference.squares and may_hold_a_mask) or candidate.is_complex():
        return difference.relative
    # A finite mask, such as -1e9, would dominate the norm and hide the error of all other elements.
    is_masked = reference.double() <= -0.99 * difference.reference_largest
    unmasked = difference_of(
        reference.masked_fill(is_masked, 0),
        candidate.masked_fill(is_masked.to(candidate.device), 0),
    )
    return max(difference.relative, unmasked.relative)
