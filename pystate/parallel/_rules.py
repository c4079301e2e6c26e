"""Describes each operation as einsum would: dimensions with one label are cut together."""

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
"""One for each dimension of a tensor. None is a dimension that cannot be cut."""


@dataclass(frozen=True)
class Rule:
    """A label that the output lacks is summed over, so cutting it leaves partial sums."""

    family: str
    inputs: tuple[Labels, ...]
    output: Labels
    flops: float = 0
    addend: int | None = None  # the input that must enter a partial sum only once
    statistics_bytes: int = 0  # what the parts of `statistics_label` tell each other as it runs
    statistics_label: int = 0


Arguments = dict[str, Any]  # with a shape in the place of each tensor
Describe = Callable[[Arguments, Shape], Rule | None]
_RULES: dict[str, Describe] = {}


def rule_for(node: fx.Node, operands: list[fx.Node]) -> Rule | None:
    """None for an operation that can only run whole."""
    shape, shapes = static_shape(node), [static_shape(one) for one in operands]
    if shape is None or 0 in shape or None in shapes or not hasattr(node.target, "_schema"):
        return None
    describe = _RULES.get(op_name(node))
    tags = getattr(node.target, "tags", ())
    # A random operation would draw the same numbers for each part.
    if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
        describe = describe or _pointwise
    if describe is None or any(0 in one for one in shapes if one):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda one: one.meta["val"].shape)
    rule = describe(named_arguments(node.target, args, kwargs) | {"operands": shapes}, shape)
    # An overload with other tensors than its rule expects.
    if rule is None or list(map(len, rule.inputs)) != [len(one or ()) for one in shapes]:
        return None
    return rule


def all_dims(shape: Shape, but: Iterable[int] = ()) -> Labels:
    kept_whole = {dim % len(shape) for dim in but} if shape else set()
    return tuple(None if dim in kept_whole else dim for dim in range(len(shape)))


def _describes(names: str) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        _RULES.update(dict.fromkeys(names.split(), describe))
        return describe

    return register


def _broadcast(shape: Shape, to: Shape, labels: Labels) -> Labels:
    skipped = len(to) - len(shape)
    return tuple(labels[skipped + i] if n == to[skipped + i] else None for i, n in enumerate(shape))


def _whole(shapes: Iterable[Shape]) -> tuple[Labels, ...]:
    return tuple((None,) * len(shape) for shape in shapes)


@_describes(
    "to _to_copy contiguous clone alias detach where masked_fill __and__ __or__ __invert__ rsub "
    "hardswish hardsigmoid hardtanh relu6 leaky_relu elu selu gelu silu mish softplus log_sigmoid "
    "square floor_divide zeros_like ones_like full_like"
)
def _pointwise(a: Arguments, out: Shape) -> Rule | None:
    if any(len(shape) > len(out) for shape in a["operands"]):
        return None
    inputs = tuple(_broadcast(shape, out, all_dims(out)) for shape in a["operands"])
    return Rule("pointwise", inputs, all_dims(out), math.prod(out))


@_describes("dropout feature_dropout")
def _dropout(a: Arguments, out: Shape) -> Rule:
    return Rule("dropout", (all_dims(out),), all_dims(out), math.prod(out))


@_describes("linear")
def _linear(a: Arguments, out: Shape) -> Rule | None:
    if len(a["weight"]) != 2:
        return None
    output, summed = all_dims(out), len(out)
    inputs: list[Labels] = [(*output[:-1], summed), (output[-1], summed)]
    inputs += [_broadcast(shape, out, output) for shape in a["operands"][2:]]
    return Rule("matmul", tuple(inputs), output, 2 * math.prod(out) * a["weight"][1], addend=2)


@_describes("matmul mm bmm addmm baddbmm")
def _matmul(a: Arguments, out: Shape) -> Rule | None:
    *bias, left, right = a["operands"]
    if len(left) < 2 or len(right) < 2:
        return None
    output, summed = all_dims(out), len(out)
    inputs = [_broadcast(shape, out, output) for shape in bias]
    inputs.append((*_broadcast(left[:-2], out[:-2], output), output[-2], summed))
    inputs.append((*_broadcast(right[:-2], out[:-2], output), summed, output[-1]))
    flops = 2 * math.prod(out) * left[-1]
    return Rule("matmul", tuple(inputs), output, flops, addend=0 if bias else None)


@_describes("scaled_dot_product_attention")
def _attention(a: Arguments, out: Shape) -> Rule | None:
    if any(len(shape) != len(out) for shape in a["operands"][:3]):
        return None
    output = all_dims(out, but=(-2, -1))
    # Not _broadcast: grouped keys have fewer heads than the queries, and are still cut with them.
    inputs = tuple(
        tuple(None if n == 1 else output[len(out) - len(shape) + i] for i, n in enumerate(shape))
        for shape in a["operands"]
    )
    flops = 2 * math.prod(out[:-1]) * a["key"][-2] * (a["key"][-1] + out[-1])
    return Rule("attention", inputs, output, flops)


@_describes("embedding")
def _embedding(a: Arguments, out: Shape) -> Rule | None:
    if a["sparse"] or a["scale_grad_by_freq"]:
        return None
    output = all_dims(out)
    return Rule("embedding", ((len(out), output[-1]), output[:-1]), output, math.prod(out))


@_describes("conv1d conv2d conv3d")
def _convolution(a: Arguments, out: Shape) -> Rule | None:
    if len(out) != len(a["weight"]):
        return None
    space = (None,) * (len(out) - 2)
    made, summed = (1, 2) if a["groups"] == 1 else (None, None)
    inputs = ((0, summed, *space), (made, summed, *space), (made,))[: len(a["operands"])]
    flops = 2 * math.prod(out) * math.prod(a["weight"][1:])
    return Rule("convolution", inputs, (0, made, *space), flops, addend=2)


def _spatial(count: int) -> Describe:
    def describe(a: Arguments, out: Shape) -> Rule:
        labels = all_dims(out, but=range(-count, 0))
        return Rule("pooling", (labels,), labels, math.prod(a["operands"][0]))

    return describe


for _count in (1, 2, 3):
    for _kind in ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest"):
        _RULES[f"{_kind}{_count}d"] = _spatial(_count)


@_describes("batch_norm")
def _batch_norm(a: Arguments, out: Shape) -> Rule:
    # Every device updates all running statistics, so in training it needs all channels.
    channel = None if a["training"] else 1
    labels = (0, channel, *(None,) * (len(out) - 2))
    inputs = (labels, *((channel,),) * (len(a["operands"]) - 1))
    rule = Rule("batch_norm", inputs, labels, 8 * math.prod(out))
    return replace(rule, statistics_bytes=2 * 4 * out[1]) if a["training"] else rule


@_describes("layer_norm rms_norm group_norm")
def _norm(a: Arguments, out: Shape) -> Rule:
    count = len(a["normalized_shape"]) if "normalized_shape" in a else len(out) - 1
    labels = all_dims(out, but=range(-count, 0))
    return Rule("norm", (labels, *_whole(a["operands"][1:])), labels, 8 * math.prod(out))


@_describes("softmax log_softmax _softmax _log_softmax")
def _softmax(a: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=[a["dim"]])
    return Rule("softmax", (labels,), labels, 5 * math.prod(out))


@_describes("sum mean")
def _reduction(a: Arguments, out: Shape) -> Rule | None:
    shape = a["self"]
    if not shape:
        return None
    output = all_dims(shape, but=a.get("dim") or range(len(shape)))
    if len(out) != len(shape):
        output = tuple(label for label in output if label is not None)
    return Rule("reduction", (all_dims(shape),), output, math.prod(shape))


@_describes("cross_entropy_loss")
def _cross_entropy(a: Arguments, out: Shape) -> Rule | None:
    scores = a["self"]
    if len(scores) < 2 or len(a["target"]) != len(scores) - 1:
        return None
    # The targets stay whole, so each device can count the divisor of a mean by itself.
    by_class = len(scores) == 2 and not a["label_smoothing"]
    labels = all_dims(scores, but=range(1 + by_class, len(scores)))
    inputs = (labels, *_whole(a["operands"][1:]))
    rule = Rule("cross_entropy", inputs, all_dims(out, range(1, len(out))), 5 * math.prod(scores))
    return replace(rule, statistics_bytes=4 * scores[0], statistics_label=1)


@_describes("view reshape _unsafe_view flatten unflatten squeeze unsqueeze")
def _reshape(a: Arguments, out: Shape) -> Rule | None:
    """Two dimensions that start at the same stride can be cut alike: into runs of elements."""
    if "dtype" in a:
        return None
    shape = a["self"]
    starts = {math.prod(out[:dim]): dim for dim, size in enumerate(out) if size > 1}
    source = tuple(
        starts.get(math.prod(shape[:dim])) if size > 1 else None for dim, size in enumerate(shape)
    )
    return Rule("reshape", (source,), tuple(d if d in source else None for d in range(len(out))))


@_describes("expand")
def _expand(a: Arguments, out: Shape) -> Rule:
    return Rule("expand", (_broadcast(a["self"], out, all_dims(out)),), all_dims(out))


@_describes("transpose permute t numpy_T mT")
def _permute(a: Arguments, out: Shape) -> Rule | None:
    order = list(range(len(out)))
    if "dims" in a:
        order = [dim % len(out) for dim in a["dims"]]
    elif "dim0" in a and out:
        order[a["dim0"]], order[a["dim1"]] = order[a["dim1"]], order[a["dim0"]]
    elif len(out) > 2:
        return None
    else:
        order.reverse()
    return Rule("view", (all_dims(out),), tuple(order))


@_describes("slice narrow")
def _slice(a: Arguments, out: Shape) -> Rule:
    takes_all = "end" in a and out == a["self"]  # as the first half of x[:, 0] may be traced
    labels = all_dims(out, but=[] if takes_all else [a["dim"]])
    return Rule("view", (labels,), labels)


@_describes("select")
def _select(a: Arguments, out: Shape) -> Rule:
    labels = all_dims(a["self"], but=[a["dim"]])
    return Rule("view", (labels,), tuple(label for label in labels if label is not None))


@_describes("cat cumsum")
def _along_one_dimension(a: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=[a["dim"]])
    return Rule("copy", (labels,) * len(a["operands"]), labels)


@_describes("stack")
def _stack(a: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=[a["dim"]])
    source = tuple(label for label in labels if label is not None)
    return Rule("copy", (source,) * len(a["operands"]), labels)


@_describes("pad constant_pad_nd")
def _pad(a: Arguments, out: Shape) -> Rule:
    labels = all_dims(out, but=range(-(len(a["pad"]) // 2), 0))
    return Rule("copy", (labels,), labels)
