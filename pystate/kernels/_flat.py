"""Helpers for the kernels that take flat, contiguous tensors: stats, difference and sketch."""

import torch
from torch import Tensor

NATIVE_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
PIECE_ELEMENTS = 1 << 22
"""A tensor that must be converted or made contiguous is processed in pieces of this size."""
_ELEMENTS_PER_BLOCK = 16384
_MAX_BLOCKS = 2048
_EXTREMES = {torch.float16: 2.0**15, torch.float64: 2.0**511}


def new_partials(flat: Tensor, width: int) -> Tensor:
    """Allocate a kernel's partial results: one row on the CPU, or one for each block on a GPU."""
    rows = 1 if flat.is_cpu else min(1 + len(flat) // _ELEMENTS_PER_BLOCK, _MAX_BLOCKS)
    return torch.empty(rows * width, dtype=torch.float64, device=flat.device)


def extreme_of(dtype: torch.dtype) -> float:
    """Return the magnitude from which a value counts as a mask or an overflow.

    Such values are treated apart, because they would swamp all others in a norm.
    """
    return _EXTREMES.get(dtype, 2.0**127)


def readable_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return a dtype that the kernels can read and that holds the values of `dtype`."""
    if dtype in NATIVE_DTYPES:
        return dtype
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
