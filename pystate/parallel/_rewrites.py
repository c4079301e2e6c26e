"""Brings an exported graph into the few forms that the rules describe."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from pystate._common.tracing import named_arguments, written_arguments

aten = torch.ops.aten
_FILLS = {"new_zeros": 0, "new_ones": 1}


def op_name(node: fx.Node) -> str:
    """Such as "linear"; with its namespace if that is not aten."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return str(getattr(node.target, "__name__", node.target))
    return str(schema.name).removeprefix("aten::")


def static_shape(node: fx.Node) -> tuple[int, ...] | None:
    """None for what is no tensor, or has a size that depends on the data."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape):
        return tuple(value.shape)
    return None


def is_view(node: fx.Node) -> bool:
    """Whether the result may share memory with the first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and is_view(node.args[0])
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    return any(one.alias_info is not None for one in returns)


def simplify(graph: fx.Graph, sources: dict[str, tuple[str, Any]]) -> set[fx.Node]:
    """Returns the nodes whose memory matters, which must therefore stay whole on every device."""
    first: dict[tuple[str, Any], fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "placeholder" and sources[node.name][0] in ("parameter", "buffer"):
            node.replace_all_uses_with(first.setdefault(sources[node.name], node))
            if first[sources[node.name]] is not node:
                graph.erase_node(node)
        elif node.op == "call_function":
            _rewrite(graph, node)
    return _settle_writes(graph)


def _rewrite(graph: fx.Graph, node: fx.Node) -> None:
    name, shape = op_name(node), static_shape(node)
    if name == "_assert_tensor_metadata":
        graph.erase_node(node)
    elif name in ("split", "split_with_sizes", "chunk", "unbind"):
        _split_into_slices(graph, node)
    elif shape is None:
        return
    # These only look at the shape or dtype of an argument, so it need not be gathered for them.
    elif name in ("view_as", "reshape_as", "expand_as"):
        target = aten.expand.default if name == "expand_as" else aten.reshape.default
        _become(node, target, node.args[0], list(shape))
    elif name == "type_as":
        _become(node, aten.to.dtype, node.args[0], node.meta["val"].dtype)
    elif name in _FILLS:
        like = node.meta["val"]
        _become(node, aten.full.default, list(shape), _FILLS[name])
        node.kwargs = {"dtype": like.dtype, "device": like.device}


def _become(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}


def _split_into_slices(graph: fx.Graph, node: fx.Node) -> None:
    arguments = named_arguments(node.target, node.args, node.kwargs)
    source, dim = arguments["self"], arguments["dim"]
    sizes = [size for part in node.meta["val"] for size in part.shape]
    if any(type(size) is not int for size in sizes):
        return
    for user in list(node.users):
        index: Any = user.args[1]
        if op_name(node) == "unbind":
            _become(user, aten.select.int, source, dim, index)
        else:
            lengths = [part.shape[dim] for part in node.meta["val"]]
            start = sum(lengths[:index])
            _become(user, aten.slice.Tensor, source, dim, start, start + lengths[index])
    graph.erase_node(node)


def _settle_writes(graph: fx.Graph) -> set[fx.Node]:
    """Makes an in-place operation an ordinary one, where nothing else could see the write."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    base: dict[fx.Node, fx.Node] = {}
    aliases: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
    fixed = set()
    for node in graph.nodes:
        written = _written_by(node)
        if len(written) == 1 and (pure := _out_of_place(node)) is not None:
            root = base[written[0]]
            read_later = any(order[u] > order[node] for one in aliases[root] for u in one.users)
            if root.op != "placeholder" and not read_later:
                node.target, written = pure, []
        base[node] = base[node.all_input_nodes[0]] if is_view(node) else node
        aliases[base[node]].append(node)
        if written or op_name(node) == "as_strided":
            fixed |= {base[node], *(base[one] for one in written)}
    return {node for root in fixed for node in aliases[root]}


def _written_by(node: fx.Node) -> list[fx.Node]:
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    found: list[fx.Node] = []
    fx.map_arg(written_arguments(node.target, node.args, node.kwargs), found.append)
    return found


def _out_of_place(node: fx.Node) -> Any:
    name, target = op_name(node), node.target
    if not name.endswith("_") or name.endswith("__") or static_shape(node) is None:
        return None
    pure = getattr(getattr(aten, name[:-1], None), getattr(target, "_overloadname", ""), None)
    if pure is None or not (torch.Tag.pointwise in pure.tags or name in _UNTAGGED):
        return None
    # In place, the first argument decides the dtype; out of place, the widest does.
    dtypes = {getattr(one.meta.get("val"), "dtype", None) for one in node.all_input_nodes}
    return pure if dtypes - {torch.bool} == {node.meta["val"].dtype} else None


_UNTAGGED = "dropout_", "hardswish_", "hardtanh_", "relu6_", "leaky_relu_", "masked_fill_"
