"""Memory for the copies of batches that have not been written to the result yet."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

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
    """Allocates arrays back to back in large slabs. A slab is freed with its last array.

    A separate allocation for each batch would land between the model's short-lived allocations, and
    keep the allocator from reusing or returning the space around it.

    With `may_reserve`, all arrays after the first few megabytes lie in one reserved address range.
    Each has the offset that it would have if the early arrays lay there too, so the result can
    later be built in place.
    """

    taken: int  # This counts the bytes handed out since the last `release`, over all slabs.
    _used: int  # The current slab is in use up to this offset.
    _ready: int  # The current slab's pages have been faulted in up to this offset.

    def __init__(self, folder: Path | None, may_reserve: bool = False) -> None:
        self.folder = folder
        self._may_reserve = may_reserve and folder is None
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.folder, self._may_reserve)  # The arrays' owners pickle them.

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray:
        size = math.prod(shape) * dtype.itemsize
        if size == 0 or dtype.hasobject:
            return np.empty(shape, dtype)
        return self.take(shape, dtype, size)

    def take(self, shape: Sequence[int], dtype: np.dtype[Any], size: int) -> NDArray:
        """Do what `empty` does, faster, for a caller who knows the size in bytes to be above 0."""
        start = self._used + -self._used % dtype.alignment
        if start + size > self._ready:
            start = self._make_room(start, size, dtype.alignment)
        # One statement updates both, so that Ctrl-C cannot leave them out of step.
        self.taken, self._used = self.taken + start + size - self._used, start + size
        if self.folder is None:
            return np.ndarray(shape, dtype, self._slab, start)
        return self._slab[start : start + size].view(dtype).reshape(shape)  # still a np.memmap

    def copy(self, values: Any) -> NDArray:
        """Copy a tensor or an array into the arena, as a NumPy array."""
        array = self.empty(values.shape, numpy_dtype(values))
        if not (has_host_bytes(values) and copy_bytes(array, values)):
            assign(array, values)
        return array

    def release(self) -> None:
        """Let go of the current slab. The arrays that were handed out stay valid."""
        self.reservation: NDArray | None = None
        self._slab: NDArray = np.empty(0, np.uint8)
        self.taken = self._used = self._ready = 0

    def _make_room(self, start: int, size: int, alignment: int) -> int:
        """Fault in more pages, in a new slab if need be. Return the offset for the new array."""
        should_reserve = (
            self._may_reserve and self.reservation is None and self.taken + size > HUGE_BYTES
        )
        if should_reserve and (reserved := reserve_addresses()) is not None:
            self._slab, self._used, self._ready = reserved, self.taken, self.taken
            self.reservation, start = reserved, self.taken + -self.taken % alignment
        if start + size > len(self._slab):
            self._slab, self._used, self._ready, start = self._new_slab(size), 0, 0, 0
        # Pages are faulted in ahead of need, because threads can only share a larger job.
        wanted = start + size + self.taken // 32
        ready = min(len(self._slab), wanted + -(self._slab.ctypes.data + wanted) % HUGE_BYTES)
        if len(self._slab) >= HUGE_BYTES:
            commit(self._slab[self._ready : ready])
        self._ready = ready
        return start

    def _new_slab(self, min_bytes: int) -> NDArray:
        # A slab is an eighth of the total so far. Slabs stay few, and freeing them one by one keeps
        # the peak low.
        size = max(min_bytes, _SMALLEST_SLAB, min(self.taken, HUGE_BYTES), self.taken // 8)
        return (
            new_pages(size)
            if self.folder is None
            else allocate([size], np.dtype("u1"), self.folder)
        )


def private_copy(values: Any, arena: Arena) -> Any:
    """Copy a batch. Unless it spills to disk, a GPU tensor stays on its GPU, to avoid a sync."""
    if isinstance(values, Tensor) and not values.is_cpu and arena.folder is None:
        return values.clone()
    return arena.copy(values)
