"""One rank of a dump that `record` has made. docs/debugger.md describes the format."""

import json
import re
from bisect import bisect_left
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from pystate._common.formats import read_versioned
from pystate._common.text import dtype_name
from pystate.debugger._graph import DumpGraph, StackFrame, Vertex
from pystate.debugger._stored import StoredTensor, index_safetensors, inside, reading
from pystate.debugger._summary import Summary
from pystate.kernels._sketch import WIDTH

FORMAT_VERSION = 2
HEADER = "dump.json"
FACTS = "iteration.json"
SKETCHES = "sketches"
_DTYPES = {dtype_name(one): one for one in vars(torch).values() if type(one) is torch.dtype}


def folder_name(iteration: int) -> str:
    return f"iteration-{iteration:06d}"


class RecordedRank:
    """Its one graph is the union of those of the iterations that existed when it was opened."""

    def __init__(self, root: Path, folder: Path, rank: int) -> None:
        self.rank, self._root, self._folder = rank, root, folder
        with reading(folder / HEADER):
            header = read_versioned(inside(root, folder / HEADER), FORMAT_VERSION)
            name, self.keeps_values = header["graph_name"] + "", header.get("values") != "summary"
        self._known: list[int] = []
        self._times: dict[str, dict[str, int]] = {}
        self._facts: dict[int, dict[str, Any]] = {}
        self._index = lru_cache(4)(self._read_index)
        self._summaries = lru_cache(4)(self._read_summaries)
        vertices: dict[str, Vertex] = {}
        for file in dict.fromkeys(self.facts(one)["graph"] for one in self.iterations()):
            with reading(folder / file):
                self._merge(file, vertices)
        self.graphs = [DumpGraph(name, 0, list(vertices.values()))]

    def iterations(self, root_id: int | None = None) -> list[int]:
        names = (re.fullmatch(r"iteration-(\d+)", one.name) for one in self._folder.iterdir())
        self._known = sorted(int(found[1]) for found in names if found)
        return list(self._known)

    def facts(self, iteration: int) -> dict[str, Any]:
        if iteration not in self._facts:
            file = self._folder_of(iteration) / FACTS
            with reading(file):
                facts = self._json(file)
                self._facts[iteration] = {
                    "graph": facts["graph"] + "",
                    "files": [name + "" for name in facts["files"]],
                    "steps_before": facts["steps_before"] + 0,
                    "loss_scale": facts.get("loss_scale", 1) + 0,
                    "not_held": set(facts["not_held"]) if "not_held" in facts else None,
                    "views": dict(facts.get("views", {})),
                    "summaries": dict(facts.get("summaries", {})),
                    "random": facts.get("random"),
                    "at_rate_zero": set(facts.get("at_rate_zero", ())),
                }
        return self._facts[iteration]

    def find(
        self, graph: DumpGraph, vertex: Vertex, slot: int, iteration: int
    ) -> tuple[StoredTensor, int] | None:
        if (stored := self._index(iteration).get(f"{vertex.name}:{slot}")) is None:
            return None
        return stored, self._times.get(self.facts(iteration)["graph"], {}).get(vertex.name, 0)

    def summary(self, vertex: Vertex, slot: int, iteration: int) -> Summary | None:
        return self._summaries(iteration).get(f"{vertex.name}:{slot}")

    def vertices_in(self, iteration: int) -> list[Vertex]:
        """In the order in which they ran."""
        times = self._times.get(self.facts(iteration)["graph"], {})
        own = (one for one in self.graphs[0].vertices if one.name in times)
        return sorted(own, key=lambda one: times[one.name])

    def previous(self, graph: DumpGraph, iteration: int) -> int | None:
        place = bisect_left(self._known, iteration)
        return self._known[place - 1] if place else None

    def _folder_of(self, iteration: int) -> Path:
        return self._folder / folder_name(iteration)

    def _json(self, file: Path) -> Any:
        return json.loads(inside(self._root, file).read_bytes())

    def _read_index(self, iteration: int) -> dict[str, StoredTensor]:
        folder, found = self._folder_of(iteration), {}
        if not folder.exists():
            return {}
        read = cache(lambda file: index_safetensors(inside(self._root, file)))
        for name in self.facts(iteration)["files"]:
            found.update(read(folder / name))
        with reading(folder / FACTS):
            for key, (file, name, *view) in self.facts(iteration)["views"].items():
                found[key] = read(self._folder / file)[name].view(*view)
        return found

    def _read_summaries(self, iteration: int) -> dict[str, Summary]:
        if not (kinds := self.facts(iteration)["summaries"]):
            return {}
        with reading(self._folder_of(iteration) / FACTS):
            rows = self._index(iteration)[SKETCHES].whole().clone()
            if (rows.dtype, rows.shape) != (torch.float64, (len(kinds), WIDTH)):
                raise ValueError("its sketches do not fit it")
            return {
                key: Summary(_DTYPES[dtype], tuple(shape), row)
                for (key, (dtype, shape)), row in zip(kinds.items(), rows, strict=True)
            }

    def _merge(self, file: str, vertices: dict[str, Vertex]) -> None:
        graph = self._json(self._folder / file)
        frames = [
            StackFrame(path + "", line + 0, code + "") for path, line, code in graph["frames"]
        ]
        stacks = [tuple(frames[index] for index in stack) for stack in graph["stacks"]]
        self._times[file] = {node["name"]: time for time, node in enumerate(graph["nodes"])}
        for node in graph["nodes"]:
            name, kind = node["name"] + "", {"parameter": "parameter"}.get(node["kind"], "operator")
            outputs = [(dtype, shape and tuple(shape)) for dtype, shape in node["outputs"]]
            if name not in vertices:
                scope, _, label = name.rpartition("/")
                vertex = vertices[name] = Vertex(name, kind, outputs, str(node["op"]), label)
                vertex.local_id, vertex.scope = str(len(vertices)), scope
                vertex.stack, vertex.attributes = stacks[node["stack"]], dict(node["attributes"])
            vertex = vertices[name]
            vertex.outputs = max(vertex.outputs, outputs, key=len)
            read = [(vertices[producer], slot + 0) for producer, slot in node["inputs"]]
            vertex.read += [one for one in read if one not in vertex.read] if vertex.read else read
            vertex.inputs = [producer for producer, _ in vertex.read]
