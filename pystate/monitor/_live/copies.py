"""Copies of the tensors and arrays in a batch, which a loader may reuse and a step may write to."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pystate._common.distributed import is_dtensor
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.containers import Outline

# Up to this size a tensor is always copied. Finding an earlier copy would cost more.
SMALL_BYTES = 64 << 10
_SPARSE_LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


class Budget:
    """Counts the bytes that are held for a replay. They are given back when their holder dies."""

    def __init__(self, limit: float, free_something: Callable[[], bool]) -> None:
        self.limit = limit
        self._free_something = free_something
        self._charges: dict[weakref.ref[Any], int] = {}
        self._freed: deque[weakref.ref[Any]] = deque()
        self._used = 0

    @property
    def used(self) -> int:
        while self._freed:
            self._used -= self._charges.pop(self._freed.pop())
        return self._used

    def make_room(self, nbytes: int) -> bool:
        """Free what it takes for so many more bytes. Returns whether they fit."""
        while nbytes <= self.limit < self.used + nbytes and self._free_something():
            pass
        return self.used + nbytes <= self.limit

    def charge(self, holder: object, nbytes: int) -> None:
        self._charges[weakref.ref(holder, self._freed.append)] = nbytes
        self._used += nbytes


class Copy:
    """The values of a tensor or an array, as they were. Make it under `unobserved`."""

    def __init__(self, original: Any, device: torch.device | None = None) -> None:
        self._subclass: tuple[type, dict[str, Any]] | None = None
        if isinstance(original, np.ndarray):
            self.values: Any = original.copy()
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

    def still_shows(self, original: Tensor) -> bool:
        """For a tensor whose `write_stamp` is unchanged. On a GPU, a comparison would wait."""
        if not original.is_cpu:
            return not original.is_inference()
        if (span := _overlapping_span(original)) is None:
            return torch.equal(self.values, original)
        return torch.equal(self.values.as_strided([span], [1]), original.as_strided([span], [1]))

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


def copy_within(budget: Budget, original: Any, nbytes: int) -> Copy | None:
    """None if there is no room for it in the budget, or in the device's memory."""
    if nbytes > SMALL_BYTES and not budget.make_room(nbytes):
        return None
    try:
        copy = Copy(original)
    except (torch.OutOfMemoryError, MemoryError, NotImplementedError):
        return None
    budget.charge(copy, nbytes)
    return copy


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
        return value.nbytes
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

    def copy(leaf: Any) -> Any:
        return Copy(leaf, device).restored if is_copied(leaf) else other(leaf)

    with unobserved():
        return Outline(batch, copy).rebuild(lambda leaf: leaf)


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
