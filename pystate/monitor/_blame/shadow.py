"""Shadow memory, which records the origin of each non-finite element of each tensor storage."""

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
    """How a non-finite value arose. If several origins apply, the lowest kind is blamed."""

    FAULT = 0  # An operation produced the value, or it was in the data.
    OUTSIDE = 1  # It came from code that is not replayed, such as the gradient of an output.
    REMOTE = 2  # It came from another rank.
    INTENDED_INF = 3  # It is an inf that the user's code wrote on purpose, as in a mask.


@dataclass(eq=False)
class Origin:
    """The place where some non-finite elements originated, and what is known about them."""

    number: int  # the index in `ShadowMemory.origins`
    origin_kind: OriginKind
    site: OpLocation | None = None  # None for bad input; for an intended inf, where last seen
    source: str | None = None  # the name of the input that held the elements
    is_unchanged_input: bool = False  # an intended inf that is still as in the batch or a weight
    kind: str | None = None  # a label from `diagnosis`
    inner_op: str | None = None  # the operation that really ran, if it differs from `site.op`
    operands: list[str] = field(default_factory=list)
    result: str | None = None
    rows: list[int] | None = None  # the affected rows of the batch
    advice: str | None = None  # the measured cause, and what to do
    is_masked: bool = False  # The elements were later multiplied by a mask's 0.
    is_unused: bool = False  # In backward, the elements were multiplied by a gradient of 0.
    trail: list[str] = field(default_factory=list)  # the modules that the elements passed through


def by_priority(origin: Origin) -> tuple[int, int]:
    """Return a sort key that puts the origin to blame first: by kind, and then the earliest."""
    return origin.origin_kind, origin.number


class ShadowMemory:
    """Maps each non-finite element to the number of its origin.

    It is keyed by storage, so that views, in-place writes and saved tensors all agree. An entry is
    read only where the element is non-finite, so a finite write need not clear it.
    """

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        # A storage has one origin number, or one for each element. -1 means unknown.
        self._numbers: weakref.WeakKeyDictionary[Any, int | Tensor] = weakref.WeakKeyDictionary()

    def new_origin(self, origin_kind: OriginKind, **fields: Any) -> Origin:
        self.origins.append(Origin(len(self.origins), origin_kind, **fields))
        return self.origins[-1]

    def read(self, values: Tensor) -> Tensor:
        """Return the origin number of each element of `values`, in a tensor of the same shape."""
        entry = self._numbers.get(values.untyped_storage(), -1)
        if isinstance(entry, Tensor) and len(entry) == _capacity(values):
            return entry.as_strided(values.shape, values.stride(), values.storage_offset())
        number = entry if isinstance(entry, int) else int(entry.max())
        return torch.tensor(number, dtype=torch.int32, device=values.device).expand(values.shape)

    def write(self, values: Tensor, parts: list[tuple[Origin, Tensor]]) -> None:
        """Assign to each origin in `parts` the elements of `values` under its mask."""
        storage = values.untyped_storage()
        fills_storage = values.numel() == _capacity(values) and 0 not in values.stride()
        if len(parts) == 1 and fills_storage and (parts[0][1] | ~not_finite(values)).all():
            self._numbers[storage] = parts[0][0].number
            return
        entry = self._numbers.get(storage, -1)
        if not isinstance(entry, Tensor) or len(entry) != _capacity(values):
            number = entry if isinstance(entry, int) else -1
            entry = torch.full([_capacity(values)], number, dtype=torch.int32, device=values.device)
            self._numbers[storage] = entry
        # This writes through flat indices, because an expanded view cannot be written to.
        for origin, mask in parts:
            strides = torch.tensor(values.stride(), dtype=torch.int64, device=values.device)
            entry[(mask.nonzero() * strides).sum(1) + values.storage_offset()] = origin.number


def values_of(value: Any) -> Tensor | None:
    """Return the plain strided tensor that holds the floating-point elements of `value`, if any."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return None
    if value.is_nested or value.is_meta:
        return None
    value = local(value)
    value = value._values() if value.is_sparse else value
    is_plain = type(value) is Tensor and value.layout == torch.strided
    uses_native_kernels = value.is_cpu or value.is_cuda
    return value if is_plain and (not uses_native_kernels or has_memory(value)) else None


def nonfinite_values(value: Any) -> Tensor | None:
    """Return `values_of(value)` if it has a non-finite element, and otherwise None."""
    values = values_of(value)
    return None if values is None or scan(values).finite else values


def not_finite(values: Tensor) -> Tensor:
    return ~widened(values).isfinite()


def widened(values: Tensor) -> Tensor:
    """Convert fp8 to fp32, because few operations support fp8. Other dtypes are unchanged."""
    return values.float() if values.element_size() == 1 else values


def _capacity(values: Tensor) -> int:
    return values.untyped_storage().nbytes() // values.element_size()
