"""The graph and the reader interface that recorded dumps and MindSpore dumps share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from pystate.debugger._stored import StoredTensor


@dataclass(frozen=True, eq=False)
class StackFrame(Mapping[str, Any]):
    """One frame of a node's call stack.

    Its fields can be read as attributes or as keys: `frame.line_no` or `frame["line_no"]`.
    """

    file_path: str
    line_no: int
    code_line: str
    has_substack: bool = False

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(("file_path", "line_no", "code_line"))

    def __len__(self) -> int:
        return 3

    def __repr__(self) -> str:
        return repr(dict(self))

    def __str__(self) -> str:
        if not self.file_path:
            return self.code_line
        mark = "-" if self.has_substack else " "
        return f"# {mark} {self.file_path}:{self.line_no}  {self.code_line}"


MODULE_OUTPUT = "Output"
"""The `op_type` of a node that computes nothing, and only names what a module has returned."""

Output = tuple[str | None, tuple[int, ...] | None]  # the dtype and the shape of one output


@dataclass(eq=False)
class Vertex:
    """A node of a dump's graph. The public `Node` wraps it."""

    name: str
    kind: str  # "constant", "parameter" or "operator"
    outputs: list[Output]
    op_type: str = ""
    label: str = ""  # a short name, for the workbook
    local_id: str = ""
    scope: str = ""
    stack: tuple[StackFrame, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    value: Any = None  # the value, if the node is a scalar constant
    file_name: str = ""  # the node's name in MindSpore's file names, if it differs
    inputs: list["Vertex"] = field(default_factory=list)
    consumers: list["Vertex"] = field(default_factory=list)
    operands: list[tuple["Vertex", int]] = field(default_factory=list)
    """The producer and the slot of each input. Only recorded dumps know the slots."""


@dataclass(eq=False)
class DumpGraph:
    """One graph of a rank. Creating it sorts the vertices by kind, and sets their `consumers`."""

    name: str
    root_id: int
    vertices: list[Vertex]

    def __post_init__(self) -> None:
        order = {"constant": 0, "parameter": 1, "operator": 2}
        self.vertices.sort(key=lambda vertex: order[vertex.kind])
        for vertex in self.vertices:
            if vertex.op_type != MODULE_OUTPUT:
                for producer in vertex.inputs:
                    producer.consumers.append(vertex)


class Source(Protocol):
    """The reader of one rank's dump."""

    rank: int
    graphs: list[DumpGraph]

    def iterations(self, root_id: int | None = None) -> list[int]: ...

    def find(
        self, graph: DumpGraph, vertex: Vertex, slot: int, iteration: int
    ) -> tuple[StoredTensor, int] | None:
        """Where the tensor is stored, and a number that orders it in time. None if it is not."""

    def previous(self, graph: DumpGraph, iteration: int) -> int | None:
        """The iteration to compare with, or None for the first.

        Raises LookupError if the dump lacks the execution history that would tell.
        """
