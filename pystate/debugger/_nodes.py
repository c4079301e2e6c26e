"""The nodes and tensors that an analyzer hands out. They are equal if they name the same thing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pystate.debugger._errors import integers
from pystate.debugger._graph import DumpGraph, Source, StackFrame, Vertex
from pystate.debugger._recorded import RecordedRank
from pystate.debugger._summary import Summary
from pystate.gathering import nested_numpify


@dataclass(frozen=True, eq=False)
class Node:
    """An operation, a parameter or a constant."""

    _source: Source
    _graph: DumpGraph
    _vertex: Vertex

    @property
    def name(self) -> str:
        return self._vertex.name

    @property
    def rank(self) -> int:
        return self._source.rank

    @property
    def graph_name(self) -> str:
        return self._graph.name

    @property
    def root_graph_id(self) -> int:
        return self._graph.root_id

    @property
    def stack(self) -> list[StackFrame]:
        """The innermost frame first."""
        return list(self._vertex.stack)

    def get_output_tensors(
        self, iterations: Iterable[int] | None = None, slots: Iterable[int] | None = None
    ) -> list["DebuggerTensor"]:
        """By slot, then by iteration."""
        return self._tensors([self], iterations, slots)

    def get_input_tensors(
        self, iterations: Iterable[int] | None = None, slots: Iterable[int] | None = None
    ) -> list["DebuggerTensor"]:
        """All outputs of the nodes that it reads, end to end. `slots` picks among those."""
        return self._tensors(self._beside(self._vertex.inputs), iterations, slots)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Node({self.name!r}, rank={self.rank})"

    def __str__(self) -> str:
        return f"rank: {self.rank}\ngraph_name: {self.graph_name}\nnode_name: {self.name}"

    @property
    def _identity(self) -> tuple[str, int, str]:
        return self._vertex.name, self._source.rank, self._graph.name

    def _beside(self, vertices: Iterable[Vertex]) -> list["Node"]:
        return [Node(self._source, self._graph, vertex) for vertex in vertices]

    def _tensors(self, nodes: list["Node"], iterations: Any, slots: Any) -> list["DebuggerTensor"]:
        dumped = self._source.iterations(self.root_graph_id)
        chosen = only_known(integers("iterations", iterations), dumped)
        outputs = [(node, slot) for node in nodes for slot in range(len(node._vertex.outputs))]
        places = only_known(integers("slots", slots, single=False), range(len(outputs)))
        return [DebuggerTensor(*outputs[place], one) for place in places for one in chosen]


@dataclass(frozen=True, slots=True)
class DebuggerTensor:
    """One output of a node, in one iteration."""

    node: Node
    slot: int
    iteration: int

    @property
    def rank(self) -> int:
        return self.node.rank

    def value(self) -> np.ndarray[Any, Any] | None:
        """Read-only; bf16 and fp8 come as float32. None if nothing is stored, or it is empty."""
        node = self.node
        if isinstance(node._vertex.value, (int, float)):
            array = np.array(node._vertex.value)
        else:
            found = node._source.find(node._graph, node._vertex, self.slot, self.iteration)
            if found is None or found[0].numel == 0:
                return None
            array = nested_numpify(found[0].whole().clone(memory_format=torch.contiguous_format))
        array.flags.writeable = False
        return array

    def summary(self) -> Summary | None:
        """Its norm, largest magnitude and checksum, also in a dump of summaries."""
        node, source = self.node, self.node._source
        if isinstance(source, RecordedRank) and not source.keeps_values:
            return source.summary(node._vertex, self.slot, self.iteration)
        found = source.find(node._graph, node._vertex, self.slot, self.iteration)
        return None if found is None else Summary._of(found[0].whole())

    def __str__(self) -> str:
        return f"{self.node}\nslot: {self.slot}\niteration: {self.iteration}"


def only_known(chosen: list[int] | None, known: Iterable[int]) -> list[int]:
    return list(known) if chosen is None else list(filter(set(known).__contains__, chosen))
