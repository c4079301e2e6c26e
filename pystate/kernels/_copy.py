"""Concatenates or reorders tensors and arrays with padding, copying each byte once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.checks import one_of
from pystate.kernels._backend import kernels_work
from pystate.kernels._copy_reference import (
    RowOrder,
    empty_like,
    needs_padding,
    reference_concat,
    reference_reorder,
)
from pystate.kernels._extension import native
from pystate.kernels._padding import padding_bytes
from pystate.kernels._promotion import common_dtype
from pystate.kernels._unwrap import NoValues, dense_values

__all__ = [
    "RowOrder",
    "Side",
    "concat",
    "copy_bytes",
    "empty_like",
    "masked_array_error",
    "pad_concat",
    "pads_left",
    "reorder",
    "touch_pages",
]

Array = TypeVar("Array", Tensor, np.ndarray[Any, Any])
Side = Literal["left", "right"]

# `copy_bytes(out, source)` copies between CPU arrays of one shape, on several threads. It returns
# False if it cannot handle them.
copy_bytes = native.copy_bytes
# `touch_pages(array)` faults in the array's pages on several threads, and destroys its content.
touch_pages = native.touch_pages


def pad_concat(
    tensors: Iterable[Array], padding_index: Any = -100, padding_side: Side = "right"
) -> Array:
    """Concatenate along the first dimension, padding every other dimension to its largest size.

    Different dtypes are promoted as torch or NumPy would, but to float64 where torch would round an
    integer. A 0-dimensional tensor counts as one row. Tensors that require grad stay in the
    autograd graph, at the speed of plain torch.

    Args:
        tensors: Tensors on one device, or NumPy arrays. All must have the same number of
            dimensions.
        padding_index: The value to pad with. A bool result pads with False unless this is 1.
        padding_side: "right" puts the padding after the data. "left" puts it before the data, as
            generation needs.

    Returns:
        A new tensor, or a new array if the inputs are arrays.

    Raises:
        TypeError: The inputs are not all tensors or all arrays, or have no common dtype.
        ValueError: There are no inputs, they differ in device or number of dimensions, or padding
            is needed and the dtype cannot hold `padding_index`.

    Example:
        >>> import torch
        >>> from pystate import pad_concat
        >>> pad_concat([torch.tensor([[1, 2, 3]]), torch.tensor([[4]])], padding_index=0)
        tensor([[1, 2, 3],
                [4, 0, 0]])
    """
    if isinstance(tensors, (Tensor, np.ndarray)):
        raise TypeError("pad_concat takes a list of tensors or arrays, but was given a single one.")
    left = pads_left(padding_side, "pad_concat")
    result: Array = concat(tuple(tensors), padding_index, left, "pad_concat", "tensors[{}]".format)
    return result


def pads_left(side: str, caller: str) -> bool:
    """Validate a `padding_side` argument, and return whether it is "left"."""
    one_of(side, f"{caller}: padding_side", ("left", "right"))
    return side == "left"


def concat(
    parts: tuple[Any, ...], padding: Any, left: bool, caller: str, name: Callable[[int], str]
) -> Any:
    """Implement `pad_concat`. An error begins with `caller`, and calls part i `name(i)`."""
    try:
        result = _concat_natively(parts, padding, left)
        if result is None:
            parts = _make_uniform(parts, name)
            result = _concat_natively(parts, padding, left)
        return reference_concat(parts, padding, left) if result is None else result
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"{caller}: {error}") from None


def reorder(
    out: Any, chunks: Sequence[Any], order: RowOrder, done: int, padding: Any, left: bool = False
) -> None:
    """Write the rows of gathered chunks to their positions in `out`, padded to its row shape.

    `done` is the number of rows that each rank has contributed before these chunks. Rows that
    belong past the end of `out` are the sampler's duplicates, and are dropped. The chunks must be
    detached from autograd.
    """
    if _kernels_can_take((out, *chunks)):
        row_shape = out.shape[1:]
        ragged = any(needs_padding(chunk.shape, row_shape) for chunk in chunks)
        pattern = padding_bytes(padding, out.dtype) if ragged else b""
        if native.reorder(out, tuple(chunks), *order, done, pattern, left):
            return
    reference_reorder(out, chunks, order, done, padding, left)


def _concat_natively(parts: tuple[Any, ...], padding: Any, left: bool) -> Any:
    """Return the result, or None if the kernels cannot take these parts as they are."""

    def allocate_result(shape: list[int], ragged: bool) -> tuple[Any, bytes]:
        first = parts[0]
        pattern = padding_bytes(padding, first.dtype) if ragged else b""
        return empty_like(first, shape), pattern

    if not _kernels_can_take(parts):
        return None
    return native.pad_concat(parts, torch.is_grad_enabled(), left, allocate_result)


def _kernels_can_take(parts: tuple[Any, ...]) -> bool:
    """Check the conditions that the extension cannot check for itself."""
    if not parts or not isinstance(first := parts[0], Tensor):
        return bool(parts)
    if first.is_complex() and any(isinstance(part, Tensor) and part.is_conj() for part in parts):
        return False
    return first.is_cpu or (first.is_cuda and kernels_work(first.device))


def _make_uniform(parts: tuple[Any, ...], name: Callable[[int], str]) -> tuple[Any, ...]:
    """Validate the parts, and convert them to plain tensors or arrays of one dtype."""
    if not parts:
        raise ValueError("there is nothing to concatenate. Pass at least one tensor or array.")
    plain = [_make_plain(part, name(index)) for index, part in enumerate(parts)]
    first = plain[0]
    for index, part in enumerate(plain):
        if isinstance(part, Tensor) != isinstance(first, Tensor):
            raise TypeError(
                f"{name(index)} is of type {type(part).__name__} but {name(0)} is of type "
                f"{type(first).__name__}. Pass only tensors or only arrays."
            )
        if part.ndim != first.ndim:
            raise ValueError(
                f"{name(index)} has {part.ndim} dimensions {tuple(part.shape)} but {name(0)} has "
                f"{first.ndim} {tuple(first.shape)}. Only the sizes of dimensions may differ."
            )
        if isinstance(part, Tensor) and part.device != first.device:
            raise ValueError(
                f"{name(index)} is on {part.device} but {name(0)} is on {first.device}. "
                "Move them to one device."
            )
    dtype: Any = common_dtype(plain)
    if isinstance(first, Tensor):
        return tuple(part.to(dtype) for part in plain)
    return tuple(part.astype(dtype, copy=False) for part in plain)


def masked_array_error(name: str) -> TypeError:
    return TypeError(f"{name} is a masked array, whose mask would be lost. Pass its .filled().")


def _make_plain(part: Any, name: str) -> Any:
    """Return the part as a dense tensor or a base-class array, with at least one dimension."""
    if isinstance(part, np.ma.MaskedArray):
        raise masked_array_error(name)
    if isinstance(part, (np.ndarray, np.generic)):
        return np.atleast_1d(np.asarray(part))
    if not isinstance(part, Tensor):
        raise TypeError(f"{name} is of type {type(part).__name__}, not a tensor or a NumPy array.")
    if not (part.is_meta or isinstance(part, torch_internals.FakeTensor)):
        try:
            values = dense_values(part)
        except NoValues as error:
            raise ValueError(f"{name} {error}") from None
        part = part.to_dense() if part.requires_grad and torch.is_grad_enabled() else values
    return torch.atleast_1d(part)
