"""Tracks the origin of each non-finite value, including those that existed before the step."""

import math
import weakref
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.nested import tensors_in
from pystate._common.received import received_sorts
from pystate._common.tracing import OpLocation
from pystate.kernels import Scan, scan
from pystate.kernels._unwrap import plain_torch, unobserved
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.shadow import (
    Origin,
    OriginKind,
    OriginMasks,
    ShadowMemory,
    by_priority,
)
from pystate.monitor._blame.unseen import UnseenWrites
from pystate.monitor._blame.values import (
    Mask,
    any_under,
    are_ignored_labels,
    nan_mask,
    nonfinite_values,
    rows_under,
    split,
    values_of,
    where,
)

WEIGHT_ROLES = "weight", "other weight"
_ADVICE_BY_ROLE = {"buffer": advice.BAD_BUFFER} | dict.fromkeys(WEIGHT_ROLES, advice.BAD_WEIGHT)
_MAX_TRAIL_LENGTH = 40


class Share(NamedTuple):
    """The rows of the batch that one of DataParallel's replicas has."""

    first: int
    size: int


class OriginTracker:
    """Holds the shadow memory, and the names and roles of the tensors that a step starts with."""

    def __init__(self) -> None:
        self.shadow = ShadowMemory()
        self.unseen = UnseenWrites(self.shadow)
        self.batch_size: int | None = None
        self.shares: dict[torch.device, Share] = {}
        self._sources: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()  # the buffers' storages
        self.scalar_infs: dict[float, Origin] = {}  # the origins of infs that .item() returned
        self.suspect_buffers: dict[str, Scan] = {}  # buffers that began non-finite or absurd
        self.has_no_targets = False  # Every label of the batch is `ignore_index`.
        self._without_grad: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of such inputs
        self._intended_infs: dict[str | None, Origin] = {}
        self._shares_of: dict[Origin, dict[torch.device, Share]] = {}

    def introduce(self, role: str, tensors: Iterable[tuple[str, Any]]) -> None:
        """Record the names and the role of tensors that already exist.

        `role` is "batch", "weight", "buffer", "constant", "input" (of a submodule that is called
        directly) or "other weight" (of a module outside the model).
        """
        with plain_torch():
            for name, tensor in tensors:
                if (values := values_of(tensor)) is not None:
                    self._sources[values.untyped_storage()] = role, name
                    if role in ("batch", "input") and not tensor.requires_grad:
                        self._without_grad.add(values.untyped_storage())
                    if role == "buffer":
                        self.buffers.add(values.untyped_storage())
                        buffer_scan = scan(values)
                        if not (
                            buffer_scan.abs_max < advice.ABSURD
                            or _is_finite_mask(values, buffer_scan)
                        ):
                            self.suspect_buffers[name] = buffer_scan
                elif role in ("batch", "input") and are_ignored_labels(tensor):
                    self.has_no_targets = True

    def mark_as_outside(self, tensor: Tensor, *, spare_masks: bool = False) -> None:
        """Blame the tensor's non-finite elements on code outside the replay.

        With `spare_masks`, elements that are -inf are left out.
        """
        with plain_torch():
            if (values := nonfinite_values(tensor)) is not None:
                mask = _without_neginf(values, True) if spare_masks else True
                if mask is not False:
                    self.shadow.write(values, [(self.shadow.new_origin(OriginKind.OUTSIDE), mask)])

    def origins_of(
        self, tensor: Any, *, spare_masks: bool = False, used_by: Tensor | None = None
    ) -> list[Origin]:
        """Return the origins of the tensor's non-finite elements.

        With `spare_masks`, elements that are -inf are left out. With `used_by`, a gradient of the
        same shape, so are the elements for which that is 0.
        """
        with plain_torch():
            if (values := nonfinite_values(tensor)) is None:
                return []
            masks = self.origin_masks(tensor, values)
            if spare_masks:
                masks = [(origin, _without_neginf(values, mask)) for origin, mask in masks]
            if used_by is not None:
                masks = [
                    (origin, any_under(values, mask, lambda _, gradient: gradient != 0, used_by))
                    for origin, mask in masks
                ]
            return [origin for origin, mask in masks if mask is not False]

    def decided_among(self, arguments: Iterable[Any]) -> Origin | None:
        """Return an origin in these arguments that nothing else in backward can displace.

        An origin in a loss outranks every gradient's. One in a gradient outranks all later ones.
        """
        tensors = [values for values in map(values_of, arguments) if values is not None]
        origins = sorted(set().union(*map(self.shadow.possible_origins, tensors)), key=by_priority)
        if origins and origins[0].has_reached_gradient:
            return origins[0]
        return next((origin for origin in origins if origin.has_reached_loss), None)

    def assign(self, values: Tensor, masks: OriginMasks, site: OpLocation) -> None:
        """Record the origins of the non-finite elements that an operation has written."""
        self.shadow.write(values, masks)
        location = "outside the model" if site.module is None else site.module or "the model"
        if site.backward:
            location += " (backward)"
        for origin, mask in masks:
            self.record_rows(origin, values, mask)
            self.unseen.saw(origin, values)
            if len(origin.trail) < _MAX_TRAIL_LENGTH and location not in origin.trail:
                origin.trail.append(location)

    def intended_inf(self, source: str | None, is_unchanged_input: bool = False) -> Origin:
        """Return the origin that all intended infs from `source` share."""
        key = f"{source} {is_unchanged_input}"
        if key not in self._intended_infs:
            self._intended_infs[key] = self.shadow.new_origin(
                OriginKind.INTENDED_INF, source=source, is_unchanged_input=is_unchanged_input
            )
        return self._intended_infs[key]

    def bad_input(self, source: str | None, values: Tensor, mask: Mask) -> Origin:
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
        elif self._may_be_received(values):
            origin.source, origin.advice, origin.rows = advice.RECEIVED_SOURCE, advice.RECEIVED, []
        elif role == "input":
            origin.advice = advice.BAD_PART_INPUT
        elif role == "other":
            origin.advice = advice.BAD_OTHER
        self.record_rows(origin, values, mask)
        return origin

    def _may_be_received(self, values: Tensor) -> bool:
        """The stages of a pipeline send each other gradients, and inputs that need one."""
        return (values.dtype, values.numel()) in received_sorts and (
            torch_internals.current_graph_task_id() != -1
            or values.untyped_storage() not in self._without_grad
        )

    def record_rows(self, origin: Origin, values: Tensor, mask: Mask) -> None:
        """Set `origin.rows` from the first tensor on its path that is as long as the batch."""
        if origin.rows is not None or not values.ndim:
            return
        share = self.shares.get(values.device)
        if len(values) == self.batch_size:
            origin.rows = rows_under(values, mask)
        elif share is not None and len(values) == share.size:
            origin.rows = [share.first + row for row in rows_under(values, mask)]
            self._shares_of[origin] = self.shares

    def share_out(self, batches: Iterable[Any]) -> None:
        """Learn which rows each of DataParallel's devices has, if they add up to the batch."""
        with unobserved():
            firsts = [next((x for x in tensors_in(batch) if x.ndim), None) for batch in batches]
            sizes = {first.device: len(first) for first in firsts if first is not None}
        starts = accumulate(sizes.values(), initial=0)
        shares = {device: Share(next(starts), size) for device, size in sizes.items()}
        self.shares = shares if sum(sizes.values()) == self.batch_size else {}

    def add_rows_of_replicas(self, origin: Origin) -> None:
        """Add to `origin.rows` those in which another replica had the same fault."""
        if (shares := self._shares_of.get(origin)) is not None:
            alike = [
                other
                for other, their_shares in self._shares_of.items()
                if their_shares is shares and (other.site, other.kind) == (origin.site, origin.kind)
            ]
            origin.rows = sorted({row for other in alike for row in other.rows or ()})

    def source_of(self, tensor: Tensor) -> tuple[str, str]:
        """Return the role and the name that the tensor's storage was introduced with."""
        values = values_of(tensor)
        unknown = "other", "a tensor that was made before the step"
        return unknown if values is None else self._sources.get(values.untyped_storage(), unknown)

    def origin_masks(self, argument: Tensor, values: Tensor) -> OriginMasks:
        """Split the non-finite elements of `values` by origin.

        `values` is the content of `argument`, either now or before an in-place write.
        """
        tensor = values_of(argument)
        # A sparse tensor that is changed in place gets new memory.
        if tensor is None or tensor.shape != values.shape:
            tensor = values
        masks, unknown = self.shadow.read(tensor, values)
        if unknown is not False:
            new_masks = self._classify(argument, tensor, values, unknown)
            self.shadow.write(tensor, new_masks)
            masks += new_masks
        for origin, mask in masks:
            self.record_rows(origin, values, mask)
        return masks

    def _classify(
        self, argument: Tensor, tensor: Tensor, values: Tensor, mask: Mask
    ) -> OriginMasks:
        """Give origins to elements that no operation of the replay was seen to write."""
        role, name = self.source_of(tensor)
        if role == "other" and (masks := self.unseen.explain(tensor, values, mask)):
            return masks
        is_data = role in ("batch", "input", *WEIGHT_ROLES)
        is_bad = _without_neginf(values, True) if is_data else nan_mask(values)
        bad, intended = split(values, mask, is_bad)
        masks = []
        if bad is not False and role == "other" and not argument.is_leaf:
            # Autograd knows it as a result, so it is no data. Another thread may have computed it.
            masks.append((self.shadow.new_origin(OriginKind.OUTSIDE), bad))
        elif bad is not False:
            masks.append((self.bad_input(name, tensor, bad), bad))
        if intended is not False:
            masks.append((self.intended_inf(name, is_data or role == "other"), intended))
        return masks


def _without_neginf(values: Tensor, mask: Mask) -> Mask:
    counts = scan(values)
    if counts.neginf_count and (counts.nan_count or counts.posinf_count):
        return split(values, mask, where(lambda piece: piece != -math.inf, values))[0]
    return False if counts.neginf_count else mask


def _is_finite_mask(values: Tensor, values_scan: Scan) -> bool:
    """Whether `values` repeats one very negative number, like a mask made with `finfo.min`."""
    is_real = values_scan.finite and not values.is_complex()
    lowest = -values_scan.max_finite
    return is_real and int(where(lambda piece: piece == lowest, values).count_nonzero()) > 1
