"""A tensor in a file, which is mapped piece by piece and never runs code."""

import json
import math
import mmap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from pystate._common.formats import MALFORMED, NewerFormat, describe_damaged
from pystate.debugger._errors import DumpError

_SAFETENSORS_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
    **{"F8_E8M0": torch.float8_e8m0fnu, "C64": torch.complex64},
}
# These have no code for NaN or inf, and several values to a byte, so they are read as bytes.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_LARGEST_HEADER = 100 << 20
_WORTH_MAPPING = 256 << 10


class StoredTensor(NamedTuple):
    file: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """Of a view that is not contiguous."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The elements in the file, from its first to its last."""
        if self.strides is None or not self.numel:
            return self.numel
        return 1 + sum((size - 1) * x for size, x in zip(self.shape, self.strides, strict=True))

    def whole(self) -> Tensor:
        """Read-only. A large one is mapped, not read."""
        flat = self._read(0, self.extent)
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def piece(self, start: int, count: int) -> Tensor:
        """Flat and read-only. Its memory goes with it."""
        count = min(count, self.numel - start)
        if not self.strides:
            return self._read(start, count)
        width = self.numel // self.shape[0]
        first, skipped = divmod(start, width)
        rows = self.whole()[first : math.ceil((start + count) / width)]
        return rows.contiguous().view(-1)[skipped : skipped + count]

    def view(self, start: int, shape: list[int], strides: list[int] | None) -> "StoredTensor":
        """Of this tensor's elements, from `start` on."""
        offset = self.offset + start * self.dtype.itemsize
        view = StoredTensor(
            self.file, offset, self.dtype, tuple(shape), tuple(strides) if strides else None
        )
        numbers = start, *shape, *(strides or ())
        if not all(type(x) is int and x >= 0 for x in numbers) or start + view.extent > self.numel:
            raise ValueError("a view does not lie inside its tensor")
        return view

    def _read(self, start: int, count: int) -> Tensor:
        offset, size = self.offset + start * self.dtype.itemsize, count * self.dtype.itemsize
        if size == 0:
            return torch.empty(0, dtype=self.dtype)
        with reading(self.file), self.file.open("rb", buffering=0) as file:
            if size < _WORTH_MAPPING:
                file.seek(offset)
                return torch.frombuffer(bytearray(file.read(size)), dtype=self.dtype, count=count)
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            # Not MAP_POPULATE: one thread would map all the pages while the others wait.
            memory = mmap.mmap(
                file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it cannot be written to
            return torch.frombuffer(memory, dtype=self.dtype, count=count, offset=skipped)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Whatever is wrong with the file's content, the error names it."""
    try:
        yield
    except DumpError:
        raise
    except NewerFormat as error:
        raise DumpError(str(error)) from None
    except (*MALFORMED, OSError) as error:
        raise DumpError(describe_damaged(file, error)) from None


def inside(root: Path, path: Path) -> Path:
    """`path`, unless a link or a name leads out of the dump, or to a pipe or a device."""
    real = path.resolve()
    if not real.is_relative_to(root):
        raise DumpError(f"{path} leads outside the dump, to {real}.")
    if real.exists() and not (real.is_file() or real.is_dir()):
        raise DumpError(f"{path} is neither a file nor a folder.")
    return path


def index_safetensors(file: Path) -> dict[str, StoredTensor]:
    with reading(file), file.open("rb") as stream:
        size, length = file.stat().st_size, int.from_bytes(stream.read(8), "little")
        if not 2 <= length <= min(size - 8, _LARGEST_HEADER):
            raise ValueError("it has no safetensors header")
        found = {}
        for name, entry in json.loads(stream.read(length)).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                dtype, shape = _dtype_and_shape(name, entry["dtype"], tuple(entry["shape"]))
                found[name] = _checked(StoredTensor(file, 8 + length + begin, dtype, shape), size)
                if begin < 0 or end - begin != found[name].numel * dtype.itemsize:
                    raise ValueError(f"the size of {name} does not match its shape")
        return found


def index_npy(file: Path) -> StoredTensor | None:
    """None for text, which no condition can check."""
    with reading(file), file.open("rb") as stream:
        first = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        if dtype.kind in "SU":
            return None
        if dtype.kind not in "biufc" or not dtype.isnative or (fortran_order and len(shape) > 1):
            raise ValueError(
                f"it holds {dtype}, or is in column order, as MindSpore's files are not"
            )
        element = torch.from_numpy(np.empty(0, dtype)).dtype
        return _checked(StoredTensor(file, stream.tell(), element, shape), file.stat().st_size)


def _dtype_and_shape(
    name: str, code: str, shape: tuple[int, ...]
) -> tuple[torch.dtype, tuple[int, ...]]:
    if code in _PACKED_BITS:
        return torch.uint8, (math.prod(shape) * _PACKED_BITS[code] // 8,)
    if code not in _SAFETENSORS_DTYPES:
        raise DumpError(f"{name} has the dtype {code}, which this pystate cannot read.")
    return _SAFETENSORS_DTYPES[code], shape


def _checked(stored: StoredTensor, file_size: int) -> StoredTensor:
    sizes: Any = stored.offset, *stored.shape
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError("a shape or an offset is no whole number")
    if stored.offset + stored.numel * stored.dtype.itemsize > file_size:
        raise ValueError("it has been cut short")
    return stored
