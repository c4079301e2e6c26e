"""Parses one of MindSpore's graph files. The bare numbers are protobuf field numbers."""

import re
import struct
from typing import Any

from pystate.debugger._graph import DumpGraph, Output, StackFrame, Vertex
from pystate.debugger._protobuf import ProtobufMessage

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = dict(enumerate(["bool", *_INTEGERS, "float16", "float32", "float64", "string"], 1))
_TENSOR, _TUPLE, _LIST = 14, 31, 32
_FRAME = re.compile(r"#\s*(-)?\s*In file (.*?)(?:\((\d+)\)|:(\d+)(?:~\d+)?(?:, \d+~\d+)?)/(.*)/")


def parse_graph(data: bytes) -> DumpGraph:
    graph = ProtobufMessage(data).child(4)
    if not graph.text(2):
        raise ValueError("it holds no graph")
    by_key = {}
    for constant in graph.children(5):
        value = constant.child(2)
        key = constant.text(1)
        vertex = by_key[key] = Vertex(key, "constant", [(None, None)], label=key)
        vertex.value = _value(value)
        vertex.file_name = constant.text(3).rpartition("--")[2]
        vertex.op_type = "TENSOR" if value.get(1, _TENSOR) == _TENSOR else "NONE"
    for parameter in graph.children(3):
        name = parameter.text(1)
        by_key[name] = Vertex(name, "parameter", [_output(parameter.child(2))], "Parameter", name)

    nodes = [node for node in graph.children(1) if node.text(2)]
    by_key |= {node.text(2): _operator(node) for node in nodes}
    for node in nodes:
        vertex = by_key[node.text(2)]
        keys = [operand.text(1) for operand in node.children(1)]
        if vertex.op_type == "Assign" and len(keys) == 3:
            keys = keys[1:]
        vertex.inputs = [by_key[key] for key in keys if key in by_key]
        forwards_input = vertex.op_type == "Depend" and node.child(6).get(1) != _TUPLE
        if forwards_input and vertex.inputs and vertex.inputs[0].kind == "operator":
            vertex.outputs = vertex.inputs[0].outputs
    root = graph.text(6)
    return DumpGraph(graph.text(2), int(root) if root.isdecimal() else 0, list(by_key.values()))


def _operator(node: ProtobufMessage) -> Vertex:
    local_id = node.text(2)
    op_type = node.text(3)
    name = node.text(8)
    output_type = node.child(6)
    scope = node.text(4) or name.rpartition("/")[0]
    if op_type == "Load" or "Summary" in op_type:
        name = f"{scope}/{op_type}-op{local_id}"
    element_types = [element for element in output_type.child(3).children(1) if element.get(1)]
    return Vertex(
        name,
        "operator",
        list(map(_output, element_types if output_type.get(1) == _TUPLE else [output_type])),
        op_type,
        label=f"{op_type}_{name.rpartition('-op')[2]}",
        local_id=local_id,
        scope=scope,
        stack=tuple(_frame(line) for line in node.text(9).splitlines() if line.strip()),
        attributes={
            attribute.text(1): _value(attribute.child(2)) for attribute in node.children(5)
        },
    )


def _output(output_type: ProtobufMessage) -> Output:
    if output_type.get(1) != _TENSOR:
        return _DTYPES.get(output_type.get(1)), None
    tensor = output_type.child(2)
    return _DTYPES.get(tensor.get(1)), tuple(dim.integer(1) for dim in tensor.child(2).children(1))


def _value(value: ProtobufMessage) -> Any:
    if value.get(1) in (_TUPLE, _LIST):
        return tuple(map(_value, value.children(18)))
    readers: dict[int, Any] = {
        2: bool,
        3: lambda _: value.integer(3),
        4: int,
        5: lambda data: struct.unpack("<f", data)[0],
        6: lambda data: struct.unpack("<d", data)[0],
        7: lambda _: value.text(7),
    }
    for number, read in readers.items():
        if value.get(number) is not None:
            return read(value.get(number))
    return None


def _frame(line: str) -> StackFrame:
    match = _FRAME.fullmatch(line.strip())
    if match is None:
        return StackFrame("", 0, line)
    substack_mark, file, line_in_parentheses, line_after_colon, code = match.groups()
    line_no = int(line_in_parentheses or line_after_colon)
    return StackFrame(file, line_no, code.strip(), bool(substack_mark))
