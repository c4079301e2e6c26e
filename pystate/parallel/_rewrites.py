"""Rewrites an exported graph into the few forms that the sharding rules describe."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from pystate._common.tracing import named_arguments, written_arguments

aten = torch.ops.aten
_FILLS = {"new_zeros": 0, "new_ones": 1}


def op_name(node: fx.Node) -> str:
    """The operation's name, such as "linear". A namespace other than aten is kept."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return str(getattr(node.target, "__name__", node.target))
    return str(schema.name).removeprefix("aten::")


def static_shape(node: fx.Node) -> tuple[int, ...] | None:
    """The result's shape, or None if it is not a tensor or its size depends on the data."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape):
        return tuple(value.shape)
    return None


def is_view(node: fx.Node) -> bool:
    """Whether the result may share memory with the first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and is_view(node.args[0])
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    return any(result.alias_info is not None for result in returns)


def simplify(graph: fx.Graph, sources: dict[str, tuple[str, Any]]) -> set[fx.Node]:
    """Rewrite `graph` in place, and merge the placeholders of tied weights.

    Return the nodes that must stay replicated, because their memory is written in place or is
    addressed by `as_strided`.
    """
    first_placeholders: dict[tuple[str, Any], fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "placeholder" and sources[node.name][0] in ("parameter", "buffer"):
            node.replace_all_uses_with(first_placeholders.setdefault(sources[node.name], node))
            if first_placeholders[sources[node.name]] is not node:
                graph.erase_node(node)
        elif node.op == "call_function":
            _rewrite(graph, node)
    return _functionalize_writes(graph)


def _rewrite(graph: fx.Graph, node: fx.Node) -> None:
    name, shape = op_name(node), static_shape(node)
    if name == "_assert_tensor_metadata":
        graph.erase_node(node)
    elif name in ("split", "split_with_sizes", "chunk", "unbind"):
        _split_into_slices(graph, node)
    elif shape is None:
        return
    # These use only an argument's shape or dtype. Without that argument, it need not be gathered.
    elif name in ("view_as", "reshape_as", "expand_as"):
        target = aten.expand.default if name == "expand_as" else aten.reshape.default
        _retarget(node, target, node.args[0], list(shape))
    elif name == "type_as":
        _retarget(node, aten.to.dtype, node.args[0], node.meta["val"].dtype)
    elif name in _FILLS:
        like = node.meta["val"]
        _retarget(node, aten.full.default, list(shape), _FILLS[name])
        node.kwargs = {"dtype": like.dtype, "device": like.device}


def _retarget(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}


def _split_into_slices(graph: fx.Graph, node: fx.Node) -> None:
    """Replace an operation that has several results by one slice or select for each."""
    arguments = named_arguments(node.target, node.args, node.kwargs)
    source, dim = arguments["self"], arguments["dim"]
    sizes = [size for part in node.meta["val"] for size in part.shape]
    if any(type(size) is not int for size in sizes):
        return
    for user in list(node.users):
        index: Any = user.args[1]
        if op_name(node) == "unbind":
            _retarget(user, aten.select.int, source, dim, index)
        else:
            lengths = [part.shape[dim] for part in node.meta["val"]]
            start = sum(lengths[:index])
            _retarget(user, aten.slice.Tensor, source, dim, start, start + lengths[index])
    graph.erase_node(node)


def _functionalize_writes(graph: fx.Graph) -> set[fx.Node]:
    """Make each in-place operation out-of-place, if no other node could see its write.

    Return all aliases of the tensors that are still written, or that `as_strided` addresses.
    """
    order = {node: number for number, node in enumerate(graph.nodes)}
    base: dict[fx.Node, fx.Node] = {}
    aliases: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
    pinned_roots = set()
    for node in graph.nodes:
        written = _written_by(node)
        if len(written) == 1 and (functional := _out_of_place(node)) is not None:
            root = base[written[0]]
            users = (user for alias in aliases[root] for user in alias.users)
            read_later = any(order[user] > order[node] for user in users)
            if root.op != "placeholder" and not read_later:
                node.target = functional
                written = []
        base[node] = base[node.all_input_nodes[0]] if is_view(node) else node
        aliases[base[node]].append(node)
        if written or op_name(node) == "as_strided":
            pinned_roots |= {base[node], *(base[target] for target in written)}
    return {node for root in pinned_roots for node in aliases[root]}


def _written_by(node: fx.Node) -> list[fx.Node]:
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    written: list[fx.Node] = []
    fx.map_arg(written_arguments(node.target, node.args, node.kwargs), written.append)
    return written


def _out_of_place(node: fx.Node) -> Any:
    """The out-of-place version of an in-place pointwise operation, if it is equivalent."""
    name, target = op_name(node), node.target
    if not name.endswith("_") or name.endswith("__") or static_shape(node) is None:
        return None
    functional = getattr(getattr(aten, name[:-1], None), getattr(target, "_overloadname", ""), None)
    if functional is None or not (
        torch.Tag.pointwise in functional.tags or name in _UNTAGGED_POINTWISE
    ):
        return None
    # In place, the first argument decides the dtype; out of place, the widest does.
    dtypes = {getattr(operand.meta.get("val"), "dtype", None) for operand in node.all_input_nodes}
    return functional if dtypes - {torch.bool} == {node.meta["val"].dtype} else None


# These are pointwise too, but may lack torch's tag for that.
_UNTAGGED_POINTWISE = "dropout_", "hardswish_", "hardtanh_", "relu6_", "leaky_relu_", "masked_fill_"
