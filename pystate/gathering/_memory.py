"""Where collected data lives: in memory, or in files that are mapped into it."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from pystate.gathering._leaves import NDArray, has_host_bytes, numpy_dtype
from pystate.kernels._copy import copy_bytes

_ALIGNMENT = 64
_SMALLEST_SLAB = 256 << 10
_HUGE_SLAB = 4 << 20


def prepare_folder(spill_dir: str | os.PathLike[str] | None) -> Path | None:
    """Fail now, not hours later, if nothing can be written there."""
    if spill_dir is None:
        return None
    folder = Path(spill_dir).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"spill_dir must be a folder that can be written to ({error.strerror})"
        raise OSError(error.errno, message, str(folder)) from None
    return folder


def allocate(shape: Sequence[int], dtype: np.dtype[Any], folder: Path | None) -> NDArray:
    """An uninitialised array. Its file has no name, and goes with the last view of it."""
    size = math.prod(shape) * dtype.itemsize
    if folder is None or size == 0 or dtype.hasobject:
        return np.empty(shape, dtype)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            _claim_disk(file, size)
            return np.memmap(file, dtype, "r+", shape=tuple(shape))
    except OSError as error:
        message = (
            f"spill_dir cannot take another {size / 1e6:,.1f} MB ({error.strerror}). What was "
            "added so far is kept. Free some space and call again, or use a larger disk"
        )
        raise OSError(error.errno, message, str(folder)) from None


def commit(array: NDArray) -> None:
    """Make the system hand over the pages that it has only promised."""
    if not isinstance(array, np.memmap) and not array.dtype.hasobject and array.nbytes:
        # Through torch, whose threads share the work of clearing them.
        torch.from_numpy(array.reshape(-1).view(np.uint8))[:: mmap.PAGESIZE].zero_()


def assign(array: NDArray, values: Any) -> None:
    if isinstance(values, Tensor):
        # Not values.numpy(), after which the caller could never resize that tensor.
        torch.from_numpy(array).copy_(values)
    else:
        array[...] = values


class Arena:
    """Private copies of arrays, packed into slabs that are freed with their last copy.

    One allocation for each batch would land between the model's short-lived ones, and keep the
    allocator from reusing or returning the space around it.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._slab: NDArray = np.empty(0, np.uint8)
        self._used = self._taken = 0

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray:
        size = math.prod(shape) * dtype.itemsize
        if size == 0 or dtype.hasobject:
            return np.empty(shape, dtype)
        return self.take(shape, dtype, size)

    def take(self, shape: Sequence[int], dtype: np.dtype[Any], size: int) -> NDArray:
        """`empty`, for a caller who knows the size in bytes, and that it is above 0."""
        if self._used + size > len(self._slab):
            self._slab, self._used = self._new_slab(size), 0
        start = self._used
        self._used += size + -size % _ALIGNMENT
        self._taken += size
        if self.folder is None:
            return np.ndarray(shape, dtype, self._slab, start)
        return self._slab[start : start + size].view(dtype).reshape(shape)  # still a np.memmap

    def copy(self, values: Any) -> NDArray:
        array = self.empty(values.shape, numpy_dtype(values))
        if not (has_host_bytes(values) and copy_bytes(array, values)):
            assign(array, values)
        return array

    def release(self) -> None:
        self._slab, self._used, self._taken = np.empty(0, np.uint8), 0, 0

    def _new_slab(self, least: int) -> NDArray:
        # An eighth of the whole: slabs stay few, and freeing them in turn keeps the peak low.
        size = max(least, _SMALLEST_SLAB, min(self._taken, _HUGE_SLAB), self._taken // 8)
        if self.folder is not None:
            return allocate([size], np.dtype(np.uint8), self.folder)
        try:
            slab = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError(f"no memory for another {size / 1e6:,.1f} MB") from None
        if size >= _HUGE_SLAB:
            with suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(slab, np.uint8)


def _claim_disk(file: IO[bytes], size: int) -> None:
    """A write to a mapped page that finds the disk full would kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, _HUGE_SLAB):
        file.write(bytes(min(_HUGE_SLAB, size - start)))
    file.flush()
