"""Remembers, for each non-finite element in memory, where it came from."""

import weakref
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from pystate._common.distributed import local
from pystate._common.tracing import OpLocation
from pystate.kernels import scan
from pystate.kernels._unwrap import has_memory


class OriginKind(IntEnum):
    """A lower one explains more."""

    FAULT = 0  # an operation made it, or it was in the data
    OUTSIDE = 1  # it came in as the gradient of the model's output
    REMOTE = 2  # it came from another rank
    INTENDED_INF = 3  # an inf that the author wrote down


@dataclass(eq=False)
class Origin:
    number: int
    origin_kind: OriginKind
    site: OpLocation | None = None  # None for bad input; for a written inf, where it was last seen
    source: str | None = None  # the input that held it
    untouched: bool = False  # a written inf, still as it was in the batch or a weight
    kind: str | None = None
    inner_op: str | None = None  # what really ran, where that is not site.op
    operands: list[str] = field(default_factory=list)
    result: str | None = None
    rows: list[int] | None = None
    advice: str | None = None  # what was measured of its cause, and what to do
    is_masked: bool = False  # Its elements were later multiplied by a mask's 0.
    is_unused: bool = False  # In backward they were multiplied by a gradient of 0.
    trail: list[str] = field(default_factory=list)  # the modules that it then passed through


def by_priority(origin: Origin) -> tuple[int, int]:
    """The one that explains most comes first, and of equals the earliest."""
    return origin.origin_kind, origin.number


class ShadowMemory:
    """By storage, so that views, in-place writes and saved tensors all agree.

    An entry is read only where the element is not finite, so a finite write need not clear it.
    """

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        # One number for a whole storage, or one for each element; -1 where it is unknown.
        self._numbers: weakref.WeakKeyDictionary[Any, int | Tensor] = weakref.WeakKeyDictionary()

    def new_origin(self, origin_kind: OriginKind, **facts: Any) -> Origin:
        self.origins.append(Origin(len(self.origins), origin_kind, **facts))
        return self.origins[-1]

    def read(self, values: Tensor) -> Tensor:
        entry = self._numbers.get(values.untyped_storage(), -1)
        if isinstance(entry, Tensor) and len(entry) == _capacity(values):
            return entry.as_strided(values.shape, values.stride(), values.storage_offset())
        number = entry if isinstance(entry, int) else int(entry.max())
        return torch.tensor(number, dtype=torch.int32, device=values.device).expand(values.shape)

    def write(self, values: Tensor, parts: list[tuple[Origin, Tensor]]) -> None:
        """Give each origin the elements under its mask."""
        storage = values.untyped_storage()
        whole = values.numel() == _capacity(values) and 0 not in values.stride()
        if len(parts) == 1 and whole and (parts[0][1] | ~not_finite(values)).all():
            self._numbers[storage] = parts[0][0].number
            return
        entry = self._numbers.get(storage, -1)
        if not isinstance(entry, Tensor) or len(entry) != _capacity(values):
            number = entry if isinstance(entry, int) else -1
            entry = torch.full([_capacity(values)], number, dtype=torch.int32, device=values.device)
            self._numbers[storage] = entry
        # Through indices, because an expanded tensor cannot be written to.
        for origin, mask in parts:
            strides = torch.tensor(values.stride(), dtype=torch.int64, device=values.device)
            entry[(mask.nonzero() * strides).sum(1) + values.storage_offset()] = origin.number


def values_of(value: Any) -> Tensor | None:
    """The strided tensor that holds its floating-point elements, if there is one."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    if value.is_nested or value.is_meta:
        return None
    value = local(value)
    value = value._values() if value.is_sparse else value
    plain = type(value) is Tensor and value.layout == torch.strided
    on_kernels = value.is_cpu or value.is_cuda
    return value if plain and (not on_kernels or has_memory(value)) else None


def nonfinite_values(value: Any) -> Tensor | None:
    values = values_of(value)
    return None if values is None or scan(values).finite else values


def not_finite(values: Tensor) -> Tensor:
    return ~widened(values).isfinite()


def widened(values: Tensor) -> Tensor:
    """Few operations take fp8."""
    return values.float() if values.element_size() == 1 else values


def _capacity(values: Tensor) -> int:
    return values.untyped_storage().nbytes() // values.element_size()
