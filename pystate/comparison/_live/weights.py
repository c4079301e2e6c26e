"""Compares two models' parameters and buffers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from pystate._common.model_index import owner_of, qualified
from pystate._common.wrappers import unwrapped
from pystate.comparison._live.sides import Side
from pystate.comparison._plot import Point
from pystate.comparison._result import Divergence
from pystate.comparison._rounding import coarsest_eps, describe_error, is_beyond_a_cast
from pystate.kernels._backend import difference_of
from pystate.kernels._unwrap import NoValues, dense_values


@dataclass
class WeightFindings:
    divergences: list[Divergence] = field(default_factory=list)
    owners: set[str] = field(default_factory=set)
    """The candidate's modules that hold a weight that differs, also if it is tied to another."""
    transposed: list[str] = field(default_factory=list)
    """These are equal, but modules of two classes hold them in two layouts."""
    misshapen: list[str] = field(default_factory=list)
    """A sentence for each weight whose shape differs."""
    points: list[Point] = field(default_factory=list)


def weights_of(side: Side) -> dict[str, Tensor]:
    return {
        qualified(name, key): tensor
        for module, name in side.names.items()
        for key, tensor in (
            *unwrapped(module)._parameters.items(),
            *unwrapped(module)._buffers.items(),
        )
        if tensor is not None
    }


def compare_weights(
    reference: Side, candidate: Side, rename: Callable[[str], str], tolerance: float | None
) -> WeightFindings:
    found, ours = WeightFindings(), weights_of(candidate)
    classes = [
        {n: type(unwrapped(x)) for x, n in one.names.items()} for one in (reference, candidate)
    ]
    verdicts: dict[tuple[int, int], bool] = {}
    for their_name, theirs in weights_of(reference).items():
        if (own := ours.get(name := rename(their_name))) is None or own is theirs:
            continue
        if (key := (id(theirs), id(own))) not in verdicts:
            is_ported = classes[0][owner_of(their_name)] is not classes[1][owner_of(name)]
            pair = _values(theirs, their_name, "reference"), _values(own, name, "candidate")
            verdicts[key] = _compare(name, *pair, is_ported, tolerance, found)
        if verdicts[key]:
            found.owners.add(owner_of(name))
    return found


def _compare(
    name: str,
    theirs: Tensor,
    own: Tensor,
    is_ported: bool,
    tolerance: float | None,
    found: WeightFindings,
) -> bool:
    """Returns whether they differ."""
    eps = coarsest_eps(theirs, own)

    def judge(other: Tensor) -> tuple[float, bool]:
        if other.shape != own.shape or other.is_complex() != own.is_complex():
            return math.inf, True
        result = difference_of(other, own)
        is_beyond = (
            is_beyond_a_cast(result, eps)
            if tolerance is None
            else result.relative > tolerance * eps
        )
        return result.relative, is_beyond

    relative, differs = judge(theirs)
    is_transposed = differs and theirs.ndim == 2 and not judge(theirs.T)[1]
    if is_transposed and is_ported:
        found.transposed.append(name)
        return False
    found.points.append(Point(name, "weight", relative / eps, differs))
    if differs:
        message = f"{name} differs {describe_error(relative, eps)}."
        if theirs.shape != own.shape:
            message = f"{name} is {list(own.shape)}, but the reference's is {list(theirs.shape)}."
            found.misshapen.append(message)
        details = ("It is the transpose of the reference's.",) if is_transposed else ()
        facts = owner_of(name), "weight", relative / eps, relative, message
        found.divergences.append(Divergence(*facts, details=details))
    return differs


def _values(tensor: Tensor, name: str, side: str) -> Tensor:
    try:
        values = dense_values(tensor)
    except NoValues as error:
        raise ValueError(f"compare: {name} of the {side} {error}") from None
    is_quantised = hasattr(type(values), "__tensor_flatten__")
    return values.dequantize() if is_quantised else values
