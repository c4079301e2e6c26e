"""Finds the tensors, the losses and the ways into backward among what a call returns."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from pystate._common.nested import Children, leaves
from pystate.monitor._live.containers import stored_children


def float_outputs(output: Any) -> list[Tensor]:
    if type(output) is Tensor:
        return [output] if is_inexact(output) else []
    return [leaf for _, leaf in _output_leaves(output) if is_inexact(leaf)]


def losses_in(output: Any) -> list[Tensor]:
    """What a model returns under the name "loss", and its scalars that can be differentiated."""
    return [
        leaf
        for path, leaf in _output_leaves(output)
        if is_inexact(leaf) and (path[-1:] == ("loss",) or (leaf.ndim == 0 and leaf.requires_grad))
    ]


def returned_losses(result: Any) -> list[Any]:
    """Those among what a step function returns."""
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    if isinstance(first, float) or (is_inexact(first) and (first is result or first.ndim == 0)):
        return [first]
    return losses_in(result)


def gradient_anchor(output: Tensor) -> Tensor | None:
    """The tensor to hook for an output's gradient. A view would lose it to an in-place change."""
    if not output.requires_grad or output.is_leaf:
        return None
    base = output._base
    return output if base is None or base.is_leaf else base


def seed_anchors(output: Any) -> list[Tensor]:
    """Where the gradient enters a module from outside."""
    anchors = map(gradient_anchor, float_outputs(output))
    return list(dict.fromkeys(anchor for anchor in anchors if anchor is not None))


def matching_anchors(output: Any, seeds: Mapping[int, Tensor | float]) -> dict[int, Tensor]:
    """The anchors that these seeds were kept for, by their numbers.

    A replay runs without DDP and the compiler, whose outputs need not be views where the model's
    own are. The seeds then belong to the outputs themselves.
    """

    def fitting(anchors: dict[int, Tensor]) -> int:
        return sum(n in anchors and anchors[n].shape == getattr(x, "shape", None) for n, x in pairs)

    pairs = seeds.items()
    outputs = [x for x in float_outputs(output) if gradient_anchor(x) is not None]
    return max(dict(enumerate(seed_anchors(output))), dict(enumerate(outputs)), key=fitting)


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _output_leaves(output: Any) -> Iterator[tuple[Any, Any]]:
    """A dataclass is opened only if it is the whole output. One further in may be a cache."""

    def children_of(value: Any) -> Children | None:
        is_open = value is output or issubclass(type(value), (list, tuple, Mapping))
        return stored_children(value, attributes=False) if is_open else None

    return leaves(output, children_of=children_of)
