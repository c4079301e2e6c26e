"""What kind of fault an operation's non-finite result is."""

from typing import Any

import torch
from torch import Tensor

from pystate._common.text import describe_counts, dtype_name
from pystate.kernels import Scan, scan
from pystate.kernels._unwrap import has_memory

OVERFLOW = "overflow"
ZERO_BY_ZERO = "0/0"
BY_ZERO = "division by zero"
DOMAIN = "outside the domain"
INF_MINUS_INF = "inf - inf"
ZERO_TIMES_INF = "0 * inf"
INF_AS_VALUE = "a mask's inf used as a value"
BUFFER_INF = "a buffer's inf used as a value"
WRITTEN_NAN = "a NaN given as an argument"
UNINITIALISED = "uninitialised memory"
BAD_INPUT = "bad input"

# These only choose the words. The culprit is found without them.
_DIVIDING = ("div", "reciprocal", "rsqrt", "remainder", "fmod")
_AVERAGING = ("mean", "loss", "var", "std", "norm")
_WITH_POLES = ("log", "atanh", "gamma", "erfinv", "ctc")
_MULTIPLYING = ("mul", "mm", "linear", "conv", "dot")


def kind_of_computed(op: str, operands: list[Any], result: Scan, fits_in_float64: bool) -> str:
    """For a result that is not finite although the operands are."""
    name = op.split(".")[1]
    scans = [scan(x) for x in operands if isinstance(x, Tensor)]
    has_zero = any(found.abs_min == 0 for found in scans)
    if "empty" in name:
        return UNINITIALISED
    if fits_in_float64:
        return OVERFLOW
    if any(word in name for word in _DIVIDING) and (has_zero or "rsqrt" not in name):
        return ZERO_BY_ZERO if result.nan_count and "rsqrt" not in name else BY_ZERO
    if result.nan_count:
        return ZERO_BY_ZERO if any(word in name for word in _AVERAGING) else DOMAIN
    if "pow" in name and has_zero:
        return BY_ZERO
    return DOMAIN if any(word in name for word in _WITH_POLES) else OVERFLOW


def kind_of_unmasked(op: str) -> str:
    """For a NaN made of an inf that the author wrote down."""
    name = op.split(".")[1]
    if any(word in name for word in _MULTIPLYING):
        return ZERO_TIMES_INF
    return INF_MINUS_INF if any(w in name for w in ("softmax", "add", "sub")) else INF_AS_VALUE


def describe_tensor(tensor: Tensor) -> str:
    dtype = dtype_name(tensor.dtype)
    content = describe_scan(scan(tensor))
    if tensor.dtype in (torch.int32, torch.int64) and has_memory(tensor) and tensor.numel():
        content = "values {} to {}".format(*map(int, tensor.aminmax()))  # such as labels of -100
    return f"{dtype} {list(tensor.shape)}, {content}"


def describe_scan(found: Scan) -> str:
    counts = found.nan_count, found.posinf_count, found.neginf_count
    parts = [] if found.finite else [describe_counts(*counts)]
    if found.numel > sum(counts):
        low = found.min_nonzero if found.nan_count else found.abs_min
        parts.append(f"magnitudes {min(low, found.max_finite):.3g} to {found.max_finite:.3g}")
    return ", ".join(parts) or "empty"
