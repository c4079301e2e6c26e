"""The nodes and tensors that a `DumpAnalyzer` returns."""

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
    """A node of a dump's graph: an operation, a parameter, a gradient, an input or a constant.

    Get nodes from `DumpAnalyzer.select_nodes`, and their neighbours from the analyzer's
    `get_input_nodes` and `get_output_nodes`. Two nodes are equal if they have the same name, rank
    and graph name.
    """

    _source: Source
    _graph: DumpGraph
    _vertex: Vertex

    @property
    def name(self) -> str:
        """The full name, such as "encoder.fc/addmm-0" or "Gradients/encoder.fc.weight"."""
        return self._vertex.name

    @property
    def rank(self) -> int:
        """The rank whose dump holds the node."""
        return self._source.rank

    @property
    def graph_name(self) -> str:
        """The name of the node's graph. In a recorded dump it is the model's class name."""
        return self._graph.name

    @property
    def root_graph_id(self) -> int:
        """MindSpore's id for the root graph. In a recorded dump it is 0."""
        return self._graph.root_id

    @property
    def stack(self) -> list[StackFrame]:
        """The call stack that created the node, innermost frame first.

        Each frame has `file_path`, `line_no` and `code_line`, as attributes and as keys. A backward
        operation has the stack of its forward operation, and a parameter has none.
        """
        return list(self._vertex.stack)

    def get_output_tensors(
        self, iterations: Iterable[int] | None = None, slots: Iterable[int] | None = None
    ) -> list["DebuggerTensor"]:
        """Return the node's outputs, by slot and then by iteration.

        Args:
            iterations: The iterations to include, if they were recorded. None means all.
            slots: The indices of the outputs to include, if they exist. None means all.
        """
        return self._tensors([self], iterations, slots)

    def get_input_tensors(
        self, iterations: Iterable[int] | None = None, slots: Iterable[int] | None = None
    ) -> list["DebuggerTensor"]:
        """Return all outputs of the node's input nodes, by input and then by iteration.

        Args:
            iterations: The iterations to include, if they were recorded. None means all.
            slots: Indices into the input nodes' concatenated outputs. None means all.
        """
        return self._tensors(self._nodes_for(self._vertex.inputs), iterations, slots)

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

    def _nodes_for(self, vertices: Iterable[Vertex]) -> list["Node"]:
        """Wrap other vertices of this node's graph."""
        return [Node(self._source, self._graph, vertex) for vertex in vertices]

    def _tensors(self, nodes: list["Node"], iterations: Any, slots: Any) -> list["DebuggerTensor"]:
        dumped = self._source.iterations(self.root_graph_id)
        chosen = only_known(integers("iterations", iterations), dumped)
        outputs = [(node, slot) for node in nodes for slot in range(len(node._vertex.outputs))]
        indices = only_known(integers("slots", slots, single=False), range(len(outputs)))
        return [
            DebuggerTensor(*outputs[index], iteration) for index in indices for iteration in chosen
        ]


@dataclass(frozen=True, slots=True)
class DebuggerTensor:
    """One output of a node, in one iteration and on one rank.

    It is a handle that `DumpAnalyzer.select_tensors` returns, and reads nothing until `value` or
    `summary` is called. Two handles are equal if their attributes are.

    Attributes:
        node: The node that produced the tensor.
        slot: The tensor's index among the node's outputs.
        iteration: The iteration in which it was recorded.
    """

    node: Node
    slot: int
    iteration: int

    @property
    def rank(self) -> int:
        """The rank whose dump holds the tensor."""
        return self.node.rank

    def value(self) -> np.ndarray[Any, Any] | None:
        """Read the tensor's values.

        Returns:
            A read-only NumPy array, in which bf16 and fp8 become float32. None if no values were
            stored, or if the tensor is empty.

        Raises:
            DumpError: The tensor's file is damaged.
        """
        node = self.node
        if isinstance(node._vertex.value, (int, float)):
            array = np.array(node._vertex.value)
        else:
            located = node._source.find(node._graph, node._vertex, self.slot, self.iteration)
            if located is None or located[0].numel == 0:
                return None
            array = nested_numpify(located[0].whole().clone(memory_format=torch.contiguous_format))
        array.flags.writeable = False
        return array

    def summary(self) -> Summary | None:
        """Return the tensor's dtype, shape and statistics, or None if it was not stored.

        Unlike `value`, this also works on a dump that was recorded with `values="summary"`.
        """
        node = self.node
        source = node._source
        if isinstance(source, RecordedRank) and not source.keeps_values:
            return source.summary(node._vertex, self.slot, self.iteration)
        located = source.find(node._graph, node._vertex, self.slot, self.iteration)
        return None if located is None else Summary._of(located[0].whole())

    def __str__(self) -> str:
        return f"{self.node}\nslot: {self.slot}\niteration: {self.iteration}"


def only_known(chosen: list[int] | None, known: Iterable[int]) -> list[int]:
    """The numbers in `chosen` that are in `known`. None chooses all."""
    if chosen is None:
        return list(known)
    available = set(known)
    return [number for number in chosen if number in available]
