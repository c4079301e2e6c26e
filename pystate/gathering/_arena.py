"""Where the copies of a column's batches wait for their result."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pystate.gathering._leaves import NDArray, has_host_bytes, numpy_dtype
from pystate.gathering._memory import (
    HUGE_BYTES,
    allocate,
    assign,
    commit,
    new_pages,
    reserve_addresses,
)
from pystate.kernels._copy import copy_bytes

_SMALLEST_SLAB = 256 << 10


class Arena:
    """Private copies of arrays, packed into slabs that are freed with their last copy.

    One allocation for each batch would land between the model's short-lived ones, and keep the
    allocator from reusing or returning the space around it.

    With `may_reserve`, all but its first few megabytes lie in one reservation, each copy at the
    offset that it would have if all did. A result can then be built right there.
    """

    taken: int
    _used: int
    _ready: int  # The slab's pages are there up to this offset.

    def __init__(self, folder: Path | None, may_reserve: bool = False) -> None:
        self.folder, self._may_reserve = folder, may_reserve and folder is None
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.folder, self._may_reserve)  # The copies are pickled by their holders.

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray:
        size = math.prod(shape) * dtype.itemsize
        if size == 0 or dtype.hasobject:
            return np.empty(shape, dtype)
        return self.take(shape, dtype, size)

    def take(self, shape: Sequence[int], dtype: np.dtype[Any], size: int) -> NDArray:
        """`empty`, for a caller who knows the size in bytes, and that it is above 0."""
        start = self._used + -self._used % dtype.alignment
        if start + size > self._ready:
            start = self._make_room(start, size, dtype.alignment)
        self.taken, self._used = self.taken + start + size - self._used, start + size
        if self.folder is None:
            return np.ndarray(shape, dtype, self._slab, start)
        return self._slab[start : start + size].view(dtype).reshape(shape)  # still a np.memmap

    def copy(self, values: Any) -> NDArray:
        array = self.empty(values.shape, numpy_dtype(values))
        if not (has_host_bytes(values) and copy_bytes(array, values)):
            assign(array, values)
        return array

    def release(self) -> None:
        self.reservation: NDArray | None = None
        self._slab: NDArray = np.empty(0, np.uint8)
        self.taken = self._used = self._ready = 0

    def _make_room(self, start: int, size: int, alignment: int) -> int:
        """Returns where the copy starts."""
        is_due = self._may_reserve and self.reservation is None and self.taken + size > HUGE_BYTES
        if is_due and (reserved := reserve_addresses()) is not None:
            self._slab, self._used, self._ready = reserved, self.taken, self.taken
            self.reservation, start = reserved, self.taken + -self.taken % alignment
        if start + size > len(self._slab):
            self._slab, self._used, self._ready, start = self._new_slab(size), 0, 0, 0
        # Threads can share the clearing of new pages only if they get several at once.
        wanted = start + size + self.taken // 32
        ready = min(len(self._slab), wanted + -(self._slab.ctypes.data + wanted) % HUGE_BYTES)
        if len(self._slab) >= HUGE_BYTES:
            commit(self._slab[self._ready : ready])
        self._ready = ready
        return start

    def _new_slab(self, least: int) -> NDArray:
        # An eighth of the whole: slabs stay few, and freeing them in turn keeps the peak low.
        size = max(least, _SMALLEST_SLAB, min(self.taken, HUGE_BYTES), self.taken // 8)
        return (
            new_pages(size)
            if self.folder is None
            else allocate([size], np.dtype("u1"), self.folder)
        )
