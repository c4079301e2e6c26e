"""What the kernels over flat tensors share."""

import torch
from torch import Tensor

NATIVE_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
PIECE_ELEMENTS = 1 << 22
"""So many are handled at a time, of a tensor that must be converted or made contiguous first."""
_ELEMENTS_PER_BLOCK, _MOST_BLOCKS = 16384, 2048
_EXTREMES = {torch.float16: 2.0**15, torch.float64: 2.0**511}


def new_partials(flat: Tensor, width: int) -> Tensor:
    """Room for a kernel's results: one row on the CPU, and on a GPU one for each block."""
    rows = 1 if flat.is_cpu else min(1 + len(flat) // _ELEMENTS_PER_BLOCK, _MOST_BLOCKS)
    return torch.empty(rows * width, dtype=torch.float64, device=flat.device)


def extreme_of(dtype: torch.dtype) -> float:
    """A magnitude from here on is a mask or an overflow. It would drown all others in a norm."""
    return _EXTREMES.get(dtype, 2.0**127)


def readable_dtype(dtype: torch.dtype) -> torch.dtype:
    """One that the kernels read, and that holds this one's values."""
    if dtype in NATIVE_DTYPES:
        return dtype
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
