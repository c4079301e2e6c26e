"""Reads the arrays in nested batches, and compares the structure of two batches."""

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
    """Return a leaf as a plain, detached tensor or array, which may share the leaf's memory."""
    if isinstance(leaf, np.ma.MaskedArray):
        raise masked_array_error(describe_path(root, path))
    try:
        return dense_values(leaf) if isinstance(leaf, Tensor) else np.asarray(leaf)
    except NoValues as error:
        raise ValueError(f"{describe_path(root, path)} {error}") from None


def rows_of(leaf: Any, root: str, path: Path) -> Any:
    """Do what `values_of` does, and turn a scalar into one row."""
    values = values_of(leaf, root, path)
    return values if values.ndim else values[None]


@cache
def host_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, np.dtype[Any]]:
    """Return the torch and NumPy dtypes for a host copy. NumPy lacks bf16, fp8 and complex32."""
    try:
        return dtype, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        if not (dtype.is_floating_point or dtype.is_complex):
            raise
        return host_dtypes(torch.complex64 if dtype.is_complex else torch.float32)


def numpy_dtype(values: Any) -> np.dtype[Any]:
    return host_dtypes(values.dtype)[1] if isinstance(values, Tensor) else values.dtype


def has_host_bytes(leaf: Any) -> bool:
    """Return whether a leaf can be copied to NumPy byte for byte.

    A complex tensor cannot, because it may be lazily conjugated.
    """
    if isinstance(leaf, Tensor):
        return leaf.is_cpu and not leaf.is_complex() and host_dtypes(leaf.dtype)[0] == leaf.dtype
    return not leaf.dtype.hasobject


def require_arrays(
    flat: Flat, root: str = "the data", advice: str = "Make tensors of them, or use gather_object."
) -> None:
    """Raise if the data has values but no array, because the call would silently do nothing."""
    present = [leaf for leaf in flat.leaves.values() if leaf is not None]
    if present and not any(isinstance(leaf, ARRAYS) for leaf in present):
        raise TypeError(
            f"{root} holds no tensor or array, only values such as {present[0]!r:.60}. {advice}"
        )


class _AnArray:
    """Marks an array's position in an outline. It is a class, so its identity survives pickling."""


def outline(flat: Flat, root: str) -> Flat:
    """Return the structure that later batches must match, with a marker in place of each array."""
    require_arrays(flat, root, "Put them in a NumPy array.")
    marks = {
        path: _AnArray if isinstance(leaf, ARRAYS) else leaf for path, leaf in flat.leaves.items()
    }
    return Flat(marks, flat.containers)


def check_alike(first: Flat, later: Flat, root: str) -> None:
    """Raise unless `later` has the structure and the non-array values of the outline `first`."""
    if first.containers != later.containers or first.leaves.keys() != later.leaves.keys():
        for path in (*later.leaves, *first.leaves, *later.containers, *first.containers):
            if _describe(first, path) != _describe(later, path):
                raise _structure_error(first, later, root, path)
    for path, expected in first.leaves.items():
        leaf = later.leaves[path]
        if isinstance(leaf, ARRAYS) != (expected is _AnArray):
            raise _structure_error(first, later, root, path)
        if expected is not _AnArray and not _equal(expected, leaf):
            if is_cache(leaf):
                raise ValueError(describe_cache(describe_path(root, path), type(leaf).__name__))
            raise ValueError(
                f"{describe_path(root, path)} is {leaf!r:.60} now but was {expected!r:.60} before. "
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
        return a is b or bool(a == b) or bool(a != a and b != b)  # Two NaNs count as equal.
    except (RuntimeError, ValueError):  # The values hold arrays, so `==` has no truth value.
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


def _structure_error(first: Flat, later: Flat, root: str, path: Path) -> ValueError:
    return ValueError(
        f"{describe_path(root, path)} is {_describe(later, path)} now but was "
        f"{_describe(first, path)} before. Every batch must have the same structure."
    )
