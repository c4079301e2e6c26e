"""Classifies a fault, such as overflow or 0/0, and describes the tensors involved."""

from typing import Any

import torch
from torch import Tensor

from pystate._common.text import dtype_name
from pystate.kernels import Scan, scan
from pystate.kernels._unwrap import has_storage
from pystate.monitor._records.scans import describe_scan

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
UNKNOWN = "unknown"

# These fragments of operation names only choose the label. The culprit is found without them.
_DIVIDING = ("div", "reciprocal", "rsqrt", "remainder", "fmod")
_AVERAGING = ("mean", "loss", "var", "std", "norm")
_WITH_POLES = ("log", "atanh", "gamma", "erfinv", "ctc")
_MULTIPLYING = ("mul", "mm", "linear", "conv", "dot")
# From finite operands, these can only overflow.
_PRODUCTS_AND_CASTS = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_to_copy", "copy_"),
    *("convolution", "convolution_backward"),
}


def divides(op: str) -> bool:
    return any(word in op.split(".")[1] for word in _DIVIDING)


def can_only_overflow(op: str) -> bool:
    namespace, name, *_ = op.split(".")
    return namespace == "aten" and name in _PRODUCTS_AND_CASTS


def kind_of_computed(op: str, operands: list[Any], result: Scan) -> str:
    """Classify a non-finite result from finite operands, which a wider dtype does not cure."""
    name = op.split(".")[1]
    scans = [scan(operand) for operand in operands if isinstance(operand, Tensor)]
    has_zero = any(operand_scan.abs_min == 0 for operand_scan in scans)
    if divides(op) and (has_zero or "rsqrt" not in name):
        return ZERO_BY_ZERO if result.nan_count and "rsqrt" not in name else BY_ZERO
    if result.nan_count:
        return ZERO_BY_ZERO if any(word in name for word in _AVERAGING) else DOMAIN
    if "pow" in name and has_zero:
        return BY_ZERO
    return DOMAIN if any(word in name for word in _WITH_POLES) else OVERFLOW


def kind_of_unmasked(op: str) -> str:
    """Classify a NaN that an operation computed from an intended inf, such as a mask's."""
    name = op.split(".")[1]
    if any(word in name for word in _MULTIPLYING):
        return ZERO_TIMES_INF
    return (
        INF_MINUS_INF if any(word in name for word in ("softmax", "add", "sub")) else INF_AS_VALUE
    )


def describe_tensor(tensor: Tensor) -> str:
    """Describe a tensor's dtype, shape and range of values."""
    dtype = dtype_name(tensor.dtype)
    content = describe_scan(scan(tensor))
    if tensor.dtype in (torch.int32, torch.int64) and has_storage(tensor) and tensor.numel():
        content = "values {} to {}".format(*map(int, tensor.aminmax()))  # Shows labels of -100.
    return f"{dtype} {list(tensor.shape)}, {content}"
