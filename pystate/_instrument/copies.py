"""Copies the tensors and arrays of a batch, which a loader may reuse and a step may write to."""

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
from pystate._common.homes import home_of, set_home
from pystate._instrument.budget import Budget
from pystate._instrument.containers import PLAIN_VALUES, Outline
from pystate.kernels._unwrap import has_storage, unobserved

# A tensor up to this size is always copied, because finding an earlier copy would cost more.
SMALL_BYTES = 64 << 10
_MAX_SMALL_ITEMS, _MAX_SMALL_DEPTH = 32, 2
_SPARSE_LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


class Copy:
    """A snapshot of a tensor's or an array's values. Create it under `unobserved`."""

    def __init__(self, original: Any, device: torch.device | None = None) -> None:
        self._subclass: tuple[type, dict[str, Any]] | None = None
        if isinstance(original, np.ndarray):
            distinct = _unbroadcast(original).copy()
            self.values: Any = distinct
            if distinct.shape != original.shape:
                self.values = np.broadcast_to(distinct, original.shape)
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

    def still_matches(self, original: Any) -> bool:
        """Whether the copy still equals `original`, whose `write_stamp` is unchanged.

        On a GPU a comparison would synchronize, so the stamp is trusted there, except for an
        inference tensor, which has no version counter.
        """
        copied = self.values
        if isinstance(original, np.ndarray):
            is_numeric = original.dtype.kind in "biufc"
            return bool(np.all(is_numeric and _unbroadcast(copied) == _unbroadcast(original)))
        if not original.is_cpu:
            return not original.is_inference()
        if (span := _overlapping_span(original)) is not None:
            copied, original = copied.as_strided([span], [1]), original.as_strided([span], [1])
        try:
            return torch.equal(copied, original)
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


class HostCopy(Copy):
    """A GPU tensor's snapshot in pinned memory. Only a copy of `restored` goes back to the GPU."""

    def __init__(self, original: Tensor) -> None:
        self._requires_grad = original.requires_grad
        self._device = original.device
        self.values = original.detach().to("cpu", non_blocking=True)

    @cached_property
    def restored(self) -> Any:
        torch.cuda.synchronize(self._device)  # Any stream may have made the snapshot.
        tensor = self.values.detach().requires_grad_(self._requires_grad)
        set_home(tensor, self._device)
        return tensor


class Borrowed:
    """A weak reference in place of a copy that did not fit. It works while the original lives."""

    def __init__(self, original: Any) -> None:
        self._reference = weakref.ref(original)
        self._stamp = write_stamp(original)

    @property
    def restored(self) -> Any:
        """The original, or None if it has been freed or written to."""
        original = self._reference()
        return original if original is not None and write_stamp(original) == self._stamp else None


class Copier:
    """Makes the copies of one step within a budget. Call its methods under `unobserved`.

    `has_seen_a_peak` says that a whole step has run, so that the allocator shows what one needs.
    """

    def __init__(self, budget: Budget, has_seen_a_peak: bool) -> None:
        self.budget = budget
        self._large: weakref.WeakValueDictionary[Any, Copy] = weakref.WeakValueDictionary()
        self._has_room: dict[torch.device, bool] = {}
        self._has_seen_a_peak = has_seen_a_peak

    def copy(self, original: Any, *, compare: bool, may_move: bool = False) -> Copy | None:
        """A copy of `original`, or None if it does not fit the budget or the device's memory.

        A large value that shows no sign of a write reuses its earlier copy. With `compare`, their
        elements must also be equal, where that can be checked without a device sync. With
        `may_move`, a large copy goes to the host if the step may need the card's memory.
        """
        nbytes = bytes_to_copy(original)
        key = _sharing_key(original) if nbytes > SMALL_BYTES else None
        earlier = None if key is None else self._large.get(key)
        if earlier is not None and (not compare or earlier.still_matches(original)):
            return earlier
        if nbytes > SMALL_BYTES and not self.budget.make_room(nbytes):
            return None
        try:
            is_moved = may_move and key is not None and self._is_card_full(original)
            new_copy = HostCopy(original) if is_moved else Copy(original)
        except (torch.OutOfMemoryError, MemoryError, NotImplementedError):
            return None
        self.budget.charge(new_copy, nbytes)
        if key is not None:
            self._large[key] = new_copy
        return new_copy

    def _is_card_full(self, original: Any) -> bool:
        """After a step, the allocator has reserved all that a step needs. The rest is spare."""
        if type(original) is not Tensor or not original.is_cuda or _overlapping_span(original):
            return False
        if (device := original.device) not in self._has_room:
            self._has_room[device] = (
                self._has_seen_a_peak and _spare_bytes(device) > 2 * self.budget.limit
            )
        return not self._has_room[device]


def _spare_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    return (
        free if fraction >= 1 else min(free, fraction * total - torch.cuda.memory_reserved(device))
    )


def _sharing_key(value: Any) -> Any:
    """A key that is equal for two views of the same memory, unless a write is known in between."""
    if isinstance(value, np.ndarray):
        return value.__array_interface__["data"], value.shape, value.strides, value.dtype
    if not has_storage(value):
        return None
    # The key includes the storage, because a new storage may reuse the address of a freed one.
    return weakref.ref(value.untyped_storage()), write_stamp(value), value.requires_grad


def is_copied(value: Any) -> bool:
    """Whether `value` is an array or a tensor that is copied for a replay.

    Parameters are not, nor tensors without data, nor tensors whose operations run the user's code.
    """
    kind = type(value)
    if not issubclass(kind, Tensor) or issubclass(kind, nn.Parameter):
        return kind is np.ndarray
    if has_storage(value) or is_dtensor(value):
        return True
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or nn.parameter.is_lazy(value):
        return False
    if value.layout != torch.strided or value.is_nested:
        return True
    return has_storage(value.detach())


def bytes_to_copy(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(_unbroadcast(value).nbytes)
    if value.layout in _SPARSE_LAYOUTS:
        return int(value._nnz() * (value.element_size() + 8 * value.ndim))
    return int((_overlapping_span(value) or value.numel()) * value.element_size())


def write_stamp(value: Any) -> Any:
    """A value that changes with most writes to a tensor, but not those through `.data` or NumPy."""
    if not has_storage(value):
        return None if isinstance(value, np.ndarray) or value.is_inference() else value._version
    version = None if value.is_inference() else value._version
    return version, value.data_ptr(), value.shape, value.stride(), value.dtype


class NotSmall(Exception):
    """A batch holds more than `copy_small` can copy."""


def copy_small(value: Any, copies: dict[int, Tensor], depth: int = 0) -> Any:
    """Copy a tuple, list or dict of plain values and small plain tensors, or raise `NotSmall`.

    That covers most batches of short steps, for which an `Outline` is too slow. `copies` gets each
    tensor's copy by the tensor's id. Call this under `unobserved`.
    """
    if len(value) > _MAX_SMALL_ITEMS or depth > _MAX_SMALL_DEPTH:
        raise NotSmall
    items = []
    for item in value.values() if type(value) is dict else value:
        if (kind := type(item)) is Tensor:
            if id(item) not in copies:
                if item.requires_grad or not has_storage(item) or item.nbytes > SMALL_BYTES:
                    raise NotSmall
                copies[id(item)] = item.clone()
            item = copies[id(item)]
        elif kind is dict or kind is tuple or kind is list:
            item = copy_small(item, copies, depth + 1) if item else kind()
        elif kind not in PLAIN_VALUES:
            raise NotSmall
        items.append(item)
    return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)


def copy_batch(
    batch: Any, device: torch.device | None = None, other: Callable[[Any], Any] = lambda x: x
) -> Any:
    """Copy a batch for a replay. `other` is applied to each leaf that `is_copied` rejects."""

    def copy_leaf(leaf: Any) -> Any:
        if not is_copied(leaf):
            return other(leaf)
        return Copy(leaf, device or (home_of(leaf) if type(leaf) is Tensor else None)).restored

    with unobserved():
        return Outline(batch, copy_leaf).rebuild(lambda leaf: leaf)


def copy_object(leaf: Any) -> Any:
    """Deep-copy an object if possible, since a model may write to it, as it does to a KV cache."""
    if not isinstance(leaf, Tensor) and not callable(leaf):
        with suppress(Exception):
            return copy.deepcopy(leaf)
    return leaf


def _unbroadcast(array: Any) -> Any:
    """The part of a broadcast array that holds all its values."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if step else 1) for step in array.strides)]


def _overlapping_span(tensor: Tensor) -> int | None:
    """The number of elements in memory under an expanded or unfolded view.

    It is None if the view has no more elements than that, so that a plain copy is as small.
    """
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return None
    if is_dtensor(tensor):
        return None
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return span if span < tensor.numel() else None


def is_inexact(value: Any) -> bool:
    """Whether `value` is a floating-point or complex tensor."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
