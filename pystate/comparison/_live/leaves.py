"""The tensors among a call's arguments or results, and which of two calls' belong together."""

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
    is_cache,
    items_or_fields_of,
    tensors_with_fields,
    walk,
)
from pystate.kernels._unwrap import has_memory
from pystate.monitor._live.outputs import is_inexact

T = TypeVar("T")


def leaves_of(value: Any) -> dict[Path, Tensor]:
    """The dense ones that hold values. A cache of keys and values is not opened."""
    return _with_values(tensors_with_fields(value))


def results_of(output: Any) -> dict[Path, Tensor]:
    """A whole model may also return arrays, numbers, and objects such as a distribution."""

    def children_of(value: Any) -> Children | None:
        return None if is_cache(value) else items_or_attributes_of(value)

    found = []
    for path, leaf, _ in walk(output, children_of):
        if isinstance(leaf, Tensor):
            found.append((path, leaf))
        elif isinstance(leaf, (int, float, np.ndarray, np.number)):
            array = np.array(leaf)
            found += [(path, torch.from_numpy(array))] if array.dtype.kind in "iufc" else []
    return _with_values(found)


def items_or_attributes_of(value: Any) -> Children | None:
    if (items := items_or_fields_of(value)) is not None:
        return items
    is_closed = isinstance(value, (Tensor, Enum, ModuleType)) or callable(value)
    return None if is_closed or not hasattr(value, "__dict__") else list(vars(value).items())


def _with_values(tensors: Iterable[tuple[Path, Tensor]]) -> dict[Path, Tensor]:
    return {
        path: one
        for path, one in tensors
        if one.layout is torch.strided and not (one.is_nested or one.is_meta or one.is_quantized)
        if has_memory(one) or (type(one) is Tensor and one.device.type not in ("cpu", "cuda"))
    }


def pair_up(
    ours: Mapping[Path, T], theirs: Mapping[Path, Tensor], tensor_of: Callable[[T], Tensor]
) -> dict[Path, Tensor]:
    """By the paths of `ours`. What has no partner at its path gets the next free one that fits.

    So a tuple can stand for a ModelOutput, and a keyword for a position.
    """
    free = dict(theirs)
    pairs = {p: free.pop(p) for p, x in ours.items() if p in free and fits(tensor_of(x), free[p])}
    for path, one in ours.items():
        if path not in pairs and path not in theirs:
            others = (p for p, x in free.items() if p not in ours and fits(tensor_of(one), x))
            if (other := next(others, None)) is not None:
                pairs[path] = free.pop(other)
    return {path: pairs[path] for path in ours if path in pairs}


def fits(one: Tensor, other: Tensor) -> bool:
    """A mask of bools and one of floats say the same thing in ways that cannot be compared."""
    kinds = [(is_inexact(x), x.is_complex()) for x in (one, other)]
    return one.shape == other.shape and kinds[0] == kinds[1]
