"""Allocates the memory for collected data, in RAM or in mapped files, and copies into it."""

import math
import mmap
import os
import resource
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from pystate.gathering._leaves import NDArray
from pystate.kernels._copy import touch_pages

HUGE_BYTES = 4 << 20  # From this size on, huge pages and threads are worth their cost.
_STAGING_BYTES = 16 << 20
_MIN_BYTES_TO_STAGE = 256 << 10
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.
_MAX_RESERVED_BYTES = 1 << 44  # This is an eighth of a process's address space.
_reservations: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def prepare_folder(spill_dir: str | os.PathLike[str] | None) -> Path | None:
    """Create the spill folder, and fail now rather than hours later if it cannot be written to."""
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
    """Return an uninitialised array, which is backed by a file if there is a `folder`.

    The file has no name, and is deleted with the last view of the array.
    """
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
    """Fault in the array's pages now, on several threads. This destroys the array's content."""
    if not isinstance(array, np.memmap) and not array.dtype.hasobject and array.nbytes:
        touch_pages(array)


def new_pages(size: int) -> NDArray:
    """Map memory that returns to the system with its last view, which malloc does not guarantee."""
    if size >= HUGE_BYTES:
        size += -size % (2 << 20)  # Linux then aligns it, so that all its pages can be huge.
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"no memory for another {size / 1e6:,.1f} MB") from None
    return _as_array(pages)


def reserve_addresses() -> NDArray | None:
    """Reserve an address range as large as the machine's RAM. Only written pages take memory.

    Returns None if the system refuses, or if `ulimit -v` makes addresses scarce.
    """
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if (
        sys.platform != "linux"
        or is_limited
        or (len(_reservations) + 1) * size > _MAX_RESERVED_BYTES
    ):
        return None
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        _reservations.add(pages)
    except OSError:
        return None
    return _as_array(pages)


def assign(array: NDArray, values: Any) -> None:
    """Copy an array, or a tensor on any device, into a NumPy array of the same shape."""
    if not isinstance(values, Tensor):
        array[...] = values
    elif values.is_cuda and values.nbytes >= _MIN_BYTES_TO_STAGE:
        stream = torch.cuda.current_stream(values.device)
        copy_in_stages(torch.from_numpy(array), values, stream.record_event)
    else:
        # This avoids values.numpy(), after which the caller could never resize the tensor.
        torch.from_numpy(array).copy_(values)


def copy_in_stages(out: Tensor, values: Tensor, record_event: Callable[[], Any]) -> None:
    """Copy from a GPU through two pinned buffers, draining one while the other fills.

    A GPU writes at full speed only to pinned memory.
    """
    length = min(values.numel(), _STAGING_BYTES // values.element_size())
    options: dict[str, Any] = {"dtype": values.dtype, "device": "cpu", "pin_memory": values.is_cuda}
    buffers = cycle(torch.empty(length, **options) for _ in range(2))
    in_flight: deque[tuple[Tensor, Tensor, Any]] = deque()

    def drain_oldest() -> None:
        target, buffer, event = in_flight.popleft()
        event.synchronize()
        target.copy_(buffer)

    for target, source in zip(
        out.view(-1).split(length), values.reshape(-1).split(length), strict=True
    ):
        buffer = next(buffers)[: len(source)].copy_(source, non_blocking=True)
        in_flight.append((target, buffer, record_event()))
        if len(in_flight) == 2:
            drain_oldest()
    drain_oldest()


def _as_array(pages: mmap.mmap) -> NDArray:
    if len(pages) >= HUGE_BYTES:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _claim_disk(file: IO[bytes], size: int) -> None:
    """Allocate the file's blocks now: a write to a mapped page on a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, HUGE_BYTES):
        file.write(bytes(min(HUGE_BYTES, size - start)))
    file.flush()
