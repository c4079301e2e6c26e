"""The ways to cut one operation, and which of them the settings allow."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import (
    PARTIAL,
    WHOLE,
    Layout,
    Mesh,
    Port,
    axes_of,
    devices_along,
    local_shape,
    pieces,
)
from pystate.parallel._rules import Labels, Rule
from pystate.parallel._settings import SearchSettings

Choice = tuple[int, ...]
"""For each axis of the mesh: the label that it cuts, or WHOLE. A fork may also have PARTIAL,
for a whole tensor whose users' partial gradients it adds up."""


class Strategy(NamedTuple):
    inputs: tuple[Port, ...]
    output: Port


def strategy_of(op: Op, choice: Choice) -> Strategy:
    if op.rule is None:
        return Strategy((Port(choice, choice),) * len(op.inputs), Port(choice, choice))
    return _strategy(op.rule, choice)


def label_sizes(op: Op) -> dict[int, int]:
    """What the number of cuts of each label must divide."""
    sizes: dict[int, int] = {}
    if op.rule is not None:
        for labels, one in zip((*op.rule.inputs, op.rule.output), (*op.inputs, op), strict=True):
            for label, size in zip(labels, one.shape or (), strict=True):
                if label is not None:
                    sizes[label] = math.gcd(sizes.get(label, 0), size)
    return sizes


def is_even(choice: Choice, sizes: dict[int, int], mesh: Mesh) -> bool:
    labels = {label for label in choice if label >= 0}
    return all(sizes.get(x, 1) % devices_along(axes_of(choice, x), mesh) == 0 for x in labels)


def candidates(op: Op, mesh: Mesh, settings: SearchSettings) -> tuple[Choice, ...]:
    """The first runs it whole, which is always allowed, so that every model has a plan."""
    whole = (WHOLE,) * len(mesh)
    if op.stays_whole or math.prod(mesh) == 1:
        return (whole,)
    sizes = label_sizes(op)
    entries = [WHOLE, *sorted(sizes), *[PARTIAL] * (op.role == "fork" and op.has_gradient)]
    found = [x for x in itertools.product(entries, repeat=len(mesh)) if is_even(x, sizes, mesh)]
    if op.role == "call" and settings.fully_use_devices:
        found = [x for x in found if x == whole or WHOLE not in x]
    if settings.tensor_slice_align_enable and op.rule and op.rule.family == "matmul":
        size = settings.tensor_slice_align_size
        found = [x for x in found if x == whole or _is_aligned(op, x, mesh, size)]
    return tuple(found)


def even_sample(cheapest_first: list[Choice], epsilon: float) -> tuple[Choice, ...]:
    """Not the cheapest few: a candidate that is dear in itself may save a conversion."""
    count = math.ceil(min(1 / epsilon, len(cheapest_first)))
    return tuple(cheapest_first[:: len(cheapest_first) // count][:count])


def is_elementwise(op: Op) -> bool:
    """A function of one tensor, such as an activation or a cast."""
    if op.stays_whole or op.rule is None or len(op.inputs) != 1:
        return False
    return op.rule.family in ("pointwise", "softmax", "dropout")


def data_parallel_choices(graph: OpGraph, mesh: Mesh) -> dict[Op, Choice]:
    """Cuts whatever carries the inputs' first dimension, over as many devices as divide it.

    Forks are left out, for the search to settle.
    """
    batch_dims = {op: 0 for op in graph.ops if op.role == "input" and op.shape}
    batch = next((op.shape[0] for op in batch_dims if op.shape), 1)
    uses = [
        x for x in itertools.product((0, WHOLE), repeat=len(mesh)) if batch % pieces(x, mesh) == 0
    ]
    used = max(uses, key=lambda x: pieces(x, mesh))
    choices = {}
    for op in graph.ops:
        label = _follow_batch(op, batch_dims)
        choice = whole = (WHOLE,) * len(mesh)
        if label is not None and not op.stays_whole and math.prod(mesh) > 1:
            choice = tuple(WHOLE if entry == WHOLE else label for entry in used)
        if op.role != "fork":
            choices[op] = choice if is_even(choice, label_sizes(op), mesh) else whole
    return choices


def _follow_batch(op: Op, batch_dims: dict[Op, int]) -> int | None:
    """The label of the batch in this operation. Notes where it is in the result."""
    for number, one in enumerate(op.inputs):
        if one not in batch_dims:
            continue
        dim = batch_dims[one]
        if op.rule is None:
            if not op.shape or not one.shape or op.shape[dim : dim + 1] == one.shape[dim : dim + 1]:
                batch_dims.setdefault(op, dim)
        elif dim < len(labels := op.rule.inputs[number]) and labels[dim] is not None:
            if labels[dim] in op.rule.output:
                batch_dims[op] = op.rule.output.index(labels[dim])
            return labels[dim]
    return None


@lru_cache(maxsize=1 << 15)
def _strategy(rule: Rule, choice: Choice) -> Strategy:
    def place(labels: Labels, otherwise: int) -> Layout:
        return tuple(x if x < 0 else labels.index(x) if x in labels else otherwise for x in choice)

    if rule.family == "fork":
        port = Port(tuple(max(entry, WHOLE) for entry in choice), choice)
        return Strategy((port,), port)
    output = Port(place(rule.output, PARTIAL), place(rule.output, WHOLE))
    # Where the work is cut and an input is not, each device finds a part of its gradient.
    inputs = [Port(place(labels, WHOLE), place(labels, PARTIAL)) for labels in rule.inputs]
    if rule.addend is not None and rule.addend < len(inputs):
        value, gradient = map(list, inputs[rule.addend])
        for axis in axes_of(output.value, PARTIAL):
            value[axis], gradient[axis] = PARTIAL, WHOLE
        inputs[rule.addend] = Port(tuple(value), tuple(gradient))
    return Strategy(tuple(inputs), output)


def _is_aligned(op: Op, choice: Choice, mesh: Mesh, size: int) -> bool:
    assert op.rule is not None
    strategy = strategy_of(op, choice)
    factors = [
        (one.shape, port.value)
        for number, (one, port) in enumerate(zip(op.inputs, strategy.inputs, strict=True))
        if number != op.rule.addend
    ]
    # `linear` stores its weight transposed, so a cut of its columns shows only in the result.
    if len(op.shape or ()) - 1 in strategy.output.value:
        factors.append((op.shape, strategy.output.value))
    return all(local_shape(shape or (), layout, mesh)[-1] % size == 0 for shape, layout in factors)
