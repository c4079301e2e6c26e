"""The sharding rule of each operation.

A rule labels the dimensions of the inputs and the output, as einsum does. Dimensions with the same
label are sharded together.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from pystate._common.tracing import named_arguments
from pystate.parallel._layouts import Shape
from pystate.parallel._rewrites import op_name, static_shape

Labels = tuple[int | None, ...]
"""A label for each dimension of a tensor. None marks a dimension that cannot be sharded."""


@dataclass(frozen=True)
class Rule:
    """How one operation can be sharded.

    A label that the output lacks is summed over, so sharding it leaves partial sums.

    Saved plans hold a hash of each rule's repr. Renaming this class, a field or a family would make
    their stored choices look out of date.
    """

    family: str
    inputs: tuple[Labels, ...]
    output: Labels
    flops: float = 0
    addend: int | None = None  # the index of a bias, which must enter a partial sum only once
    statistics_bytes: int = 0  # what each shard of `statistics_label` sends during the operation
    statistics_label: int = 0


Arguments = dict[str, Any]  # by name, with a shape in place of each tensor
Describe = Callable[[Arguments, Shape], Rule | None]
_RULES: dict[str, Describe] = {}


def rule_for(node: fx.Node, operands: list[fx.Node]) -> Rule | None:
    """The rule for `node`, or None if the operation can only run replicated."""
    shape = static_shape(node)
    shapes = [static_shape(operand) for operand in operands]
    if shape is None or 0 in shape or None in shapes or not hasattr(node.target, "_schema"):
        return None
    describe = _RULES.get(op_name(node))
    tags = getattr(node.target, "tags", ())
    # A random operation would draw the same numbers for each shard.
    if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
        describe = describe or _pointwise
    if describe is None or any(0 in input_shape for input_shape in shapes if input_shape):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"].shape)
    rule = describe(named_arguments(node.target, args, kwargs) | {"operands": shapes}, shape)
    # An overload may take other tensors than its rule expects.
    if rule is None or list(map(len, rule.inputs)) != [
        len(input_shape or ()) for input_shape in shapes
    ]:
        return None
    return rule


def all_dims(shape: Shape, but: Iterable[int] = ()) -> Labels:
    """Label each dimension with its own index, but the dimensions in `but` with None."""
    unshardable = {dim % len(shape) for dim in but} if shape else set()
    return tuple(None if dim in unshardable else dim for dim in range(len(shape)))


def _describes(names: str) -> Callable[[Describe], Describe]:
    """Register a rule for each of these space-separated operation names."""

    def register(describe: Describe) -> Describe:
        _RULES.update(dict.fromkeys(names.split(), describe))
        return describe

    return register


def _broadcast(shape: Shape, to: Shape, labels: Labels) -> Labels:
    """The labels of an input that is broadcast to the shape `to`, which has `labels`."""
    offset = len(to) - len(shape)
    return tuple(labels[dim] if size == to[dim] else None for dim, size in enumerate(shape, offset))


def _replicated(shapes: Iterable[Shape]) -> tuple[Labels, ...]:
    return tuple((None,) * len(shape) for shape in shapes)


@_describes(
    "to _to_copy contiguous clone alias detach where masked_fill __and__ __or__ __invert__ rsub "
    "hardswish hardsigmoid hardtanh relu6 leaky_relu elu selu gelu silu mish softplus log_sigmoid "
    "square floor_divide zeros_like ones_like full_like"
)
def _pointwise(arguments: Arguments, out: Shape) -> Rule | None:
    if any(len(shape) > len(out) for shape in arguments["operands"]):
        return None
    inputs = tuple(_broadcast(shape, out, all_dims(out)) for shape in arguments["operands"])
    return Rule("pointwise", inputs, all_dims(out), math.prod(out))


@_describes("dropout feature_dropout")
def _dropout(arguments: Arguments, out: Shape) -> Rule:
    return Rule("dropout", (all_dims(out),), all_dims(out), math.prod(out))


@_describes("linear")
def _linear(arguments: Arguments, out: Shape) -> Rule | None:
    if len(arguments["weight"]) != 2:
        return None
    output, summed = all_dims(out), len(out)
    inputs: list[Labels] = [(*output[:-1], summed), (output[-1], summed)]
    inputs += [_broadcast(shape, out, output) for shape in arguments["operands"][2:]]
    return Rule(
        "matmul", tuple(inputs), output, 2 * math.prod(out) * arguments["weight"][1], addend=2
    )


@_describes("matmul mm bmm addmm baddbmm")
def _matmul(arguments: Arguments, out: Shape) -> Rule | None:
    *bias, left, right = arguments["operands"]
    if len(left) < 2 or len(right) < 2:
        return None
    output, summed = all_dims(out), len(out)
    inputs = [_broadcast(shape, out, output) for shape in bias]
    inputs.append((*_broadcast(left[:-2], out[:-2], output), output[-2], summed))
    inputs.append((*_broadcast(right[:-2], out[:-2], output), summed, output[-1]))
    flops = 2 * math.prod(out) * left[-1]
    return Rule("matmul", tuple(inputs), output, flops, addend=0 if bias else None)


@_describes("scaled_dot_product_attention")
def _attention(arguments: Arguments, out: Shape) -> Rule | None:
    if any(len(shape) != len(out) for shape in arguments["operands"][:3]):
        return None
    output = all_dims(out, but=(-2, -1))
    # _broadcast does not fit: grouped keys have fewer heads than queries, but shard with them.
    inputs = tuple(
        tuple(
            None if size == 1 else output[len(out) - len(shape) + i] for i, size in enumerate(shape)
        )
        for shape in arguments["operands"]
    )
    flops = 2 * math.prod(out[:-1]) * arguments["key"][-2] * (arguments["key"][-1] + out[-1])
    return Rule("attention", inputs, output, flops)


@_describes("embedding")
def _embedding(arguments: Arguments, out: Shape) -> Rule | None:
    if arguments["sparse"] or arguments["scale_grad_by_freq"]:
        return None
    output = all_dims(out)
    return Rule("embedding", ((len(out), output[-1]), output[:-1]), output, math.prod(out))


@_describes("conv1d conv2d conv3d")
def _convolution(arguments: Arguments, out: Shape) -> Rule | None:
    if len(out) != len(arguments["weight"]):
        return None
    space = (None,) * (len(out) - 2)
    out_channels, in_channels = (1, 2) if arguments["groups"] == 1 else (None, None)
    inputs = ((0, in_channels, *space), (out_channels, in_channels, *space), (out_channels,))[
        : len(arguments["operands"])
    ]
    flops = 2 * math.prod(out) * math.prod(arguments["weight"][1:])
    return Rule("convolution", inputs, (0, out_channels, *space), flops, addend=2)


def _spatial(count: int) -> Describe:
    """The rule for pooling or upsampling over the last `count` dimensions."""

    def describe(arguments: Arguments, out: Shape) -> Rule:
        labels = all_dims(out, but=range(-count, 0))
        return Rule("pooling", (labels,), labels, math.prod(arguments["operands"][0]))

    return describe


for _count in (1, 2, 3):
    for _kind in ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest"):
        _RULES[f"{_kind}{_count}d"] = _spatial(_count)


@_describes("batch_norm")
def _batch_norm(arguments: Arguments, out: Shape) -> Rule:
    # Every device updates all running statistics, so in training it needs all channels.
    channel = None if arguments["training"] else 1
    labels = (0, channel, *(None,) * (len(out) - 2))
    inputs = (labels, *((channel,),) * (len(arguments["operands"]) - 1))
    rule = Rule("batch_norm", inputs, labels, 8 * math.prod(out))
    return replace(rule, statistics_bytes=2 * 4 * out[1]) if arguments["training"] else rule


@_describes("layer_norm rms_norm group_norm")
def _norm(arguments: Arguments, out: Shape) -> Rule:
    count = len(arguments["normalized_shape"]) if "normalized_shape" in arguments else len(out) - 1
    labels = all_dims(out, but=range(-count, 0))
    return Rule(
        "norm", (labels, *_replicated(arguments["operands"][1:])), labels, 8 * math.prod(out)
    )


@_describes("softmax log_softmax _softmax _log_softmax")
def _softmax(arguments: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=[arguments["dim"]])
    return Rule("softmax", (labels,), labels, 5 * math.prod(out))


@_describes("sum mean")
def _reduction(arguments: Arguments, out: Shape) -> Rule | None:
    shape = arguments["self"]
    if not shape:
        return None
    output = all_dims(shape, but=arguments.get("dim") or range(len(shape)))
    if len(out) != len(shape):
        output = tuple(label for label in output if label is not None)
    return Rule("reduction", (all_dims(shape),), output, math.prod(shape))


@_describes("cross_entropy_loss")
def _cross_entropy(arguments: Arguments, out: Shape) -> Rule | None:
    scores = arguments["self"]
    if len(scores) < 2 or len(arguments["target"]) != len(scores) - 1:
        return None
    can_shard_classes = len(scores) == 2 and not arguments["label_smoothing"]
    labels = all_dims(scores, but=() if can_shard_classes else range(1, len(scores)))
    # The targets stay replicated, so each device can compute the divisor of a mean by itself.
    inputs = (labels, *_replicated(arguments["operands"][1:]))
    rule = Rule("cross_entropy", inputs, all_dims(out, range(1, len(out))), 5 * math.prod(scores))
    return replace(rule, statistics_bytes=4 * scores[0], statistics_label=1)


@_describes("view reshape _unsafe_view flatten unflatten squeeze unsqueeze")
def _reshape(arguments: Arguments, out: Shape) -> Rule | None:
    """Pair an input and an output dimension if the sizes before them have the same product.

    Sharding either of the two then splits the elements into the same contiguous runs.
    """
    if "dtype" in arguments:
        return None
    shape = arguments["self"]
    starts = {math.prod(out[:dim]): dim for dim, size in enumerate(out) if size > 1}
    source = tuple(
        starts.get(math.prod(shape[:dim])) if size > 1 else None for dim, size in enumerate(shape)
    )
    return Rule(
        "reshape", (source,), tuple(dim if dim in source else None for dim in range(len(out)))
    )


@_describes("expand")
def _expand(arguments: Arguments, out: Shape) -> Rule:
    return Rule("expand", (_broadcast(arguments["self"], out, all_dims(out)),), all_dims(out))


@_describes("transpose permute t numpy_T mT")
def _permute(arguments: Arguments, out: Shape) -> Rule | None:
    order = list(range(len(out)))
    if "dims" in arguments:
        order = [dim % len(out) for dim in arguments["dims"]]
    elif "dim0" in arguments and out:
        order[arguments["dim0"]], order[arguments["dim1"]] = (
            order[arguments["dim1"]],
            order[arguments["dim0"]],
        )
    elif len(out) > 2:
        return None
    else:
        order.reverse()
    return Rule("view", (all_dims(out),), tuple(order))


@_describes("slice narrow")
def _slice(arguments: Arguments, out: Shape) -> Rule:
    takes_all = "end" in arguments and out == arguments["self"]  # like the `:` in x[:, 0]
    labels = all_dims(out, but=[] if takes_all else [arguments["dim"]])
    return Rule("view", (labels,), labels)


@_describes("select")
def _select(arguments: Arguments, out: Shape) -> Rule:
    labels = all_dims(arguments["self"], but=[arguments["dim"]])
    return Rule("view", (labels,), tuple(label for label in labels if label is not None))


@_describes("cat cumsum")
def _along_one_dimension(arguments: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=[arguments["dim"]])
    return Rule("copy", (labels,) * len(arguments["operands"]), labels)


@_describes("stack")
def _stack(arguments: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=[arguments["dim"]])
    source = tuple(label for label in labels if label is not None)
    return Rule("copy", (source,) * len(arguments["operands"]), labels)


@_describes("pad constant_pad_nd")
def _pad(arguments: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=range(-(len(arguments["pad"]) // 2), 0))
    return Rule("copy", (labels,), labels)
