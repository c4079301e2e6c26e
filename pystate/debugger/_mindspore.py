"""Reads one rank of a synchronous MindSpore dump."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from pystate.debugger._errors import DebuggerJsonFileParseError, DumpError
from pystate.debugger._graph import DumpGraph, Vertex
from pystate.debugger._mindspore_graph import parse_graph
from pystate.debugger._stored import StoredTensor, index_npy, inside, reading

METADATA = ".dump_metadata"
# The groups are the node's name, a timestamp and the slot.
_OUTPUT_FILE = re.compile(r"[^.]+\.(.+)\.\d+\.\d+\.(\d+)\.output\.(\d+)\.[^.]+(?:\.[^.]+)?\.npy")


class MindSporeRank:
    """The `Source` for a MindSpore dump, which has one .npy file for each tensor."""

    def __init__(self, root: Path, folder: Path, rank: int) -> None:
        self.rank = rank
        self._root = root
        self._folder = folder
        self._tensors = inside(root, folder / self._read_settings())
        files = (folder / "graphs").glob("*.pb")
        self.graphs = []
        for file in sorted(files, key=lambda path: [*map(int, re.findall(r"\d+", path.name))]):
            with reading(inside(root, file)):
                self.graphs.append(parse_graph(file.read_bytes()))
        self._files = lru_cache(4)(self._list_files)

    def iterations(self, root_id: int | None = None) -> list[int]:
        self._files.cache_clear()
        folders = self._tensors.glob(f"{'*' if root_id is None else root_id}/*/")
        return sorted({int(folder.name) for folder in folders if folder.name.isdecimal()})

    def find(
        self, graph: DumpGraph, vertex: Vertex, slot: int, iteration: int
    ) -> tuple[StoredTensor, int] | None:
        files = self._files(graph.root_id, "constants" if vertex.kind == "constant" else iteration)
        name = vertex.file_name or vertex.name
        # Newer releases write the full name, and older ones only its last part.
        for form in (name.replace("/", "_"), re.sub("[/.]", "_", name), name.rpartition("/")[2]):
            if (form, slot) in files:
                time, file = files[form, slot]
                stored = index_npy(inside(self._root, file))
                return None if stored is None else (stored, time)
        return None

    def previous(self, graph: DumpGraph, iteration: int) -> int | None:
        name = f"ms_global_execution_order_graph_{graph.root_id}.csv"
        file = inside(self._root, self._folder / "execution_order" / name)
        if not file.is_file():
            raise LookupError(file)
        with reading(file):
            history = [int(word) for word in file.read_text().replace(",", " ").split()]
        position = history.index(iteration) if iteration in history else 0
        return history[position - 1] if position else None

    def _list_files(self, root_id: int, name: int | str) -> dict[tuple[str, int], tuple[int, Path]]:
        """The timestamp and the path of the newest file, for each node name and slot."""
        newest: dict[tuple[str, int], tuple[int, Path]] = {}
        for file in inside(self._root, self._tensors / str(root_id) / str(name)).glob("*.npy"):
            if parts := _OUTPUT_FILE.fullmatch(file.name):
                node_name, timestamp, slot = parts.groups()
                key = node_name, int(slot)
                entry = int(timestamp), file
                newest[key] = max(entry, newest.get(key, entry))
        return newest

    def _read_settings(self) -> str:
        """Check the dump's settings, and return the name of the folder that holds the tensors."""
        file = inside(self._root, self._folder / METADATA / "data_dump.json")
        try:
            settings = json.loads(file.read_bytes())
            common = settings["common_dump_settings"]
            name = common["net_name"] + ""  # The addition raises unless the name is a string.
            _ = common["input_output"]  # This key need only be present.
            synchronous = settings.get("e2e_dump_settings", {}).get("enable")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DebuggerJsonFileParseError(
                f"{file} must give common_dump_settings.net_name and .input_output: {error!r}."
            ) from None
        if not synchronous and self._device() not in ("GPU", "CPU"):
            raise DumpError(
                f"{self._folder} is an asynchronous Ascend dump, whose files pystate cannot read. "
                "Dump again with e2e_dump_settings.enable set to true."
            )
        return str(name)

    def _device(self) -> Any:
        file = inside(self._root, self._folder / METADATA / "config.json")
        with reading(file):
            return json.loads(file.read_bytes()).get("device_target") if file.exists() else None
