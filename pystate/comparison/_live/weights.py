"""Compares two models' parameters and buffers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from pystate._common.model_index import owner_of, qualified
from pystate._common.wrappers import unwrapped
from pystate.comparison._live.compared_model import ComparedModel
from pystate.comparison._plot import Point
from pystate.comparison._result import Divergence
from pystate.comparison._rounding import coarsest_eps, describe_error, is_beyond_a_cast
from pystate.kernels._backend import difference_of
from pystate.kernels._unwrap import NoValues, dense_values


@dataclass
class WeightFindings:
    """The result of `compare_weights`. All names are the candidate's."""

    divergences: list[Divergence] = field(default_factory=list)
    owners: set[str] = field(default_factory=set)
    """The modules that hold a weight that differs, including all that share a tied one."""
    transposed: list[str] = field(default_factory=list)
    """The weights that are equal, but that a module of another class stores transposed."""
    shape_mismatches: list[str] = field(default_factory=list)
    """A sentence for each weight whose shape differs."""
    points: list[Point] = field(default_factory=list)


def weights_of(model: ComparedModel) -> dict[str, Tensor]:
    """The parameters and buffers by name. A tied one appears under each of its names."""
    return {
        qualified(name, key): tensor
        for module, name in model.names.items()
        for key, tensor in (
            *unwrapped(module)._parameters.items(),
            *unwrapped(module)._buffers.items(),
        )
        if tensor is not None
    }


def compare_weights(
    reference: ComparedModel,
    candidate: ComparedModel,
    rename: Callable[[str], str],
    tolerance: float | None,
) -> WeightFindings:
    findings = WeightFindings()
    candidate_weights = weights_of(candidate)
    reference_classes, candidate_classes = _classes_of(reference), _classes_of(candidate)
    differs: dict[tuple[int, int], bool] = {}  # The keys are ids, so tied weights count once.
    for reference_name, expected in weights_of(reference).items():
        name = rename(reference_name)
        actual = candidate_weights.get(name)
        if actual is None or actual is expected:
            continue
        key = id(expected), id(actual)
        if key not in differs:
            reference_class = reference_classes[owner_of(reference_name)]
            has_other_class = reference_class is not candidate_classes[owner_of(name)]
            differs[key] = _compare_weight(
                name,
                _values_of(expected, reference_name, "reference"),
                _values_of(actual, name, "candidate"),
                has_other_class,
                tolerance,
                findings,
            )
        if differs[key]:
            findings.owners.add(owner_of(name))
    return findings


def _classes_of(model: ComparedModel) -> dict[str, type]:
    return {name: type(unwrapped(module)) for module, name in model.names.items()}


def _compare_weight(
    name: str,
    expected: Tensor,
    actual: Tensor,
    has_other_class: bool,
    tolerance: float | None,
    findings: WeightFindings,
) -> bool:
    """Adds one pair of weights to `findings`, and returns whether they differ."""
    eps = coarsest_eps(expected, actual)

    def measure_against(reference: Tensor) -> tuple[float, bool]:
        """Returns the relative error, and whether it is too large."""
        if reference.shape != actual.shape or reference.is_complex() != actual.is_complex():
            return math.inf, True
        difference = difference_of(reference, actual)
        if tolerance is None:
            return difference.relative, is_beyond_a_cast(difference, eps)
        return difference.relative, difference.relative > tolerance * eps

    relative, differs = measure_against(expected)
    is_transposed = differs and expected.ndim == 2 and not measure_against(expected.T)[1]
    if is_transposed and has_other_class:
        findings.transposed.append(name)
        return False
    findings.points.append(Point(name, "weight", relative / eps, differs))
    if not differs:
        return False
    if expected.shape == actual.shape:
        message = f"{name} differs {describe_error(relative, eps)}."
    else:
        message = f"{name} is {list(actual.shape)}, but the reference's is {list(expected.shape)}."
        findings.shape_mismatches.append(message)
    details = ("It is the transpose of the reference's.",) if is_transposed else ()
    findings.divergences.append(
        Divergence(owner_of(name), "weight", relative / eps, relative, message, details=details)
    )
    return True


def _values_of(tensor: Tensor, name: str, role: str) -> Tensor:
    try:
        values = dense_values(tensor)
    except NoValues as error:
        raise ValueError(f"compare: {name} of the {role} {error}") from None
    is_quantized = hasattr(type(values), "__tensor_flatten__")
    return values.dequantize() if is_quantized else values
