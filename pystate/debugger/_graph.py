"""What both kinds of dump are read into."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from pystate.debugger._stored import StoredTensor


@dataclass(frozen=True, eq=False)
class StackFrame(Mapping[str, Any]):
    """A line of source. It reads as `frame.line_no` and as `frame["line_no"]`."""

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
"""The type of a node that only gives another name to what a module has returned."""

Output = tuple[str | None, tuple[int, ...] | None]  # its dtype and shape


@dataclass(eq=False)
class Vertex:
    name: str
    kind: str  # "constant", "parameter" or "operator"
    outputs: list[Output]
    op_type: str = ""
    label: str = ""  # a short name, for the workbook
    local_id: str = ""
    scope: str = ""
    stack: tuple[StackFrame, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    value: Any = None  # of a constant that is a scalar
    file_name: str = ""  # what MindSpore's files call it, if not by its name
    inputs: list["Vertex"] = field(default_factory=list)
    consumers: list["Vertex"] = field(default_factory=list)
    read: list[tuple["Vertex", int]] = field(default_factory=list)  # the very outputs, if known


@dataclass(eq=False)
class DumpGraph:
    name: str
    root_id: int
    vertices: list[Vertex]

    def __post_init__(self) -> None:
        order = {"constant": 0, "parameter": 1, "operator": 2}
        self.vertices.sort(key=lambda vertex: order[vertex.kind])
        for vertex in self.vertices:
            for producer in vertex.inputs if vertex.op_type != MODULE_OUTPUT else ():
                producer.consumers.append(vertex)


class Source(Protocol):
    """One rank's dump."""

    rank: int
    graphs: list[DumpGraph]

    def iterations(self, root_id: int | None = None) -> list[int]: ...

    def find(
        self, graph: DumpGraph, vertex: Vertex, slot: int, iteration: int
    ) -> tuple[StoredTensor, int] | None:
        """Where the tensor is stored, and a number that rises with the time of that."""

    def previous(self, graph: DumpGraph, iteration: int) -> int | None:
        """The iteration to compare with. Raises LookupError if no run history says."""
