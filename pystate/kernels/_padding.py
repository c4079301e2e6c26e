"""Converts a padding value to a dtype, and rejects a value that the dtype cannot hold."""

import cmath
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

DType = torch.dtype | np.dtype[Any]


def padding_element(value: Any, dtype: DType) -> Any:
    """Return `value` as a one-element tensor or array. For bool it is False unless `value` is 1."""
    value = _scalar(value)
    is_bool = dtype == torch.bool if isinstance(dtype, torch.dtype) else dtype.kind == "b"
    if is_bool:
        value = value == 1
    try:
        if isinstance(dtype, torch.dtype):
            element: Any = torch.tensor([value], dtype=dtype, device="cpu")
        else:
            with np.errstate(all="ignore"):
                element = np.array([value], dtype)
        if _survives_conversion(value, element.item()):
            return element
    except (OverflowError, RuntimeError, TypeError, ValueError):
        pass
    raise ValueError(
        f"padding is needed, but {dtype} cannot hold the padding value {value!r}. "
        "Choose a value that it can hold, or convert the data to a wider dtype."
    )


def padding_bytes(value: Any, dtype: DType) -> bytes:
    """Return the bytes of one padding element, which the kernels repeat."""
    return _cached_bytes(_scalar(value), dtype)


@lru_cache(maxsize=64, typed=True)
def _cached_bytes(value: Any, dtype: DType) -> bytes:
    element = padding_element(value, dtype)
    if isinstance(element, Tensor):
        return bytes(element.view(torch.uint8).tolist())
    return bytes(element.tobytes())


def holds_exactly(value: Any, dtype: DType) -> bool:
    """Whether padding in this dtype would still equal `value` after a cast to a wider one."""
    try:
        stored = padding_element(value, dtype).item()
    except ValueError:
        return False
    return bool(stored == _scalar(value)) or (isinstance(stored, float) and cmath.isnan(stored))


def _scalar(value: Any) -> Any:
    is_0d = isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim == 0
    return value.item() if is_0d else value


def _survives_conversion(value: Any, converted: Any) -> bool:
    """A float may be rounded. An integer is a marker such as -100, so it must stay exact."""
    if isinstance(value, (float, complex)) and isinstance(converted, (float, complex)):
        if cmath.isnan(value) or cmath.isnan(converted):
            return cmath.isnan(value) and cmath.isnan(converted)
        return cmath.isclose(value, converted, rel_tol=1 / 8)
    return bool(value == converted)
