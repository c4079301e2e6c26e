"""Reads tensors from safetensors and .npy files, in pieces and without running any code."""

import json
import math
import mmap
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from pystate._common.formats import MALFORMED, NewerFormat, describe_damaged
from pystate.debugger._errors import DumpError
from pystate.kernels._backend import checksums_by_key, checksums_of

_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}
# These dtypes are narrower than a byte and cannot encode NaN or inf, so they are read as bytes.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_MAX_HEADER_BYTES = 100 << 20
_MIN_MAPPED_BYTES = 256 << 10
_VERIFIED_PIECE_BYTES = 64 << 20
_CHECKSUMS = "pystate_checksums"


class StoredTensor(NamedTuple):
    """The location of a tensor in a file. `offset` is in bytes."""

    file: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """None if the tensor is contiguous."""
    verify: Callable[[], None] | None = None
    """Raises DumpError if the stored tensor that this one lies in fails its checksum."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The number of elements that the tensor spans in the file, including gaps."""
        if self.strides is None or not self.numel:
            return self.numel
        return 1 + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def whole(self) -> Tensor:
        """The full tensor, read-only. A large one is memory-mapped instead of read."""
        flat = self._read(0, self.extent)
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def piece(self, start: int, count: int) -> Tensor:
        """Up to `count` elements from `start` on, flat and read-only.

        The piece has its own memory or mapping, which is freed with it.
        """
        count = min(count, self.numel - start)
        if not self.strides:
            return self._read(start, count)
        width = self.numel // self.shape[0]
        first, skipped = divmod(start, width)
        rows = self.whole()[first : math.ceil((start + count) / width)]
        return rows.contiguous().view(-1)[skipped : skipped + count]

    def view(self, start: int, shape: list[int], strides: list[int] | None) -> "StoredTensor":
        """A view into this tensor's elements, which begins at element `start`."""
        offset = self.offset + start * self.dtype.itemsize
        view = self._replace(
            offset=offset, shape=tuple(shape), strides=tuple(strides) if strides else None
        )
        numbers = start, *shape, *(strides or ())
        are_valid = all(type(number) is int and number >= 0 for number in numbers)
        if not are_valid or start + view.extent > self.numel:
            raise ValueError("a view does not lie inside its tensor")
        return view

    def _read(self, start: int, count: int) -> Tensor:
        offset = self.offset + start * self.dtype.itemsize
        size = count * self.dtype.itemsize
        if size == 0:
            return torch.empty(0, dtype=self.dtype)
        if self.verify is not None:
            self.verify()
        with reading(self.file), self.file.open("rb", buffering=0) as file:
            if size < _MIN_MAPPED_BYTES:
                file.seek(offset)
                return torch.frombuffer(bytearray(file.read(size)), dtype=self.dtype, count=count)
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            # With MAP_POPULATE, one thread would map all the pages while the others wait.
            memory = mmap.mmap(
                file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the buffer is not writable.
            return torch.frombuffer(memory, dtype=self.dtype, count=count, offset=skipped)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn any error from reading or parsing `file` into a DumpError that names the file."""
    try:
        yield
    except DumpError:
        raise
    except NewerFormat as error:
        raise DumpError(str(error)) from None
    except (*MALFORMED, OSError) as error:
        raise DumpError(describe_damaged(file, error)) from None


def inside(root: Path, path: Path) -> Path:
    """Return `path`, but raise if it resolves to a place outside the dump, a pipe or a device."""
    real = path.resolve()
    if not real.is_relative_to(root):
        raise DumpError(f"{path} leads outside the dump, to {real}.")
    if real.exists() and not (real.is_file() or real.is_dir()):
        raise DumpError(f"{path} is neither a file nor a folder.")
    return path


def index_safetensors(file: Path) -> dict[str, StoredTensor]:
    """Locate each tensor of a safetensors file, reading only the header."""
    with reading(file), file.open("rb") as stream:
        file_size = file.stat().st_size
        header_size = int.from_bytes(stream.read(8), "little")
        if not 2 <= header_size <= min(file_size - 8, _MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        header = {**json.loads(stream.read(header_size))}
        metadata = header.pop("__metadata__", None) or {}
        index = {}
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            dtype, shape = _dtype_and_shape(name, entry["dtype"], tuple(entry["shape"]))
            index[name] = _checked(
                StoredTensor(file, 8 + header_size + begin, dtype, shape), file_size
            )
            if begin < 0 or end - begin != index[name].numel * dtype.itemsize:
                raise ValueError(f"the size of {name} does not match its shape")
        spans = sorted(entry["data_offsets"] for entry in header.values())
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        if [*starts, file_size - 8 - header_size] != [0, *ends]:
            raise ValueError("its tensors overlap, or do not fill it")
        if _CHECKSUMS not in metadata:
            return index
        if (checksums := json.loads(metadata[_CHECKSUMS])).keys() != index.keys():
            raise ValueError("its tensors are not those that were recorded")
        return {
            name: stored._replace(verify=cache(partial(_verify, stored, name, checksums[name])))
            for name, stored in index.items()
        }


def checksums_as_metadata(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The metadata of a dump's safetensors file, which `index_safetensors` has each read verify."""
    sums = checksums_by_key(tensors)
    return {_CHECKSUMS: json.dumps({name: _seal(one, sums[name]) for name, one in tensors.items()})}


def _seal(tensor: Tensor | StoredTensor, total: int) -> int:
    return zlib.crc32(f"{tensor.dtype} {list(tensor.shape)} {total % 2**64}".encode())


def _verify(stored: StoredTensor, name: str, expected: int) -> None:
    count = _VERIFIED_PIECE_BYTES // stored.dtype.itemsize
    starts = range(0, stored.numel, count)
    pieces = (stored._read(start, min(count, stored.numel - start)) for start in starts)
    total = sum(checksums_of([piece])[0] for piece in pieces)
    with reading(stored.file):
        if _seal(stored, total) != expected:
            raise ValueError(f"the values of {name} have changed since they were recorded")


def index_npy(file: Path) -> StoredTensor | None:
    """Locate the array of a .npy file. Return None for strings, which no condition can check."""
    with reading(file), file.open("rb") as stream:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if dtype.kind in "SU":
            return None
        if dtype.kind not in "biufc" or not dtype.isnative or (fortran_order and len(shape) > 1):
            raise ValueError(
                f"it holds {dtype}, or is in column order, as MindSpore's files are not"
            )
        torch_dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        return _checked(StoredTensor(file, stream.tell(), torch_dtype, shape), file.stat().st_size)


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
        raise ValueError("a shape or an offset is not a non-negative integer")
    if math.prod(filter(None, stored.shape)) >= 1 << 60:  # An empty tensor still has strides.
        raise ValueError("a shape is too large")
    if stored.offset + stored.numel * stored.dtype.itemsize > file_size:
        raise ValueError("it has been cut short")
    return stored
