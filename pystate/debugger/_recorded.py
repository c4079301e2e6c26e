"""Reads one rank of a dump that `record` has written. docs/formats.md describes the format.

Expressions such as `value + ""` and `value + 0` check the types of JSON values: a wrong type
raises, and `reading` turns that into a DumpError.
"""

import hashlib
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
_DTYPES = {dtype_name(value): value for value in vars(torch).values() if type(value) is torch.dtype}


def folder_name(iteration: int) -> str:
    return f"iteration-{iteration:06d}"


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class RecordedRank:
    """The `Source` for a recorded dump.

    It has one graph: the union of the graphs of the iterations that existed when it was opened.
    """

    def __init__(self, root: Path, folder: Path, rank: int) -> None:
        self.rank = rank
        self._root = root
        self._folder = folder
        with reading(folder / HEADER):
            header = read_versioned(inside(root, folder / HEADER), FORMAT_VERSION)
            name = header["graph_name"] + ""
            self.keeps_values = header.get("values") != "summary"
        self._iterations: list[int] = []
        # For each graph file: each node's position in the order of execution.
        self._times: dict[str, dict[str, int]] = {}
        self._facts: dict[int, dict[str, Any]] = {}
        self._digests: dict[str, str] = {}  # by graph file
        self._index = lru_cache(4)(self._read_index)
        self._summaries = lru_cache(4)(self._read_summaries)
        vertices: dict[str, Vertex] = {}
        for file in dict.fromkeys(
            self.facts(iteration)["graph"] for iteration in self.iterations()
        ):
            with reading(folder / file):
                self._merge_graph(file, vertices)
        self.graphs = [DumpGraph(name, 0, list(vertices.values()))]

    def iterations(self, root_id: int | None = None) -> list[int]:
        matches = (re.fullmatch(r"iteration-(\d+)", path.name) for path in self._folder.iterdir())
        self._iterations = sorted(int(match[1]) for match in matches if match)
        return list(self._iterations)

    def facts(self, iteration: int) -> dict[str, Any]:
        """The checked content of the iteration's iteration.json, with defaults filled in."""
        if iteration not in self._facts:
            file = self._folder_of(iteration) / FACTS
            with reading(file):
                facts = self._json(file)
                for name in facts["files"]:
                    inside(self._root, file.parent / name)
                _verify(facts, digest := facts.pop("digest", None))
                if digest is not None:  # In an older dump, a graph's name is no more than a name.
                    self._digests[facts["graph"]] = facts["graph"].removeprefix("graph-")[:-5]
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
        """The vertices of one iteration, in the order in which they ran."""
        times = self._times.get(self.facts(iteration)["graph"], {})
        vertices = (vertex for vertex in self.graphs[0].vertices if vertex.name in times)
        return sorted(vertices, key=lambda vertex: times[vertex.name])

    def previous(self, graph: DumpGraph, iteration: int) -> int | None:
        position = bisect_left(self._iterations, iteration)
        return self._iterations[position - 1] if position else None

    def _folder_of(self, iteration: int) -> Path:
        return self._folder / folder_name(iteration)

    def _json(self, file: Path) -> Any:
        return json.loads(inside(self._root, file).read_bytes())

    def _read_index(self, iteration: int) -> dict[str, StoredTensor]:
        """Where each tensor of the iteration is stored, by its "node:slot" key."""
        folder = self._folder_of(iteration)
        index = {}
        if not folder.exists():
            return {}
        read = cache(lambda file: index_safetensors(inside(self._root, file)))
        for name in self.facts(iteration)["files"]:
            index.update(read(folder / name))
        with reading(folder / FACTS):
            for key, (file, name, *view) in self.facts(iteration)["views"].items():
                index[key] = read(self._folder / file)[name].view(*view)
        return index

    def _read_summaries(self, iteration: int) -> dict[str, Summary]:
        entries = self.facts(iteration)["summaries"]
        if not entries:
            return {}
        with reading(self._folder_of(iteration) / FACTS):
            rows = self._index(iteration)[SKETCHES].whole().clone()
            if (rows.dtype, rows.shape) != (torch.float64, (len(entries), WIDTH)):
                raise ValueError("its summaries do not match the stored sketches")
            return {
                key: Summary(_DTYPES[dtype], tuple(shape), row)
                for (key, (dtype, shape)), row in zip(entries.items(), rows, strict=True)
            }

    def _merge_graph(self, file: str, vertices: dict[str, Vertex]) -> None:
        """Add the nodes and edges of one graph file to `vertices`."""
        graph = self._json(self._folder / file)
        _verify(graph, self._digests.get(file))
        frames = [
            StackFrame(path + "", line + 0, code + "") for path, line, code in graph["frames"]
        ]
        stacks = [tuple(frames[index] for index in stack) for stack in graph["stacks"]]
        self._times[file] = {node["name"]: time for time, node in enumerate(graph["nodes"])}
        for node in graph["nodes"]:
            name = node["name"] + ""
            kind = {"parameter": "parameter"}.get(node["kind"], "operator")
            outputs = [(dtype, shape and tuple(shape)) for dtype, shape in node["outputs"]]
            if name not in vertices:
                scope, _, label = name.rpartition("/")
                vertex = vertices[name] = Vertex(name, kind, outputs, str(node["op"]), label)
                vertex.local_id = str(len(vertices))
                vertex.scope = scope
                vertex.stack = stacks[node["stack"]]
                vertex.attributes = dict(node["attributes"])
            vertex = vertices[name]
            vertex.outputs = max(vertex.outputs, outputs, key=len)
            operands = [(vertices[producer], slot + 0) for producer, slot in node["inputs"]]
            vertex.operands += [operand for operand in operands if operand not in vertex.operands]
            vertex.inputs = [producer for producer, _ in vertex.operands]


def _verify(content: Any, digest: str | None) -> None:
    if digest not in (None, digest_of(json.dumps(content))):
        raise ValueError("it has changed since it was recorded")
