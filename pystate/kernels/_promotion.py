"""Finds a dtype that can hold the values of several tensors or arrays."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pystate.kernels._scan import scan_many


def common_dtype(parts: Sequence[Any]) -> torch.dtype | np.dtype[Any]:
    """Promote like `np.concatenate` or `torch.cat`, but to float64 if torch would round an int."""
    dtypes = {part.dtype for part in parts}
    if not isinstance(parts[0], Tensor):
        return common_numpy_dtype(dtypes)
    try:
        common: torch.dtype = reduce(torch.promote_types, dtypes)
    except RuntimeError:
        raise _no_common_dtype(dtypes) from None
    if common.is_floating_point or common.is_complex:
        integers = [part for part in parts if not (part.is_floating_point() or part.is_complex())]
        if any(result.abs_max > 2 / torch.finfo(common).eps for result in scan_many(integers)):
            return torch.promote_types(common, torch.float64)
    return common


def common_numpy_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """Promote like NumPy, but refuse to mix text with numbers, which NumPy would turn into text."""
    is_text = {dtype.kind in "SUT" for dtype in dtypes if dtype.kind != "O"}
    if len(is_text) == 1 or len(dtypes) == 1:
        with suppress(TypeError):
            return np.result_type(*dtypes)
    raise _no_common_dtype(dtypes)


def _no_common_dtype(dtypes: set[Any]) -> TypeError:
    names = " and ".join(sorted(map(str, dtypes)))
    return TypeError(f"no dtype holds both {names}. Convert them to one first.")
