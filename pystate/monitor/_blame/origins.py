"""Which origin each non-finite value has, including those that were there before the step."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pystate.kernels import Scan, scan
from pystate.kernels._unwrap import has_memory, plain_torch
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.shadow import (
    Origin,
    OriginKind,
    ShadowMemory,
    nonfinite_values,
    not_finite,
    values_of,
    widened,
)

Parts = list[tuple[Origin, Tensor]]  # each origin, with a mask of its elements
WEIGHT_ROLES = "weight", "other weight"
_ADVICE_BY_ROLE = {"buffer": advice.BAD_BUFFER} | dict.fromkeys(WEIGHT_ROLES, advice.BAD_WEIGHT)


class OriginTracker:
    def __init__(self) -> None:
        self.shadow = ShadowMemory()
        self.batch_size: int | None = None
        self._sources: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.infinities: dict[float, Origin] = {}  # the faults that .item() has given out
        self.odd_buffers: dict[str, Scan] = {}  # those that began with an inf or an absurd value
        self.has_no_targets = False  # the batch's labels are all ignored
        self._written: dict[str | None, Origin] = {}

    def introduce(self, role: str, tensors: Iterable[tuple[str, Any]]) -> None:
        """Name tensors that exist already.

        `role` is "batch", "weight", "buffer", "constant", a part's "input", or the "other weight"
        of a module outside the model.
        """
        with plain_torch():
            for name, tensor in tensors:
                if (values := values_of(tensor)) is not None:
                    self._sources[values.untyped_storage()] = role, name
                    if role == "buffer":
                        self.buffers.add(values.untyped_storage())
                        found = scan(values)
                        if not (found.abs_max < advice.ABSURD or _is_finite_mask(values, found)):
                            self.odd_buffers[name] = found
                elif role in ("batch", "input") and _are_ignored_labels(tensor):
                    self.has_no_targets = True

    def mark_as_outside(self, tensor: Tensor, *, spare_masks: bool = False) -> None:
        with plain_torch():
            if (values := nonfinite_values(tensor)) is not None:
                counted = widened(values) != -math.inf if spare_masks else True
                origin = self.shadow.new_origin(OriginKind.OUTSIDE)
                self.shadow.write(values, [(origin, not_finite(values) & counted)])

    def origins_of(
        self, tensor: Any, *, spare_masks: bool = False, among: Tensor | bool = True
    ) -> list[Origin]:
        """Those of the elements `among`; with `spare_masks`, not of those that are -inf."""
        with plain_torch():
            if (values := nonfinite_values(tensor)) is None:
                return []
            counted = (widened(values) != -math.inf) & among if spare_masks else among
            return [origin for origin, mask in self.parts(values, values) if (mask & counted).any()]

    def written(self, source: str | None, untouched: bool = False) -> Origin:
        """The one origin of all such infs."""
        key = f"{source} {untouched}"
        if key not in self._written:
            facts = {"source": source, "untouched": untouched}
            self._written[key] = self.shadow.new_origin(OriginKind.INTENDED_INF, **facts)
        return self._written[key]

    def bad_input(self, source: str | None, values: Tensor, mask: Tensor) -> Origin:
        facts = {"source": source, "kind": diagnosis.BAD_INPUT}
        origin = self.shadow.new_origin(
            OriginKind.FAULT, result=diagnosis.describe_tensor(values), **facts
        )
        role = self.source_of(values)[0]
        origin.advice = _ADVICE_BY_ROLE.get(role)
        if origin.advice:
            origin.rows = []
        elif role == "input":
            origin.advice = advice.BAD_PART_INPUT
        self.note_rows(origin, mask)
        return origin

    def note_rows(self, origin: Origin, mask: Tensor) -> None:
        """From the first tensor on its way that is as long as the batch."""
        if origin.rows is None and mask.ndim and len(mask) == self.batch_size:
            origin.rows = mask.reshape(len(mask), -1).any(1).nonzero().flatten().tolist()

    def source_of(self, tensor: Tensor) -> tuple[str, str]:
        values = values_of(tensor)
        unknown = "other", "a tensor that was made before the step"
        return unknown if values is None else self._sources.get(values.untyped_storage(), unknown)

    def parts(self, place: Tensor, values: Tensor) -> Parts:
        """The origins of `values`, which are or were the content of `place`."""
        bad, numbers = not_finite(values), self.shadow.read(place)
        parts = [
            (self.shadow.origins[number], bad & (numbers == number))
            for number in numbers[bad].unique().tolist()
            if number >= 0
        ]
        if (new := bad & (numbers < 0)).any():
            role, name = self.source_of(place)
            is_data = role in ("batch", "input", *WEIGHT_ROLES)
            wrong = widened(values).isnan() | ((widened(values) == math.inf) & is_data)
            found = []
            if (mask := new & wrong).any():
                found.append((self.bad_input(name, place, mask), mask))
            if (mask := new & ~wrong).any():
                found.append((self.written(name, is_data or role == "other"), mask))
            self.shadow.write(place, found)
            parts += found
        for origin, mask in parts:
            self.note_rows(origin, mask)
        return parts


def _is_finite_mask(values: Tensor, found: Scan) -> bool:
    """It holds one very negative number in several places, as for `finfo.min`."""
    is_real = found.finite and not values.is_complex()
    return is_real and int((widened(values) == -found.max_finite).sum()) > 1


def _are_ignored_labels(tensor: Any) -> bool:
    """-100 is torch's default for `ignore_index`."""
    is_plain = has_memory(tensor) and tensor.dtype is torch.int64 and tensor.numel() > 0
    return is_plain and bool((tensor == -100).all())
