"""Tracks the origin of each non-finite value, including those that existed before the step."""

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

OriginMasks = list[tuple[Origin, Tensor]]  # each origin, with a mask of its elements
WEIGHT_ROLES = "weight", "other weight"
_ADVICE_BY_ROLE = {"buffer": advice.BAD_BUFFER} | dict.fromkeys(WEIGHT_ROLES, advice.BAD_WEIGHT)


class OriginTracker:
    """Holds the shadow memory, and the names and roles of the tensors that a step starts with."""

    def __init__(self) -> None:
        self.shadow = ShadowMemory()
        self.batch_size: int | None = None
        self._sources: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()  # the buffers' storages
        self.scalar_infs: dict[float, Origin] = {}  # the origins of infs that .item() returned
        self.suspect_buffers: dict[str, Scan] = {}  # buffers that began non-finite or absurd
        self.has_no_targets = False  # Every label of the batch is `ignore_index`.
        self._intended_infs: dict[str | None, Origin] = {}

    def introduce(self, role: str, tensors: Iterable[tuple[str, Any]]) -> None:
        """Record the names and the role of tensors that already exist.

        `role` is "batch", "weight", "buffer", "constant", "input" (of a submodule that is called
        directly) or "other weight" (of a module outside the model).
        """
        with plain_torch():
            for name, tensor in tensors:
                if (values := values_of(tensor)) is not None:
                    self._sources[values.untyped_storage()] = role, name
                    if role == "buffer":
                        self.buffers.add(values.untyped_storage())
                        buffer_scan = scan(values)
                        if not (
                            buffer_scan.abs_max < advice.ABSURD
                            or _is_finite_mask(values, buffer_scan)
                        ):
                            self.suspect_buffers[name] = buffer_scan
                elif role in ("batch", "input") and _are_ignored_labels(tensor):
                    self.has_no_targets = True

    def mark_as_outside(self, tensor: Tensor, *, spare_masks: bool = False) -> None:
        """Blame the tensor's non-finite elements on code outside the replay.

        With `spare_masks`, elements that are -inf are left out.
        """
        with plain_torch():
            if (values := nonfinite_values(tensor)) is not None:
                counted = widened(values) != -math.inf if spare_masks else True
                origin = self.shadow.new_origin(OriginKind.OUTSIDE)
                self.shadow.write(values, [(origin, not_finite(values) & counted)])

    def origins_of(
        self, tensor: Any, *, spare_masks: bool = False, among: Tensor | bool = True
    ) -> list[Origin]:
        """Return the origins of the tensor's non-finite elements under the mask `among`.

        With `spare_masks`, elements that are -inf are left out.
        """
        with plain_torch():
            if (values := nonfinite_values(tensor)) is None:
                return []
            counted = (widened(values) != -math.inf) & among if spare_masks else among
            return [
                origin
                for origin, mask in self.origin_masks(values, values)
                if (mask & counted).any()
            ]

    def intended_inf(self, source: str | None, is_unchanged_input: bool = False) -> Origin:
        """Return the origin that all intended infs from `source` share."""
        key = f"{source} {is_unchanged_input}"
        if key not in self._intended_infs:
            self._intended_infs[key] = self.shadow.new_origin(
                OriginKind.INTENDED_INF, source=source, is_unchanged_input=is_unchanged_input
            )
        return self._intended_infs[key]

    def bad_input(self, source: str | None, values: Tensor, mask: Tensor) -> Origin:
        """Create the origin for bad elements that were in `values` before the step."""
        origin = self.shadow.new_origin(
            OriginKind.FAULT,
            source=source,
            kind=diagnosis.BAD_INPUT,
            result=diagnosis.describe_tensor(values),
        )
        role = self.source_of(values)[0]
        origin.advice = _ADVICE_BY_ROLE.get(role)
        if origin.advice:
            origin.rows = []  # A bad weight or buffer is not the fault of any row of the batch.
        elif role == "input":
            origin.advice = advice.BAD_PART_INPUT
        self.record_rows(origin, mask)
        return origin

    def record_rows(self, origin: Origin, mask: Tensor) -> None:
        """Set `origin.rows` from the first tensor on its path that is as long as the batch."""
        if origin.rows is None and mask.ndim and len(mask) == self.batch_size:
            origin.rows = mask.reshape(len(mask), -1).any(1).nonzero().flatten().tolist()

    def source_of(self, tensor: Tensor) -> tuple[str, str]:
        """Return the role and the name that the tensor's storage was introduced with."""
        values = values_of(tensor)
        unknown = "other", "a tensor that was made before the step"
        return unknown if values is None else self._sources.get(values.untyped_storage(), unknown)

    def origin_masks(self, tensor: Tensor, values: Tensor) -> OriginMasks:
        """Split the non-finite elements of `values` by origin.

        `values` is the content of `tensor`, either now or before an in-place write. Elements
        without an origin existed before the step, and become a bad input or an intended inf.
        """
        is_nonfinite = not_finite(values)
        numbers = self.shadow.read(tensor)
        masks = [
            (self.shadow.origins[number], is_nonfinite & (numbers == number))
            for number in numbers[is_nonfinite].unique().tolist()
            if number >= 0
        ]
        is_new = is_nonfinite & (numbers < 0)
        if is_new.any():
            role, name = self.source_of(tensor)
            is_data = role in ("batch", "input", *WEIGHT_ROLES)
            is_bad = widened(values).isnan() | ((widened(values) == math.inf) & is_data)
            new_masks = []
            if (bad := is_new & is_bad).any():
                new_masks.append((self.bad_input(name, tensor, bad), bad))
            if (intended := is_new & ~is_bad).any():
                new_masks.append((self.intended_inf(name, is_data or role == "other"), intended))
            self.shadow.write(tensor, new_masks)
            masks += new_masks
        for origin, mask in masks:
            self.record_rows(origin, mask)
        return masks


def _is_finite_mask(values: Tensor, values_scan: Scan) -> bool:
    """Whether `values` repeats one very negative number, like a mask made with `finfo.min`."""
    is_real = values_scan.finite and not values.is_complex()
    return is_real and int((widened(values) == -values_scan.max_finite).sum()) > 1


def _are_ignored_labels(tensor: Any) -> bool:
    """Whether all elements are -100, which is torch's default `ignore_index`."""
    is_plain = has_memory(tensor) and tensor.dtype is torch.int64 and tensor.numel() > 0
    return is_plain and bool((tensor == -100).all())
