"""Stores nested values as JSON and safetensors, so that reading them back can run no code."""

import dataclasses
import json
import math
import zlib
from collections import Counter, namedtuple
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from pystate._common.formats import MALFORMED, describe_damaged
from pystate._common.homes import home_of
from pystate._common.text import dtype_name

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_CONSTANTS = {
    str(value): value
    for value in (Ellipsis, *vars(torch).values())
    if value is Ellipsis or type(value) in (torch.layout, torch.memory_format)
}
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class AttrDict(dict[Any, Any]):
    """What a stored dataclass or custom mapping is read back as. Its keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """The placeholder for an object that only pickle could have stored."""

    type_name: str


class Reference:
    """A leaf that refers to an object outside the archive. Only its `key` is stored."""

    def __init__(self, key: Any) -> None:
        self.key = key


def is_storable(value: Any) -> bool:
    """Return whether an archive can hold the value without any `Unsaved` placeholder."""
    try:
        _Encoder(strict=True).encode(value, "")
    except TypeError:
        return False
    return True


def write_archive(
    folder: Path,
    name: str,
    value: Any,
    *,
    strict: bool = False,
    keeps_devices: bool = False,
) -> dict[str, int]:
    """Write NAME.json and NAME.safetensors, and return the checksums that `read_archive` needs.

    An object that cannot be stored is read back as an `Unsaved`, or with `strict` raises a
    TypeError. `keeps_devices` notes the device of each tensor that is not on the CPU.
    """
    encoder = _Encoder(strict, keeps_devices)
    files = folder / f"{name}.json", folder / f"{name}.safetensors"
    files[0].write_text(json.dumps(encoder.encode(value, name), allow_nan=False))
    save_tensors(encoder.tensors, files[1])
    return {file.name: checksum_of(file) for file in files}


def read_archive(
    folder: Path,
    name: str,
    checksums: Mapping[str, int],
    place: Callable[[str], torch.device] | None = None,
) -> Any:
    """Read a value back. A missing or changed file is a ValueError.

    A tensor whose device was noted goes to `place(device)`, and any other to the CPU.
    """
    files = folder / f"{name}.json", folder / f"{name}.safetensors"
    for file in files:
        _verify(file, checksums.get(file.name))
    try:
        tensors = safetensors.torch.load_file(files[1])

        def load(key: str, device: str | None) -> Tensor:
            # The copy does not depend on the mapped file.
            return tensors[key].to(place(device) if place and device else "cpu", copy=True)

        return _decode(json.loads(files[0].read_bytes()), load, {})
    except torch.OutOfMemoryError:
        raise
    except (*MALFORMED, SafetensorError, RuntimeError) as error:
        raise ValueError(describe_damaged(files[0], error)) from None


def save_tensors(
    tensors: dict[str, Tensor], file: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file with the usual permissions. A failure raises an OSError."""
    file.touch()
    mode = file.stat().st_mode  # This mode follows the umask, which safetensors ignores.
    try:
        safetensors.torch.save_file(tensors, file, metadata)
        file.chmod(mode)
    except SafetensorError as error:
        raise OSError(f"{file} could not be written: {error}") from None


def verify(folder: Path, checksums: Mapping[str, int]) -> None:
    """Raise a ValueError if a listed file is missing or does not have its checksum."""
    for name, checksum in checksums.items():
        _verify(file_in(folder, name), checksum)


def file_in(folder: Path, name: str) -> Path:
    """Join a name from a stored index to the folder, without letting it lead out of the folder."""
    return folder.joinpath(*(part for part in name.split("/") if part != ".."))


def _verify(file: Path, checksum: int | None) -> None:
    if not file.is_file():
        raise ValueError(f"{file} is missing. Copy the whole folder.")
    if checksum_of(file) != checksum:
        raise ValueError(f"{file} is damaged: it has been cut short or changed since it was saved.")


def checksum_of(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


class _Encoder:
    """Converts a value to JSON data, and collects its tensors in `tensors`.

    Anything but a JSON scalar or a list becomes an object whose first key names its kind.
    """

    def __init__(self, strict: bool, keeps_devices: bool = False) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._storages: set[int] = set()
        self._strict = strict
        self._keeps_devices = keeps_devices
        # The key is an id. Holding the tensor keeps that id from being reused.
        self._encoded: dict[int, tuple[Tensor, Any]] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
            array = np.array(value, value.dtype.newbyteorder("="), order="C")
            kind = "array" if isinstance(value, np.ndarray) else "number"
            return {kind: self.encode(torch.from_numpy(array), path)}
        if value is None or isinstance(value, (bool, int, str)):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, Tensor) and not (value.is_nested or value.is_meta):
            if id(value) not in self._encoded:
                self._encoded[id(value)] = value, self._encode_tensor(value, path)
            return self._encoded[id(value)][1]
        if isinstance(value, (torch.dtype, torch.device)):
            return {type(value).__name__: dtype_name(value)}
        if isinstance(value, (torch.layout, torch.memory_format)) or value is Ellipsis:
            return {"constant": str(value)}
        if isinstance(value, slice):
            return {"slice": self.encode([value.start, value.stop, value.step], path)}
        if isinstance(value, Reference):
            return {"reference": self.encode(value.key, path)}
        if isinstance(value, Mapping):
            plain = type(value).__module__ in ("builtins", "collections")
            kind = "counter" if isinstance(value, Counter) else "dict" if plain else "record"
            return {kind: self._encode_pairs(value.items(), path)}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            pairs = [
                (field.name, getattr(value, field.name)) for field in dataclasses.fields(value)
            ]
            return {"record": self._encode_pairs(pairs, path)}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"named": self._encode_pairs(zip(value._fields, value, strict=True), path)}
        if isinstance(value, (list, tuple, set, frozenset)):
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            for kind, collection_type in _COLLECTIONS.items():
                if isinstance(value, collection_type):
                    return {kind: items}
            return items
        if self._strict:
            raise TypeError(
                f"{path} is a {type(value).__name__}, which cannot be saved. Use tensors, numbers, "
                "text, and lists, tuples and dicts of them."
            )
        return {"unsaved": type(value).__name__}

    def _encode_pairs(self, pairs: Any, path: str) -> list[Any]:
        return [[self.encode(key, path), self.encode(item, f"{path}.{key}")] for key, item in pairs]

    def _encode_tensor(self, value: Tensor, path: str) -> Any:
        if value.layout in _SPARSE_PARTS:
            parts = [getattr(value.detach(), name)() for name in _SPARSE_PARTS[value.layout]]
            is_coalesced = value.is_sparse and value.is_coalesced()
            header = [value.layout, list(value.shape), is_coalesced, value.requires_grad]
            return {"sparse": self.encode([*header, *parts], path)}
        tensor = value.detach().to_dense().resolve_conj().resolve_neg().cpu()
        tensor = (torch.view_as_real(tensor) if value.is_complex() else tensor).contiguous()
        if tensor.untyped_storage().data_ptr() in self._storages:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory
        self._storages.add(tensor.untyped_storage().data_ptr())
        key = path.encode("ascii", "backslashreplace").decode()
        while key in self.tensors:
            key += "+"
        self.tensors[key] = tensor
        device = home_of(value) or value.device
        flags = {
            "complex": value.is_complex(),
            "sparse": value.is_sparse,
            "requires_grad": value.requires_grad,
            "device": self._keeps_devices and device.type != "cpu" and str(device),
        }
        return {"tensor": key, **{name: flag for name, flag in flags.items() if flag}}


def _decode(
    value: Any, load: Callable[[str, str | None], Tensor], decoded: dict[str, Tensor]
) -> Any:
    """Reverse `_Encoder.encode`. A tensor that occurred several times comes back as one object."""
    if isinstance(value, list):
        return [_decode(item, load, decoded) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()))
    content = _decode(content, load, decoded)
    if kind == "tensor" and content in decoded:
        return decoded[content]
    if kind == "tensor":
        tensor = load(content, value.get("device"))
        tensor = torch.view_as_complex(tensor) if value.get("complex") else tensor
        tensor = tensor.to_sparse() if value.get("sparse") else tensor
        return decoded.setdefault(content, tensor.requires_grad_(bool(value.get("requires_grad"))))
    if kind == "named":
        return namedtuple("Named", [name for name, _ in content], rename=True)._make(  # type: ignore[attr-defined]
            item for _, item in content
        )
    builders: dict[str, Any] = {
        **_COLLECTIONS,
        "dict": dict,
        "record": AttrDict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "float": float,
        "array": Tensor.numpy,
        "number": lambda tensor: tensor.numpy()[()],
        "device": torch.device,
        "dtype": lambda name: {str(d): d for d in vars(torch).values() if type(d) is torch.dtype}[
            f"torch.{name}"
        ],
        "constant": _CONSTANTS.__getitem__,
        "slice": lambda parts: slice(*parts),
        "reference": Reference,
        "sparse": lambda parts: _sparse_tensor(*parts),
        "unsaved": Unsaved,
    }
    return builders[kind](content)


def _sparse_tensor(
    layout: torch.layout, shape: list[int], is_coalesced: bool, requires_grad: bool, *parts: Any
) -> Tensor:
    # Unchecked indices could point anywhere in memory.
    options: dict[str, Any] = {"size": shape, "check_invariants": True, "device": parts[0].device}
    if layout is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=layout, **options)
    return tensor.requires_grad_(requires_grad)
