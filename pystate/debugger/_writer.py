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
from pystate._common.files import write_text
from pystate.debugger._recorded import FACTS, FORMAT_VERSION, HEADER

FILE_BYTES = 256 << 20  # what is held in memory before it is written


class Writer:
    def __init__(self, folder: Path, graph_name: str, max_bytes: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError(
                f"{folder} holds an earlier dump. Move it, or name another folder."
            )
        header = {"format_version": FORMAT_VERSION, "graph_name": graph_name}
        write_text(folder / HEADER, json.dumps(header | {"torch": torch.__version__}) + "\n")
        self.folder, self._draft = folder, folder / ".unfinished"
        self._max_bytes, self._bytes = max_bytes, 0
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._files: list[str] = []

    def add(self, key: str, values: Tensor) -> None:
        """A later value under the same key wins."""
        self._bytes += values.nbytes
        if self._bytes > self._max_bytes:
            raise OSError(errno.EFBIG, f"the dump would exceed max_bytes={self._max_bytes:,.0f}")
        values = torch.view_as_real(values) if values.is_complex() else values
        self._held[key] = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._held_bytes += values.nbytes
        if self._held_bytes >= FILE_BYTES:
            self._flush()

    def finish(self, iteration: int, graph: dict[str, Any], facts: dict[str, Any]) -> None:
        self._flush()
        text = json.dumps(graph)
        name = f"graph-{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
        if not (self.folder / name).exists():  # most iterations run the same one
            write_text(self.folder / name, text)
        facts = {"graph": name, "files": self._files, **facts}
        (self._draft / FACTS).write_text(json.dumps(facts) + "\n")
        self._draft.rename(self.folder / f"iteration-{iteration:06d}")
        self._files = []

    def abandon(self) -> None:
        self._held, self._held_bytes, self._files = {}, 0, []
        shutil.rmtree(self._draft, ignore_errors=True)

    def _flush(self) -> None:
        self._draft.mkdir(exist_ok=True)
        if self._held:
            self._files.append(f"tensors-{len(self._files)}.safetensors")
            save_tensors(self._held, self._draft / self._files[-1])
            self._held, self._held_bytes = {}, 0
