"""Copies of the tensors and arrays in a batch, which a loader may reuse and a step may write to."""

import copy
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pystate._common.distributed import is_dtensor
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.budget import Budget
from pystate.monitor._live.containers import Outline

# Up to this size a tensor is always copied. Finding an earlier copy would cost more.
SMALL_BYTES = 64 << 10
_SPARSE_LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


class Copy:
    """The values of a tensor or an array, as they were. Make it under `unobserved`."""

    def __init__(self, original: Any, device: torch.device | None = None) -> None:
        self._subclass: tuple[type, dict[str, Any]] | None = None
        if isinstance(original, np.ndarray):
            distinct = _without_repeats(original).copy()
            is_whole = distinct.shape == original.shape
            self.values: Any = distinct if is_whole else np.broadcast_to(distinct, original.shape)
            return
        self._requires_grad = original.requires_grad
        is_bare = type(original) is Tensor and not self._requires_grad
        tensor = original if is_bare else original.detach()
        if type(tensor) is not type(original):
            self._subclass = type(original), dict(vars(original))
        if (span := _overlapping_span(tensor)) is None:
            self.values = tensor.clone() if device is None else tensor.to(device, copy=True)
        else:
            base = tensor.as_strided([span], [1]).to(device or tensor.device, copy=True)
            self.values = base.as_strided(tensor.shape, tensor.stride())

    def still_shows(self, original: Any) -> bool:
        """For a value whose `write_stamp` is unchanged. On a GPU, a comparison would wait."""
        ours = self.values
        if isinstance(original, np.ndarray):
            same = original.dtype.kind in "biufc" and _without_repeats(ours) == _without_repeats(
                original
            )
            return bool(np.all(same))
        if not original.is_cpu:
            return not original.is_inference()
        if (span := _overlapping_span(original)) is not None:
            ours, original = ours.as_strided([span], [1]), original.as_strided([span], [1])
        try:
            return torch.equal(ours, original)
        except NotImplementedError:  # Some narrow dtypes cannot be compared.
            return False

    @cached_property
    def restored(self) -> Any:
        """An object like the original. It shares this copy's memory."""
        if isinstance(self.values, np.ndarray):
            return self.values
        tensor = self.values.detach()
        if self._subclass is not None:
            tensor = tensor.as_subclass(self._subclass[0])
            vars(tensor).update(self._subclass[1])
        return tensor.requires_grad_(self._requires_grad)


class Borrowed:
    """Stands for a copy that did not fit. It serves for as long as the user keeps the original."""

    def __init__(self, original: Any) -> None:
        self._reference, self._stamp = weakref.ref(original), write_stamp(original)

    @property
    def restored(self) -> Any:
        """None if the original is gone, or has been written to."""
        original = self._reference()
        return original if original is not None and write_stamp(original) == self._stamp else None


class Copier:
    """Makes the copies of one step within a budget. Call its methods under `unobserved`."""

    def __init__(self, budget: Budget, beside: "Copier | None" = None) -> None:
        self.budget = budget
        self._large: weakref.WeakValueDictionary[Any, Copy]
        self._large = weakref.WeakValueDictionary() if beside is None else beside._large

    def forget(self) -> None:
        """No copy serves a later step, since a write through `.data` would leave no sign."""
        if self._large:
            self._large.clear()

    def copy(self, original: Any, *, compare: bool) -> Copy | None:
        """None if there is no room for it in the budget, or in the device's memory.

        A large value that shows no sign of a write shares its earlier copy. With `compare`, their
        elements must be equal too, where that can be checked without a wait.
        """
        nbytes = bytes_to_copy(original)
        key = _identity(original) if nbytes > SMALL_BYTES else None
        earlier = None if key is None else self._large.get(key)
        if earlier is not None and (not compare or earlier.still_shows(original)):
            return earlier
        if nbytes > SMALL_BYTES and not self.budget.make_room(nbytes):
            return None
        try:
            made = Copy(original)
        except (torch.OutOfMemoryError, MemoryError, NotImplementedError):
            return None
        self.budget.charge(made, nbytes)
        if key is not None:
            self._large[key] = made
        return made


def _identity(value: Any) -> Any:
    """Equal for two views of the same memory, unless it is known to have been written to."""
    if isinstance(value, np.ndarray):
        return value.__array_interface__["data"], value.shape, value.strides, value.dtype
    if not has_memory(value):
        return None
    # The storage itself is part of it, as a new one may lie at the address of one that was freed.
    return weakref.ref(value.untyped_storage()), write_stamp(value), value.requires_grad


def is_copied(value: Any) -> bool:
    """Not a parameter, a tensor without values, or one whose operations are the user's code."""
    kind = type(value)
    if not issubclass(kind, Tensor) or issubclass(kind, nn.Parameter):
        return kind is np.ndarray
    if has_memory(value) or is_dtensor(value):
        return True
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or nn.parameter.is_lazy(value):
        return False
    if value.layout != torch.strided or value.is_nested:
        return True
    return has_memory(value.detach()) if value.is_cpu or value.is_cuda else not value.is_meta


def bytes_to_copy(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(_without_repeats(value).nbytes)
    if value.layout in _SPARSE_LAYOUTS:
        return int(value._nnz() * (value.element_size() + 8 * value.ndim))
    return int((_overlapping_span(value) or value.numel()) * value.element_size())


def write_stamp(value: Any) -> Any:
    """This changes with most writes to a tensor, but not with those through `.data` or NumPy."""
    if not has_memory(value):
        return None if isinstance(value, np.ndarray) or value.is_inference() else value._version
    version = None if value.is_inference() else value._version
    return version, value.data_ptr(), value.shape, value.stride(), value.dtype


def copy_batch(
    batch: Any, device: torch.device | None = None, other: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A copy to replay with. `other` is applied to the leaves that are no tensors or arrays."""

    def copy_leaf(leaf: Any) -> Any:
        return Copy(leaf, device).restored if is_copied(leaf) else other(leaf)

    with unobserved():
        return Outline(batch, copy_leaf).rebuild(lambda leaf: leaf)


def copy_object(leaf: Any) -> Any:
    """A model may write to an object that it is given, such as a cache of keys and values."""
    if not isinstance(leaf, Tensor) and not callable(leaf):
        with suppress(Exception):
            return copy.deepcopy(leaf)
    return leaf


def _without_repeats(array: Any) -> Any:
    """The part of a broadcast array that holds all its values."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if step else 1) for step in array.strides)]


def _overlapping_span(tensor: Tensor) -> int | None:
    """The elements in memory under an expanded or unfolded view, if it shows more than that."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return None
    if is_dtensor(tensor):
        return None
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return span if span < tensor.numel() else None
