"""Lists the ways to shard one operation, and derives the layouts that each way needs."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import (
    PARTIAL,
    REPLICATED,
    Layout,
    Mesh,
    Port,
    axes_of,
    devices_along,
    local_shape,
    total_shards,
)
from pystate.parallel._rules import Labels, Rule
from pystate.parallel._settings import SearchSettings

Choice = tuple[int, ...]
"""For each mesh axis: the label of the operation's rule that the axis shards, or REPLICATED.

A fork may also have PARTIAL: its tensor is replicated, and it sums its users' partial gradients.
"""


class Strategy(NamedTuple):
    """The layouts in which an operation takes its inputs and gives its output."""

    inputs: tuple[Port, ...]
    output: Port


def strategy_of(op: Op, choice: Choice) -> Strategy:
    if op.rule is None:
        return Strategy((Port(choice, choice),) * len(op.inputs), Port(choice, choice))
    return _strategy(op.rule, choice)


def label_sizes(op: Op) -> dict[int, int]:
    """For each label, the size that its shard count must divide."""
    sizes: dict[int, int] = {}
    if op.rule is not None:
        for labels, tensor in zip((*op.rule.inputs, op.rule.output), (*op.inputs, op), strict=True):
            for label, size in zip(labels, tensor.shape or (), strict=True):
                if label is not None:
                    sizes[label] = math.gcd(sizes.get(label, 0), size)
    return sizes


def is_even(choice: Choice, sizes: dict[int, int], mesh: Mesh) -> bool:
    """Whether `choice` splits every dimension into equal shards."""
    labels = {label for label in choice if label >= 0}
    return all(
        sizes.get(label, 1) % devices_along(axes_of(choice, label), mesh) == 0 for label in labels
    )


def candidates(op: Op, mesh: Mesh, settings: SearchSettings) -> tuple[Choice, ...]:
    """The choices that the settings allow for `op`.

    The first is full replication, which is always allowed so that every model has a plan.
    """
    replicated = (REPLICATED,) * len(mesh)
    if op.always_replicated or math.prod(mesh) == 1:
        return (replicated,)
    sizes = label_sizes(op)
    entries = [REPLICATED, *sorted(sizes)]
    if op.role == "fork" and op.has_gradient:
        entries.append(PARTIAL)
    combinations = itertools.product(entries, repeat=len(mesh))
    choices = [choice for choice in combinations if is_even(choice, sizes, mesh)]
    if op.role == "call" and settings.fully_use_devices:
        choices = [choice for choice in choices if choice == replicated or REPLICATED not in choice]
    if settings.tensor_slice_align_enable and op.rule and op.rule.family == "matmul":
        size = settings.tensor_slice_align_size
        choices = [
            choice
            for choice in choices
            if choice == replicated or _is_aligned(op, choice, mesh, size)
        ]
    return tuple(choices)


def even_sample(cheapest_first: list[Choice], epsilon: float) -> tuple[Choice, ...]:
    """Pick `ceil(1 / epsilon)` candidates, evenly spaced by cost.

    The cheapest few would not do, because an expensive candidate may save a conversion.
    """
    count = math.ceil(min(1 / epsilon, len(cheapest_first)))
    return tuple(cheapest_first[:: len(cheapest_first) // count][:count])


def is_elementwise(op: Op) -> bool:
    """Whether `op` is a shardable function of one tensor, such as an activation or a cast."""
    if op.always_replicated or op.rule is None or len(op.inputs) != 1:
        return False
    return op.rule.family in ("pointwise", "softmax", "dropout")


def data_parallel_choices(graph: OpGraph, mesh: Mesh) -> dict[Op, Choice]:
    """Shard the batch dimension of every operation, over as many devices as divide the batch.

    The batch is the inputs' first dimension. Forks are left out, for the search to decide.
    """
    batch_dims = {op: 0 for op in graph.ops if op.role == "input" and op.shape}
    batch = next((op.shape[0] for op in batch_dims if op.shape), 1)
    even_layouts = [
        layout
        for layout in itertools.product((0, REPLICATED), repeat=len(mesh))
        if batch % total_shards(layout, mesh) == 0
    ]
    batch_layout = max(even_layouts, key=lambda layout: total_shards(layout, mesh))
    replicated = (REPLICATED,) * len(mesh)
    choices = {}
    for op in graph.ops:
        label = _follow_batch(op, batch_dims)
        choice = replicated
        if label is not None and not op.always_replicated and math.prod(mesh) > 1:
            choice = tuple(REPLICATED if entry == REPLICATED else label for entry in batch_layout)
        if op.role != "fork":
            choices[op] = choice if is_even(choice, label_sizes(op), mesh) else replicated
    return choices


def _follow_batch(op: Op, batch_dims: dict[Op, int]) -> int | None:
    """Return the batch's label in `op`, and add the result's batch dimension to `batch_dims`."""
    for number, source in enumerate(op.inputs):
        if source not in batch_dims:
            continue
        dim = batch_dims[source]
        if op.rule is None:
            if (
                not op.shape
                or not source.shape
                or op.shape[dim : dim + 1] == source.shape[dim : dim + 1]
            ):
                batch_dims.setdefault(op, dim)
            continue
        labels = op.rule.inputs[number]
        if dim < len(labels) and labels[dim] is not None:
            if labels[dim] in op.rule.output:
                batch_dims[op] = op.rule.output.index(labels[dim])
            return labels[dim]
    return None


@lru_cache(maxsize=1 << 15)
def _strategy(rule: Rule, choice: Choice) -> Strategy:
    def place(labels: Labels, otherwise: int) -> Layout:
        """The layout of a tensor with these labels. An axis that shards none gets `otherwise`."""
        layout = []
        for entry in choice:
            if entry < 0:
                layout.append(entry)
            elif entry in labels:
                layout.append(labels.index(entry))
            else:
                layout.append(otherwise)
        return tuple(layout)

    if rule.family == "fork":
        port = Port(tuple(max(entry, REPLICATED) for entry in choice), choice)
        return Strategy((port,), port)
    output = Port(place(rule.output, PARTIAL), place(rule.output, REPLICATED))
    # Where the work is sharded but an input is replicated, that input's gradient is a partial sum.
    inputs = [Port(place(labels, REPLICATED), place(labels, PARTIAL)) for labels in rule.inputs]
    if rule.addend is not None and rule.addend < len(inputs):
        value, gradient = map(list, inputs[rule.addend])
        for axis in axes_of(output.value, PARTIAL):
            value[axis], gradient[axis] = PARTIAL, REPLICATED
        inputs[rule.addend] = Port(tuple(value), tuple(gradient))
    return Strategy(tuple(inputs), output)


def _is_aligned(op: Op, choice: Choice, mesh: Mesh, size: int) -> bool:
    """Whether the last dimension of each factor's shard is a multiple of `size`."""
    assert op.rule is not None
    strategy = strategy_of(op, choice)
    factors = [
        (source.shape, port.value)
        for number, (source, port) in enumerate(zip(op.inputs, strategy.inputs, strict=True))
        if number != op.rule.addend
    ]
    # `linear` stores its weight transposed, so sharded output features show only in the result.
    last_dim = len(op.shape or ()) - 1
    if last_dim in strategy.output.value:
        factors.append((op.shape, strategy.output.value))
    return all(local_shape(shape or (), layout, mesh)[-1] % size == 0 for shape, layout in factors)
