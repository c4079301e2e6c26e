"""The leaves of nested data: which are arrays, and whether two batches have the same."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pystate._common.nested import Flat, Path, describe_path, is_cache
from pystate.kernels._copy import masked_array_error
from pystate.kernels._unwrap import NoValues, dense_values

ARRAYS = (Tensor, np.ndarray, np.number, np.bool_)

NDArray = np.ndarray[Any, np.dtype[Any]]


def values_of(leaf: Any, root: str, path: Path) -> Any:
    """A plain tensor or array, outside autograd, that may share the leaf's memory."""
    if isinstance(leaf, np.ma.MaskedArray):
        raise masked_array_error(describe_path(root, path))
    try:
        return dense_values(leaf) if isinstance(leaf, Tensor) else np.asarray(leaf)
    except NoValues as error:
        raise ValueError(f"{describe_path(root, path)} {error}") from None


def rows_of(leaf: Any, root: str, path: Path) -> Any:
    """As `values_of`, with a scalar as one row."""
    values = values_of(leaf, root, path)
    return values if values.ndim else values[None]


@cache
def host_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, np.dtype[Any]]:
    """What a dtype becomes on the way to NumPy, which lacks bf16, fp8 and complex32."""
    try:
        return dtype, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        if not (dtype.is_floating_point or dtype.is_complex):
            raise
        return host_dtypes(torch.complex64 if dtype.is_complex else torch.float32)


def numpy_dtype(values: Any) -> np.dtype[Any]:
    return host_dtypes(values.dtype)[1] if isinstance(values, Tensor) else values.dtype


def has_host_bytes(leaf: Any) -> bool:
    """Whether its NumPy copy has the same bytes. A complex tensor may be conjugated lazily."""
    if isinstance(leaf, Tensor):
        return leaf.is_cpu and not leaf.is_complex() and host_dtypes(leaf.dtype)[0] == leaf.dtype
    return not leaf.dtype.hasobject


def require_arrays(
    flat: Flat, root: str = "the data", advice: str = "Make tensors of them, or use gather_object."
) -> None:
    """Other leaves stay as they are, so without any array a call would quietly do nothing."""
    present = [leaf for leaf in flat.leaves.values() if leaf is not None]
    if present and not any(isinstance(leaf, ARRAYS) for leaf in present):
        raise TypeError(
            f"{root} holds no tensor or array, only values such as {present[0]!r:.60}. {advice}"
        )


class _AnArray:
    """Stands for one in an outline. A class is still itself after pickling."""


def outline(flat: Flat, root: str) -> Flat:
    """What later batches must match. It holds no array."""
    require_arrays(flat, root, "Put them in a NumPy array.")
    marks = {p: _AnArray if isinstance(leaf, ARRAYS) else leaf for p, leaf in flat.leaves.items()}
    return Flat(marks, flat.containers)


def check_alike(first: Flat, later: Flat, root: str) -> None:
    """Raise unless `later` has arrays where the outline `first` has, and its other values."""
    if first.containers != later.containers or first.leaves.keys() != later.leaves.keys():
        for path in (*later.leaves, *first.leaves, *later.containers, *first.containers):
            if _describe(first, path) != _describe(later, path):
                raise _unlike(first, later, root, path)
    for path, mark in first.leaves.items():
        leaf = later.leaves[path]
        if isinstance(leaf, ARRAYS) != (mark is _AnArray):
            raise _unlike(first, later, root, path)
        if mark is not _AnArray and not _equal(mark, leaf):
            if is_cache(leaf):
                raise ValueError(describe_cache(describe_path(root, path), type(leaf).__name__))
            raise ValueError(
                f"{describe_path(root, path)} is {leaf!r:.60} now but was {mark!r:.60} before. "
                "Only tensors and arrays are concatenated, so one would be lost. Put such values "
                "in a NumPy array, or leave them out."
            )


def describe_cache(name: str, kind: str) -> str:
    return (
        f"{name} is a {kind}, the model's cache of keys and values, which has no row for each "
        "sample. Call the model with use_cache=False, or leave the cache out."
    )


def _equal(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(a == b) or bool(a != a and b != b)  # NaN
    except (RuntimeError, ValueError):  # they hold arrays, whose comparison has no truth value
        return False


def _describe(flat: Flat, path: Path) -> str:
    if path in flat.containers:
        return f"a container ({flat.containers[path].__name__})"
    if path not in flat.leaves:
        return "missing"
    leaf = flat.leaves[path]
    if leaf is _AnArray or isinstance(leaf, ARRAYS):
        return "an array"
    return "None" if leaf is None else f"an object ({type(leaf).__name__})"


def _unlike(first: Flat, later: Flat, root: str, path: Path) -> ValueError:
    return ValueError(
        f"{describe_path(root, path)} is {_describe(later, path)} now but was "
        f"{_describe(first, path)} before. Every batch must have the same structure."
    )
