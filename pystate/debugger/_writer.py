"""Writes one rank's dump. An iteration's folder gets its name only when it is complete."""

import errno
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pystate._common.archive import save_tensors
from pystate._common.files import publish_folder, write_text
from pystate._common.text import dtype_name
from pystate.debugger._recorded import FACTS, FORMAT_VERSION, HEADER, SKETCHES, folder_name
from pystate.kernels._backend import sketch_of
from pystate.kernels._flat import as_real
from pystate.kernels._unwrap import has_memory

FILE_BYTES = 256 << 20  # So much is held in memory before it is written.
_WORTH_SHARING = 256  # A smaller tensor takes fewer bytes than the note of where it lies.
_SMALLEST_SLICE = 16  # Finding the tensor under a smaller share of it would cost more than a copy.

Home = tuple[str, str]
"""A file, from the rank's folder, and a tensor's name in it."""


class Writer:
    """It keeps whole tensors. One whose bytes it has already is noted as a view of those."""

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
        self.folder, self._draft = folder, folder / ".unfinished"
        self._max_bytes, self._bytes = max_bytes, 0
        self._homes: dict[Any, Home] = {}
        self.begin(0)

    def begin(self, iteration: int) -> None:
        self._name = folder_name(iteration)
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._files: list[str] = []
        self._names: set[str] = set()
        self._views: dict[str, list[Any]] = {}
        self._earlier_homes, self._homes = self._homes, {}

    def add(self, key: str, values: Tensor) -> None:
        """A later value under the same key wins."""
        values, start = as_real(values), 0
        if values.nbytes < _WORTH_SHARING:
            values = values.contiguous()
            home = self._store(key, values)
        elif (memory := _memory_under(values)) is not None and (
            found := self._home_of(key, memory, values, may_store=len(memory) <= values.numel())
        ):
            home, start = found, int(values.storage_offset())
        else:
            values = values.contiguous()
            found = self._home_of(key, values.view(-1), values, may_store=True)
            assert found is not None
            home = found
        strides = None if values.is_contiguous() else values.stride()
        self._views[key] = [*home, start, values.shape, strides]
        if (
            home == (self._next_file(), key)
            and self._held[key].shape == values.shape
            and not strides
        ):
            del self._views[key]
        if self._held_bytes >= FILE_BYTES:
            self._flush()

    def finish(self, graph: dict[str, Any], facts: dict[str, Any]) -> None:
        self._flush()
        text = json.dumps(graph)
        name = f"graph-{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
        if not (self.folder / name).exists():  # Most iterations run the same one.
            write_text(self.folder / name, text)
        facts = {"graph": name, "files": self._files, "views": self._views, **facts}
        (self._draft / FACTS).write_text(json.dumps(facts) + "\n")
        publish_folder(self._draft, self._name)

    def abandon(self) -> None:
        self.begin(0)
        shutil.rmtree(self._draft, ignore_errors=True)

    def _home_of(self, key: str, flat: Tensor, values: Tensor, may_store: bool) -> Home | None:
        """It goes by content, because fused optimizers and `.data` write without any sign."""
        bits = flat.view(torch.float64) if flat.element_size() == 8 else flat
        fingerprint = flat.dtype, len(flat), sketch_of(bits).cpu().numpy().tobytes()
        home = self._homes.get(fingerprint) or self._earlier_homes.get(fingerprint)
        if home is None and may_store:
            home = self._store(key, values if values.is_contiguous() else flat)
        if home is not None:
            self._homes[fingerprint] = home
        return home

    def _store(self, key: str, values: Tensor) -> Home:
        self._charge(values.nbytes)
        name = f"{key}#{len(self._names)}" if key in self._names else key
        self._names.add(name)
        self._held[name] = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._held_bytes += values.nbytes
        return self._next_file(), name

    def _charge(self, nbytes: int) -> None:
        self._bytes += nbytes
        if self._bytes > self._max_bytes:
            raise OSError(errno.EFBIG, f"the dump would exceed max_bytes={self._max_bytes:,.0f}")

    def _next_file(self) -> str:
        return f"{self._name}/tensors-{len(self._files)}.safetensors"

    def _flush(self) -> None:
        self._draft.mkdir(exist_ok=True)
        if self._held:
            self._files.append(Path(self._next_file()).name)
            save_tensors(self._held, self._draft / self._files[-1])
            self._held, self._held_bytes = {}, 0


class SummaryWriter(Writer):
    """It keeps a sketch of each tensor, and waits for a device only when an iteration ends."""

    keeps_values = False

    def begin(self, iteration: int) -> None:
        super().begin(iteration)
        self._sketches: dict[str, tuple[Tensor, list[Any]]] = {}

    def add(self, key: str, values: Tensor) -> None:
        row, real = sketch_of(values), as_real(values)
        self._charge(row.nbytes)
        self._sketches[key] = row, [dtype_name(real.dtype), real.shape]

    def finish(self, graph: dict[str, Any], facts: dict[str, Any]) -> None:
        if self._sketches:
            rows = [row.cpu() for row, _ in self._sketches.values()]
            self._store(SKETCHES, torch.stack(rows))
        kinds = {key: kind for key, (_, kind) in self._sketches.items()}
        super().finish(graph, facts | {"summaries": kinds})


def _memory_under(values: Tensor) -> Tensor | None:
    """All of its storage, as a flat tensor."""
    if not has_memory(values):
        return None
    count = values.untyped_storage().nbytes() // values.element_size()
    return values.as_strided([count], [1], 0) if count <= _SMALLEST_SLICE * values.numel() else None
