"""Writes one rank's dump. An iteration's folder gets its final name only when it is complete."""

import errno
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pystate._common.archive import save_tensors
from pystate._common.files import publish_folder, write_text
from pystate._common.text import dtype_name
from pystate.debugger._recorded import (
    FACTS,
    FORMAT_VERSION,
    HEADER,
    SKETCHES,
    digest_of,
    folder_name,
)
from pystate.debugger._stored import checksums_as_metadata
from pystate.kernels._backend import sketch_of
from pystate.kernels._flat import as_real
from pystate.kernels._unwrap import has_storage

FILE_BYTES = 256 << 20  # Tensors are buffered in memory up to this size, and then written.
# A smaller tensor takes fewer bytes than a reference to another copy would.
_MIN_SHARED_BYTES = 256
# If a storage is more than this many times as large as a view, copying the view is cheaper than
# looking for the storage among the stored tensors.
_MAX_STORAGE_RATIO = 16

Location = tuple[str, str]
"""A file, relative to the rank's folder, and a tensor's name in that file."""


class Writer:
    """Stores the full values of tensors.

    A tensor whose bytes this iteration or the previous one has already stored is recorded as a
    view of those bytes.
    """

    keeps_values = True

    def __init__(self, folder: Path, graph_name: str, max_bytes: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError(
                f"{folder} holds an earlier dump. Move it, or name another folder."
            )
        header = {"format_version": FORMAT_VERSION, "graph_name": graph_name}
        header |= {"values": "full" if self.keeps_values else "summary", "torch": torch.__version__}
        write_text(folder / HEADER, json.dumps(header) + "\n")
        self.folder = folder
        self._draft = folder / ".unfinished"
        self._max_bytes = max_bytes
        self._bytes = 0
        self._locations: dict[Any, Location] = {}  # by the fingerprint of the content
        self.begin(0)

    def begin(self, iteration: int) -> None:
        self._name = folder_name(iteration)
        self._buffered: dict[str, Tensor] = {}
        self._buffered_bytes = 0
        self._files: list[str] = []
        self._names: set[str] = set()
        self._views: dict[str, list[Any]] = {}
        self._previous_locations = self._locations
        self._locations = {}

    def add(self, key: str, values: Tensor) -> None:
        """Store `values` under `key`, replacing an earlier value of this iteration."""
        values = as_real(values)
        location = None
        start = 0
        if values.nbytes < _MIN_SHARED_BYTES:
            values = values.contiguous()
            location = self._store(key, values)
        elif (storage := _flat_storage(values)) is not None:
            # A storage that is larger than the view is reused if stored, but is not stored anew.
            may_store = len(storage) <= values.numel()
            location = self._find_or_store(key, storage, values, may_store)
            if location is not None:
                start = int(values.storage_offset())
        if location is None:
            values = values.contiguous()
            location = self._find_or_store(key, values.view(-1), values, may_store=True)
            assert location is not None
        strides = None if values.is_contiguous() else values.stride()
        self._views[key] = [*location, start, values.shape, strides]
        # A tensor that was stored as it is, under its own key, needs no entry in the views.
        if (
            location == (self._next_file(), key)
            and self._buffered[key].shape == values.shape
            and not strides
        ):
            del self._views[key]
        if self._buffered_bytes >= FILE_BYTES:
            self._flush()

    def finish(self, graph: dict[str, Any], facts: dict[str, Any]) -> None:
        """Write the rest of the iteration, and give its folder its final name."""
        self._flush()
        text = json.dumps(graph)
        name = f"graph-{digest_of(text)}.json"
        if not (self.folder / name).exists():  # Most iterations have the same graph.
            write_text(self.folder / name, text)
        facts = {"graph": name, "files": self._files, "views": self._views, **facts}
        digest = digest_of(json.dumps(facts))
        (self._draft / FACTS).write_text(json.dumps(facts | {"digest": digest}) + "\n")
        publish_folder(self._draft, self._name)

    def abandon(self) -> None:
        """Discard the unfinished iteration."""
        self.begin(0)
        shutil.rmtree(self._draft, ignore_errors=True)

    def _find_or_store(
        self, key: str, flat: Tensor, values: Tensor, may_store: bool
    ) -> Location | None:
        """Where the bytes of `flat` are stored. If nowhere yet, store them if `may_store`.

        Tensors are compared by content, because fused optimizers and `.data` write to a tensor
        without changing its version counter.
        """
        bits = flat.view(torch.float64) if flat.element_size() == 8 else flat
        fingerprint = flat.dtype, len(flat), sketch_of(bits).cpu().numpy().tobytes()
        location = self._locations.get(fingerprint) or self._previous_locations.get(fingerprint)
        if location is None and may_store:
            location = self._store(key, values if values.is_contiguous() else flat)
        if location is not None:
            self._locations[fingerprint] = location
        return location

    def _store(self, key: str, values: Tensor) -> Location:
        self._count_bytes(values.nbytes)
        name = f"{key}#{len(self._names)}" if key in self._names else key
        self._names.add(name)
        self._buffered[name] = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._buffered_bytes += values.nbytes
        return self._next_file(), name

    def _count_bytes(self, nbytes: int) -> None:
        self._bytes += nbytes
        if self._bytes > self._max_bytes:
            raise OSError(errno.EFBIG, f"the dump would exceed max_bytes={self._max_bytes:,.0f}")

    def _next_file(self) -> str:
        return f"{self._name}/tensors-{len(self._files)}.safetensors"

    def _flush(self) -> None:
        self._draft.mkdir(exist_ok=True)
        if self._buffered:
            self._files.append(Path(self._next_file()).name)
            metadata = checksums_as_metadata(self._buffered)
            save_tensors(self._buffered, self._draft / self._files[-1], metadata)
            self._buffered = {}
            self._buffered_bytes = 0


class SummaryWriter(Writer):
    """Stores only a sketch of each tensor, and waits for a device only when an iteration ends."""

    keeps_values = False

    def begin(self, iteration: int) -> None:
        super().begin(iteration)
        self._sketches: dict[str, tuple[Tensor, list[Any]]] = {}

    def add(self, key: str, values: Tensor) -> None:
        row = sketch_of(values)
        real = as_real(values)
        self._count_bytes(row.nbytes)
        self._sketches[key] = row, [dtype_name(real.dtype), real.shape]

    def finish(self, graph: dict[str, Any], facts: dict[str, Any]) -> None:
        if self._sketches:
            rows = [row.cpu() for row, _ in self._sketches.values()]
            self._store(SKETCHES, torch.stack(rows))
        summaries = {key: dtype_and_shape for key, (_, dtype_and_shape) in self._sketches.items()}
        super().finish(graph, facts | {"summaries": summaries})


def _flat_storage(values: Tensor) -> Tensor | None:
    """The tensor's entire storage as a flat tensor, or None if it has none or it is too large."""
    if not has_storage(values):
        return None
    count = values.untyped_storage().nbytes() // values.element_size()
    return (
        values.as_strided([count], [1], 0) if count <= _MAX_STORAGE_RATIO * values.numel() else None
    )
