"""Writes the graphs of a dump as an xlsx workbook, for `DumpAnalyzer.export_graphs`."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pystate._common.files import replacing
from pystate.debugger._graph import Output, Source

_HEADERS = {
    "info": "argument value",
    "constant": "name value downstream rank_id graph_name",
    "parameter": "name output_dtype output_shape downstream rank_id graph_name",
    "operator": "operator input input_dtype input_shape output_dtype output_shape downstream name "
    "attrs scope full_name rank_id graph_name stack",
    "statistics": "operator count",
    "source": "stack operator full_name rank_id graph_name",
}
# These are the limits of the xlsx format, less one row for the header.
_MAX_ROWS = 1_048_575
_MAX_CELL_LENGTH = 32_767


def write_workbook(dump: Path, sources: Iterable[Source], folder: Path) -> Path:
    try:
        import xlsxwriter  # type: ignore[import-untyped]
    except ImportError:
        raise ImportError("export_graphs needs XlsxWriter: pip install XlsxWriter") from None
    sheets = _tabulate(dump, sources)
    count = max(map(len, sheets.values()))
    if count > _MAX_ROWS:
        raise ValueError(f"A sheet cannot hold {count:,} rows. Export a dump of fewer ranks.")
    folder.mkdir(parents=True, exist_ok=True)
    stem = time.strftime("dump_%Y%m%d_%H%M%S")
    names = (f"{stem}.xlsx" if n == 1 else f"{stem}_{n}.xlsx" for n in itertools.count(1))
    path = next(folder.absolute() / name for name in names if not (folder / name).exists())
    with replacing(path) as draft, xlsxwriter.Workbook(draft) as book:
        for name, header in _HEADERS.items():
            _write_sheet(book, name, header.split(), sheets[name])
    return path


def _tabulate(dump: Path, sources: Iterable[Source]) -> dict[str, list[list[Any]]]:
    """The rows of each sheet, with the columns that _HEADERS lists."""
    sheets: dict[str, list[list[Any]]] = defaultdict(list, info=[["dump-dir", str(dump)]])
    counts: Counter[str] = Counter()
    by_stack: dict[str, list[list[Any]]] = defaultdict(list)
    vertices = (
        (source.rank, graph.name, vertex)
        for source in sources
        for graph in source.graphs
        for vertex in graph.vertices
    )
    for rank, graph_name, vertex in vertices:
        location = [rank, graph_name]
        downstream = _lines(consumer.label for consumer in vertex.consumers)
        if vertex.kind == "constant":
            value = vertex.op_type if vertex.value is None else str(vertex.value)
            sheets["constant"].append([vertex.name, value, downstream, *location])
        elif vertex.kind == "parameter":
            sheets["parameter"].append(
                [vertex.name, *_dtype_and_shape_cells(vertex.outputs), downstream, *location]
            )
        else:
            stack = _lines(vertex.stack)
            operands = [output for producer in vertex.inputs for output in producer.outputs]
            edges = [
                _lines(producer.label for producer in vertex.inputs),
                *_dtype_and_shape_cells(operands),
                *_dtype_and_shape_cells(vertex.outputs),
            ]
            names = [vertex.local_id, str(vertex.attributes), vertex.scope, vertex.name]
            sheets["operator"].append([vertex.label, *edges, downstream, *names, *location, stack])
            counts[vertex.op_type] += 1
            by_stack[stack].append([stack, vertex.label, vertex.name, *location])
    sheets["statistics"] = [list(item) for item in sorted(counts.items())]
    sheets["source"] = [
        row
        for stack, rows in by_stack.items()
        for row in sorted(rows, key=lambda row: _trailing_number(row[1]))
        if stack
    ]
    return sheets


def _write_sheet(book: Any, name: str, header: list[str], rows: list[list[Any]]) -> None:
    sheet = book.add_worksheet(name)
    plain = book.add_format({"text_wrap": True, "valign": "top"})
    sheet.write_row(0, 0, header, book.add_format({"bold": True, "bg_color": "#d9d9d9"}))
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(rows), len(header) - 1)
    sheet.set_column(0, len(header) - 1, 30)
    if name == "source":  # Rows with the same stack share one merged cell.
        first = 1
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            count = len(list(group))
            if count > 1:
                sheet.merge_range(first, 0, first + count - 1, 0, "", plain)
            first += count
    for number, row in enumerate(rows, 1):
        for column, value in enumerate(row):
            if isinstance(value, str):  # The generic `write` would turn "=..." into a formula.
                sheet.write_string(number, column, value[:_MAX_CELL_LENGTH], plain)
            else:
                sheet.write_number(number, column, value, plain)


def _dtype_and_shape_cells(outputs: list[Output]) -> list[str]:
    dtypes = _lines("-" if dtype is None else dtype for dtype, _ in outputs)
    shapes = _lines("-" if shape is None else shape for _, shape in outputs)
    return [dtypes, shapes]


def _lines(items: Iterable[Any]) -> str:
    return "\n".join(map(str, items))


def _trailing_number(label: str) -> int:
    return int(label[len(label.rstrip("0123456789")) :] or 0)
