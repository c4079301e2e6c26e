"""`DumpAnalyzer`: opens a dump, selects its nodes and tensors, and checks watchpoints."""

import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pystate.debugger._checking import check
from pystate.debugger._errors import (
    DebuggerParamValueError,
    RankDirNotFound,
    integers,
    list_of,
    of_type,
)
from pystate.debugger._graph import Source, Vertex
from pystate.debugger._mindspore import METADATA, MindSporeRank
from pystate.debugger._nodes import DebuggerTensor, Node, only_known
from pystate.debugger._recorded import HEADER, RecordedRank
from pystate.debugger._stored import inside
from pystate.debugger._watchpoints import Watchpoint, WatchpointHit
from pystate.debugger._workbook import write_workbook

Numbers = int | Iterable[int] | None
Field = Literal["node_name", "code_stack"]


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which creating many small objects would trigger in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class DumpAnalyzer:
    """Reads a dump that `record` has written, or a synchronous dump of MindSpore.

    A dump is a graph. A node is an operation, a parameter, a gradient or an input. A tensor is one
    output of a node, in one iteration and on one rank, and its slot is that output's index.

    Args:
        dump_dir: The folder that holds `rank_0`, `rank_1` and so on.
        mem_limit: A memory limit in MB, of at least 2048. None or 0 means no limit. It is only
            validated: checks read tensors in pieces, and so stay below any such limit.

    Raises:
        RankDirNotFound: `dump_dir` holds no dump.
        DumpError: A file is damaged or too new, or the dump is an asynchronous Ascend dump.
        DebuggerParamTypeError: An argument has the wrong type. The methods raise this too.
        DebuggerParamValueError: `mem_limit` is out of range.

    Example:
        >>> import torch
        >>> from pystate.debugger import DumpAnalyzer, TensorOverflowCondition, Watchpoint, record
        >>> model = torch.nn.Linear(2, 3)
        >>> with record(model, "dump"):
        ...     for value in (1.0, float("nan")):
        ...         output = model(torch.full((4, 2), value))
        >>> dump = DumpAnalyzer("dump")
        >>> outputs = dump.select_tensors("Outputs/")
        >>> outputs[0].value().shape
        (4, 3)
        >>> hits = dump.check_watchpoints([Watchpoint(outputs, TensorOverflowCondition())])
        >>> [(hit.tensor.node.name, hit.tensor.iteration) for hit in hits]
        [('Outputs/(model)', 1)]
    """

    @_gc_paused()
    def __init__(self, dump_dir: str | os.PathLike[str], mem_limit: int | None = None) -> None:
        limit = 0 if mem_limit is None else of_type("mem_limit", mem_limit, int)
        if limit and not 2048 <= limit < 2**31:
            raise DebuggerParamValueError(
                f"mem_limit is {limit}, but must be 2048 to 2147483647 MB."
            )
        if not isinstance(dump_dir, os.PathLike):
            of_type("dump_dir", dump_dir, str)
        root = self._root = Path(dump_dir).resolve()
        sources: dict[int, Source] = {}
        for folder in root.glob("rank_*"):
            number = folder.name.removeprefix("rank_")
            if number.isdecimal():
                if (inside(root, folder) / HEADER).exists():
                    sources[int(number)] = RecordedRank(root, folder, int(number))
                elif (folder / METADATA).exists():
                    sources[int(number)] = MindSporeRank(root, folder, int(number))
        if not sources:
            raise RankDirNotFound(f"{root} holds no dump. Name the folder that has rank_0 in it.")
        self._sources = dict(sorted(sources.items()))

    def get_ranks(self) -> list[int]:
        """Return the ranks that the dump holds, in ascending order."""
        return list(self._sources)

    def get_iterations(self, ranks: Numbers = None) -> list[int]:
        """Return the recorded iterations, in ascending order.

        Args:
            ranks: One rank or several, whose iterations are combined. None means all ranks.

        Raises:
            DebuggerParamValueError: The dump lacks one of the ranks.
        """
        return sorted(
            {iteration for source in self._sources_for(ranks) for iteration in source.iterations()}
        )

    def select_nodes(
        self,
        query_string: str,
        use_regex: bool = False,
        select_by: Field = "node_name",
        ranks: Numbers = None,
        case_sensitive: bool = True,
    ) -> list[Node]:
        """Find nodes by their name, or by the code that created them.

        Args:
            query_string: The text to search for. "" matches every name.
            use_regex: Whether `query_string` is a regular expression.
            select_by: "node_name" searches each node's name. "code_stack" searches each frame of
                its stack, as text that holds `file:line` and the line's code.
            ranks: One rank or several. None means all ranks.
            case_sensitive: Whether upper and lower case must match.

        Returns:
            The matching nodes, rank by rank.

        Raises:
            DebuggerParamValueError: `select_by` is unknown, or the dump lacks one of the ranks.
        """
        matches = _matcher(query_string, use_regex, select_by, case_sensitive)
        return [
            Node(source, graph, vertex)
            for source in self._sources_for(ranks)
            for graph in source.graphs
            for vertex in graph.vertices
            if matches(vertex)
        ]

    @_gc_paused()
    def select_tensors(
        self,
        query_string: str,
        use_regex: bool = False,
        select_by: Field = "node_name",
        iterations: Numbers = None,
        ranks: Numbers = None,
        slots: Iterable[int] | None = None,
        case_sensitive: bool = True,
    ) -> list[DebuggerTensor]:
        """Find the output tensors of the nodes that `select_nodes` would return.

        Args:
            query_string: The text to search for. "" matches every name.
            use_regex: Whether `query_string` is a regular expression.
            select_by: "node_name" or "code_stack", as in `select_nodes`.
            iterations: One iteration or several. None means all that were recorded.
            ranks: One rank or several. None means all ranks.
            slots: A list of output indices, of which each node gives those that it has. None
                means all outputs.
            case_sensitive: Whether upper and lower case must match.

        Returns:
            The tensors by node, then by slot, then by iteration. Tensors whose values were not
            stored are included, and their `value()` is None.

        Raises:
            DebuggerParamValueError: `select_by` is unknown, or the dump lacks one of the ranks or
                iterations.
        """
        ranks = integers("ranks", ranks)
        chosen_slots = integers("slots", slots, single=False)
        chosen_iterations = _require_known(
            "iteration", integers("iterations", iterations), self.get_iterations(ranks)
        )
        iterations_by_graph = {
            graph: only_known(chosen_iterations, source.iterations(graph.root_id))
            for source in self._sources_for(ranks)
            for graph in source.graphs
        }
        return [
            DebuggerTensor(node, slot, iteration)
            for node in self.select_nodes(query_string, use_regex, select_by, ranks, case_sensitive)
            for slot in only_known(chosen_slots, range(len(node._vertex.outputs)))
            for iteration in iterations_by_graph[node._graph]
        ]

    def get_input_nodes(self, node: Node) -> list[Node]:
        """Return the nodes whose outputs `node` reads, in the order of its arguments."""
        return of_type("node", node, Node)._nodes_for(node._vertex.inputs)

    def get_output_nodes(self, node: Node) -> list[Node]:
        """Return the nodes that read an output of `node`."""
        return of_type("node", node, Node)._nodes_for(node._vertex.consumers)

    def list_affected_nodes(self, tensor: DebuggerTensor) -> list[Node]:
        """Return the nodes that read any output of the node that produced `tensor`."""
        return self.get_output_nodes(of_type("tensor", tensor, DebuggerTensor).node)

    def check_watchpoints(
        self, watchpoints: Iterable[Watchpoint], error_on_no_value: bool = False
    ) -> list[WatchpointHit]:
        """Check each watchpoint's condition on each of its tensors.

        Pass all watchpoints in one call, so that each tensor is read only once.

        Args:
            watchpoints: The watchpoints to check.
            error_on_no_value: If True, a tensor without a stored value gives a hit with an
                `error_code`. If False, it is skipped.

        Returns:
            A hit for each tensor that meets a condition, or that could not be checked against it.
            The hits are sorted by iteration, then by when the tensor was computed, then by
            watchpoint.

        Raises:
            DumpError: The dump holds only summaries, or one of its files is damaged.
        """
        of_type("error_on_no_value", error_on_no_value, bool)
        return check(list_of("watchpoints", watchpoints, Watchpoint), error_on_no_value)

    def export_graphs(self, output_dir: str | os.PathLike[str] | None = None) -> str:
        """Write the graphs of all ranks into a new xlsx workbook.

        Args:
            output_dir: The folder to write to, which is created if needed. None means the
                current directory.

        Returns:
            The absolute path of the workbook.

        Raises:
            ImportError: XlsxWriter is not installed.
            ValueError: The graphs have more nodes than a sheet has rows.
        """
        return str(write_workbook(self._root, self._sources.values(), Path(output_dir or ".")))

    def _sources_for(self, ranks: Numbers) -> list[Source]:
        chosen = _require_known("rank", integers("ranks", ranks), list(self._sources))
        return [self._sources[rank] for rank in (self._sources if chosen is None else chosen)]


def _require_known(what: str, chosen: list[int] | None, known: list[int]) -> list[int] | None:
    unknown = set(chosen or ()) - set(known)
    if known and unknown:
        raise DebuggerParamValueError(
            f"The dump has no {what} {min(unknown)}, only {known!s:.200}."
        )
    return chosen


def _matcher(
    query: str, use_regex: bool, field: Any, case_sensitive: bool
) -> Callable[[Vertex], Any]:
    of_type("query_string", query, str)
    text = query if of_type("use_regex", use_regex, bool) else re.escape(query)
    flags = 0 if of_type("case_sensitive", case_sensitive, bool) else re.IGNORECASE
    search = re.compile(text, flags).search
    if field == "node_name":
        return lambda vertex: search(vertex.name)
    if field == "code_stack":
        return lambda vertex: any(search(str(frame)) for frame in vertex.stack)
    raise DebuggerParamValueError(
        f"select_by is {field!r}, but must be 'node_name' or 'code_stack'."
    )
