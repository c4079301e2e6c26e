"""Finds the tensors among a call's arguments or results, and pairs them with another call's."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pystate._common.nested import (
    Children,
    Path,
    describe_path,
    is_cache,
    items_or_fields_of,
    tensors_with_fields,
    walk,
)
from pystate._instrument.copies import is_inexact
from pystate.kernels._unwrap import has_storage

T = TypeVar("T")


def leaves_of(value: Any) -> dict[Path, Tensor]:
    """The dense tensors with values in a nested structure, except those in a key-value cache."""
    return _with_values(tensors_with_fields(value))


def results_of(output: Any) -> dict[Path, Tensor]:
    """Like `leaves_of`, for the model's own output.

    That may also hold arrays and numbers, which become tensors, and objects such as a distribution.
    """

    def children_of(value: Any) -> Children | None:
        return None if is_cache(value) else items_or_attributes_of(value)

    tensors = []
    for path, leaf, _ in walk(output, children_of):
        if isinstance(leaf, Tensor):
            tensors.append((path, leaf))
        elif isinstance(leaf, (int, float, np.ndarray, np.number)):
            array = np.array(leaf)
            if array.dtype.kind in "iufc":
                tensors.append((path, torch.from_numpy(array)))
    return _with_values(tensors)


def unreadable_in(output: Any) -> list[str]:
    """Names the tensors in a model's output that `results_of` has to leave out."""
    return [
        describe_path("output", path)
        for path, tensor in tensors_with_fields(output)
        if not has_storage(tensor) and tensor.numel()
    ]


def items_or_attributes_of(value: Any) -> Children | None:
    """The items of a container, or the attributes of a plain object. None for anything else."""
    if (items := items_or_fields_of(value)) is not None:
        return items
    is_opaque = isinstance(value, (Tensor, Enum, ModuleType)) or callable(value)
    return None if is_opaque or not hasattr(value, "__dict__") else list(vars(value).items())


def _with_values(tensors: Iterable[tuple[Path, Tensor]]) -> dict[Path, Tensor]:
    return {path: tensor for path, tensor in tensors if has_storage(tensor)}


def pair_up(
    recorded: Mapping[Path, T], tensors: Mapping[Path, Tensor], tensor_of: Callable[[T], Tensor]
) -> dict[Path, Tensor]:
    """Maps each path of `recorded` to its partner among `tensors`, if it has one.

    The partner is the comparable tensor at the same path. If `tensors` lacks that path, it is the
    next comparable one that is still free. So a tuple can match a ModelOutput, and a keyword
    argument a positional one.
    """
    free = dict(tensors)
    pairs = {}
    for path, value in recorded.items():
        if path in free and are_comparable(tensor_of(value), free[path]):
            pairs[path] = free.pop(path)
    for path, value in recorded.items():
        if path in tensors:
            continue
        for other_path, tensor in free.items():
            if other_path not in recorded and are_comparable(tensor_of(value), tensor):
                pairs[path] = free.pop(other_path)
                break
    return {path: pairs[path] for path in recorded if path in pairs}


def are_comparable(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same shape, and hold the same kind of number.

    A mask of bools and one of floats may mean the same, but their values cannot be compared.
    """
    return (
        first.shape == second.shape
        and is_inexact(first) == is_inexact(second)
        and first.is_complex() == second.is_complex()
    )
