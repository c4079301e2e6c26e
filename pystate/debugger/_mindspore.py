"""One rank of a synchronous MindSpore dump."""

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
_OUTPUT_FILE = re.compile(r"[^.]+\.(.+)\.\d+\.\d+\.(\d+)\.output\.(\d+)\.[^.]+(?:\.[^.]+)?\.npy")


class MindSporeRank:
    def __init__(self, root: Path, folder: Path, rank: int) -> None:
        self.rank, self._root, self._folder = rank, root, folder
        self._tensors = inside(root, folder / self._read_settings())
        files = (folder / "graphs").glob("*.pb")
        self.graphs = []
        for file in sorted(files, key=lambda one: [*map(int, re.findall(r"\d+", one.name))]):
            with reading(inside(root, file)):
                self.graphs.append(parse_graph(file.read_bytes()))
        self._files = lru_cache(4)(self._list_files)

    def iterations(self, root_id: int | None = None) -> list[int]:
        self._files.cache_clear()
        folders = self._tensors.glob(f"{'*' if root_id is None else root_id}/*/")
        return sorted({int(one.name) for one in folders if one.name.isdecimal()})

    def find(
        self, graph: DumpGraph, vertex: Vertex, slot: int, iteration: int
    ) -> tuple[StoredTensor, int] | None:
        files = self._files(graph.root_id, "constants" if vertex.kind == "constant" else iteration)
        name = vertex.file_name or vertex.name
        # Newer releases write the whole name, and older ones its last part.
        for form in (name.replace("/", "_"), re.sub("[/.]", "_", name), name.rpartition("/")[2]):
            if (form, slot) in files:
                time, file = files[form, slot]
                stored = index_npy(inside(self._root, file))
                return stored and (stored, time)
        return None

    def previous(self, graph: DumpGraph, iteration: int) -> int | None:
        name = f"ms_global_execution_order_graph_{graph.root_id}.csv"
        file = inside(self._root, self._folder / "execution_order" / name)
        if not file.is_file():
            raise LookupError(file)
        with reading(file):
            history = [int(word) for word in file.read_text().replace(",", " ").split()]
        place = history.index(iteration) if iteration in history else 0
        return history[place - 1] if place else None

    def _list_files(self, root_id: int, name: int | str) -> dict[tuple[str, int], tuple[int, Path]]:
        found: dict[tuple[str, int], tuple[int, Path]] = {}
        for file in inside(self._root, self._tensors / str(root_id) / str(name)).glob("*.npy"):
            if parts := _OUTPUT_FILE.fullmatch(file.name):
                key, entry = (parts[1], int(parts[3])), (int(parts[2]), file)
                found[key] = max(entry, found.get(key, entry))
        return found

    def _read_settings(self) -> str:
        """Returns the name of the folder of tensors."""
        file = inside(self._root, self._folder / METADATA / "data_dump.json")
        try:
            settings = json.loads(file.read_bytes())
            common = settings["common_dump_settings"]
            name, _ = common["net_name"] + "", common["input_output"]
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
