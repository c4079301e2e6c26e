"""Shadow memory, which records the origin of each non-finite element of each tensor storage."""

import weakref
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from pystate._common.tracing import OpLocation
from pystate.kernels import scan
from pystate.monitor._blame.values import Mask, distinct, not_finite, split

_DTYPES = torch.int8, torch.int16, torch.int32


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
    has_reached_loss: bool = False
    has_reached_gradient: bool = False


OriginMasks = list[tuple[Origin, Mask]]  # each origin, with its elements


def by_priority(origin: Origin) -> tuple[int, int]:
    """Return a sort key that puts the origin to blame first: by kind, and then the earliest."""
    return origin.origin_kind, origin.number


@dataclass
class _Mixture:
    """The entry of a storage whose elements have different origins."""

    numbers: Tensor  # one for each element, in the narrowest dtype that holds them; -1 is unknown
    origins: set[Origin]


class ShadowMemory:
    """Maps each non-finite element to its origin.

    It is keyed by storage, so that views, in-place writes and saved tensors all agree. An entry is
    read only where the element is non-finite, so a finite write need not clear it. A storage has a
    single origin, which takes no memory, unless its elements need several.
    """

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        self._entries: weakref.WeakKeyDictionary[Any, Origin | _Mixture]
        self._entries = weakref.WeakKeyDictionary()

    def new_origin(self, origin_kind: OriginKind, **fields: Any) -> Origin:
        self.origins.append(Origin(len(self.origins), origin_kind, **fields))
        return self.origins[-1]

    def possible_origins(self, tensor: Tensor) -> set[Origin]:
        """Return the origins that the tensor's storage has been given, without reading it."""
        entry = self._entries.get(tensor.untyped_storage())
        return entry.origins if isinstance(entry, _Mixture) else {entry} if entry else set()

    def read(self, tensor: Tensor, values: Tensor) -> tuple[OriginMasks, Mask]:
        """Split the non-finite elements of `values` by origin, and return those without one too.

        `values` is the content of `tensor`, either now or before an in-place write.
        """
        entry = self._entries.get(tensor.untyped_storage())
        if entry is None:
            return [], True
        if isinstance(entry, Origin):
            return [(entry, True)], False
        if len(entry.numbers) != _capacity(tensor):  # The storage is viewed as another dtype.
            return [(max(entry.origins, key=lambda origin: origin.number), True)], False
        numbers = _over(entry.numbers, tensor)
        masks: OriginMasks = []
        unknown: Mask = not_finite(values)
        for origin in sorted(entry.origins, key=lambda origin: origin.number):
            mask, unknown = split(values, unknown, (numbers == origin.number).expand(values.shape))
            if mask is not False:
                masks.append((origin, mask))
            if unknown is False:
                return ([(origin, True)] if len(masks) == 1 else masks), False
        return masks, unknown if masks else True

    def write(self, tensor: Tensor, masks: OriginMasks, is_pending: bool = False) -> None:
        """Assign to each origin the elements of `tensor` under its mask.

        With `is_pending`, the tensor is still being written to, so its storage cannot be read.
        """
        storage = tensor.untyped_storage()
        entry = self._entries.get(storage)
        if len(masks) == 1 and masks[0][1] is True:
            origin = masks[0][0]
            if entry is origin or _holds_all_nonfinite(distinct(tensor), is_pending):
                self._entries[storage] = origin
                return
        dtype = next(kind for kind in _DTYPES if torch.iinfo(kind).max >= len(self.origins))
        if not isinstance(entry, _Mixture) or len(entry.numbers) != _capacity(tensor):
            old = {entry} if isinstance(entry, Origin) else set()
            number = entry.number if isinstance(entry, Origin) else -1
            numbers = torch.full([_capacity(tensor)], number, dtype=dtype, device=tensor.device)
            entry = self._entries[storage] = _Mixture(numbers, old)
        entry.numbers = entry.numbers.to(dtype)
        numbers = _over(entry.numbers, tensor)
        for origin, mask in masks:
            entry.origins.add(origin)
            if isinstance(mask, Tensor):
                numbers.masked_fill_(mask[tuple(map(slice, numbers.shape))], origin.number)
            else:
                numbers.fill_(origin.number)


def _over(numbers: Tensor, tensor: Tensor) -> Tensor:
    """Return the numbers of the distinct elements of `tensor`."""
    return distinct(numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))


def _holds_all_nonfinite(view: Tensor, is_pending: bool) -> bool:
    """Whether the storage has no non-finite element outside the view."""
    capacity = _capacity(view)
    if view.numel() == capacity:
        return True
    return not is_pending and _count(view) == _count(view.as_strided([capacity], [1], 0))


def _count(values: Tensor) -> int:
    counts = scan(values)
    return counts.nan_count + counts.posinf_count + counts.neginf_count


def _capacity(values: Tensor) -> int:
    return values.untyped_storage().nbytes() // values.element_size()
