"""Attributes each non-finite element of an operation's output to an input or to the operation.

This needs no rule for each operation. In a trial, the operation runs again with some non-finite
inputs replaced by harmless values. Whatever stays non-finite is due to the remaining inputs, or to
the operation itself.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.pieces import Index
from pystate._common.tracing import OpLocation
from pystate.kernels import Scan, scan
from pystate.kernels._unwrap import has_storage
from pystate.monitor._blame import diagnosis
from pystate.monitor._blame.culprits import Culprits
from pystate.monitor._blame.origins import OriginTracker
from pystate.monitor._blame.rerun import HARMLESS, RepeatableOp, cut, matching_output
from pystate.monitor._blame.shadow import Origin, OriginKind, OriginMasks, by_priority
from pystate.monitor._blame.values import (
    Mask,
    any_under,
    nan_mask,
    not_finite,
    split,
    values_of,
    where,
    widened,
    with_replaced,
)

_MAX_CANDIDATES = 6
# In a smaller tensor, equal shares of NaN could be a coincidence.
_FEWEST_ELEMENTS_TO_COUNT = 4096


class _Input(NamedTuple):
    """A tensor argument that has non-finite elements."""

    values: Tensor
    counts: Scan
    masks: OriginMasks


@dataclass
class _Outcome:
    """What is kept of one output of a trial. The output itself would take too much memory."""

    nonfinite: Mask = False
    is_not_harmless: Mask = False
    """Where it differs from the harmless value. It is kept only to follow an intended inf."""


class Attribution:
    """Finds the origins of the non-finite elements in the outputs of one call.

    In the methods below, `values` is an output and `index` is its position among the outputs.
    The non-finite elements of the storages in `untracked` have no origin, and no trial keeps them.
    """

    def __init__(
        self,
        tracker: OriginTracker,
        site: OpLocation,
        call: RepeatableOp,
        outputs: dict[int, Tensor],
        untracked: Container[Any],
    ) -> None:
        self._tracker, self._site, self._call, self._outputs = tracker, site, call, outputs
        self._op = str(call.func)
        self._culprits = Culprits(tracker, site, call)
        self._inputs: dict[int, _Input] = {}
        self._untracked: set[int] = set()
        self._scalar_origins: dict[int, Origin] = {}
        self._trials: dict[tuple[Origin | None, float], dict[int, _Outcome]] = {}
        for index, value in enumerate(call.before):
            if isinstance(value, float) and math.isinf(value):
                origin = tracker.scalar_infs.get(value)
                self._scalar_origins[index] = origin or tracker.intended_inf(None)
            elif (values := values_of(value)) is None or (counts := scan(values)).finite:
                continue
            elif values.untyped_storage() in untracked:
                self._untracked.add(index)
            else:
                masks = tracker.origin_masks(call.arguments[index], values)
                self._inputs[index] = _Input(values, counts, masks)
        origins = {origin for one in self._inputs.values() for origin, _ in one.masks}
        self._origins = sorted({*origins, *self._scalar_origins.values()}, key=by_priority)

    def explain(self) -> None:
        """Record in the shadow memory the origins of the outputs' non-finite elements."""
        outputs = self._outputs.items()
        attributed = [(values, self._attribute(index, values)) for index, values in outputs]
        self._trials.clear()
        for values, masks in attributed:
            self._tracker.assign(values, masks, self._site)
        if is_product(self._call.func):
            self._mark_masked_origins()

    def _mark_masked_origins(self) -> None:
        """Flag each origin whose elements are all multiplied by a 0 in a mask or a gradient."""
        for index, (values, _, masks) in self._inputs.items():
            factor = self._call.before[1 - index] if index < 2 else None
            if not (has_storage(factor) and factor is not None):
                continue
            counts = scan(factor)
            if counts.abs_min > 0 or counts.abs_max == 0:
                continue
            is_mask = not self._site.backward and counts.abs_max == counts.min_nonzero == 1
            factor = factor.to(values.device)
            for origin, mask in masks:
                if not any_under(values, mask, _is_set, factor):
                    origin.is_masked |= is_mask and not _has_negative(factor)
                    origin.is_unused |= self._site.backward

    def _attribute(self, index: int, values: Tensor) -> OriginMasks:
        """Split the non-finite elements of one output by origin."""
        if self._only_passes_on(values):
            return [(self._origins[0], True)]
        # The operation itself is to blame for elements that stay non-finite on harmless inputs.
        stays: Mask = True
        for harmless in HARMLESS if self._origins else ():
            if stays is not False:
                outcome = self._trial(index, None, harmless)
                stays = split(values, stays, outcome is not None and outcome.nonfinite)[0]
        produced, remaining = split(values, True, stays)
        masks: OriginMasks = []
        if produced is not False:
            own = self._culprits.of_own_fault(index, values)
            # Values that have begun to overflow are still huge where they are finite.
            earlier = (one for one in self._origins if one.kind == own.kind == diagnosis.OVERFLOW)
            masks.append((next(earlier, own), produced))
        candidates = self._origins[:_MAX_CANDIDATES]
        for origin in candidates:
            if remaining is False:
                break
            outcome = None if origin is candidates[-1] else self._trial(index, origin, HARMLESS[0])
            mask, remaining = split(values, remaining, outcome is None or outcome.nonfinite)
            if mask is not False and origin.origin_kind is OriginKind.INTENDED_INF:
                masks += self._follow_intended_inf(index, values, origin, mask)
            elif mask is not False:
                masks.append((origin, mask))
        return masks

    def _only_passes_on(self, values: Tensor) -> bool:
        """Whether the output has just the NaNs of its inputs, so that no trial is needed.

        Arithmetic keeps a NaN. So a fault of the operation's own would raise their share, or add an
        inf. This spares most operations that come after a culprit. It would hide a zero divisor
        under a NaN, though.
        """
        if len(self._origins) != 1 or self._scalar_origins or diagnosis.divides(self._op):
            return False
        counts = scan(values)
        inputs = [one.counts for one in self._inputs.values()]
        if any(one.posinf_count or one.neginf_count for one in (counts, *inputs)):
            return False
        fullest = max(inputs, key=lambda one: one.nan_count / one.numel)
        is_large = max(counts.numel, fullest.numel) >= _FEWEST_ELEMENTS_TO_COUNT
        return is_large and counts.nan_count * fullest.numel == fullest.nan_count * counts.numel

    def _follow_intended_inf(
        self, index: int, values: Tensor, origin: Origin, mask: Mask
    ) -> OriginMasks:
        """Decide whether the elements that come from an intended inf are still harmless.

        An inf remains a mask while it is only moved, or combined elementwise. Any other use is a
        fault.
        """
        masks: OriginMasks = []
        nan, inf = split(values, mask, nan_mask(values))
        if inf is not False:
            outcome = self._trial(index, None, HARMLESS[0])
            differs = outcome is not None and outcome.is_not_harmless
            if isinstance(differs, bool) or not any_under(values, inf, _is_set, differs):
                inf_origin = origin
            elif self._keeps_positions(values, origin, inf):
                inf_origin = self._tracker.intended_inf(origin.source)
            elif origin.is_unchanged_input:
                operand, operand_mask = next(self._inputs_holding(origin))
                return [(self._tracker.bad_input(origin.source, operand, operand_mask), mask)]
            else:
                inf_origin = self._culprits.of_misused_inf(values, origin, diagnosis.INF_AS_VALUE)
            if inf_origin.origin_kind is OriginKind.INTENDED_INF:
                inf_origin.site = self._site
            masks.append((inf_origin, inf))
        if nan is not False:
            kind = diagnosis.kind_of_unmasked(self._op)
            masks.append((self._culprits.of_misused_inf(values, origin, kind), nan))
        return masks

    def _keeps_positions(self, values: Tensor, origin: Origin, inf: Mask) -> bool:
        """Whether the output's infs are where an input had them, allowing for broadcasting."""
        if torch.Tag.pointwise in self._call.func.tags:
            return True
        for operand, _ in self._inputs_holding(origin):
            sizes = zip(reversed(operand.shape), reversed(values.shape), strict=False)
            broadcasts = operand.ndim <= values.ndim and all(
                size in (1, full) for size, full in sizes
            )
            if broadcasts and not any_under(values, inf, torch.ne, operand.to(values.device)):
                return True
        return False

    def _inputs_holding(self, wanted: Origin) -> Iterator[tuple[Tensor, Mask]]:
        """Yield each input that has elements from `wanted`, with the mask of those elements."""
        for values, _, masks in self._inputs.values():
            for origin, mask in masks:
                if origin is wanted:
                    yield values, mask

    def _trial(self, index: int, kept: Origin | None, harmless: float) -> _Outcome | None:
        """Recompute the output with non-finite inputs set to `harmless`, except those of `kept`.

        Return None if the trial cannot run.
        """
        if (kept, harmless) not in self._trials:
            self._trials[kept, harmless] = self._run_trial(self._outputs[index], kept, harmless)
        return self._trials[kept, harmless].get(index)

    def _run_trial(
        self, first: Tensor, kept: Origin | None, harmless: float
    ) -> dict[int, _Outcome]:
        """Return the outcome for each output, of which `first` is one."""

        def replace(piece: Index, position: int, value: Any) -> Any:
            if self._scalar_origins.get(position, kept) is not kept:
                return harmless
            if position in self._untracked:
                return with_replaced(value, True, harmless)
            masks = self._inputs[position].masks if position in self._inputs else []
            replaced = [mask for origin, mask in masks if origin is not kept]
            for mask in [True] if masks and len(replaced) == len(masks) else replaced:
                value = with_replaced(value, cut(mask, first.shape, piece), harmless)
            return value

        follows_inf = (kept, harmless) == (None, HARMLESS[0]) and any(
            origin.origin_kind is OriginKind.INTENDED_INF for origin in self._origins
        )
        outcomes = {index: _Outcome() for index in self._outputs}
        for piece in self._call.pieces(first):
            if piece and all(scan(values[piece]).finite for values in self._outputs.values()):
                continue
            outputs = self._call.repeat(partial(replace, piece), first.shape, piece)
            for index, outcome in list(outcomes.items()):
                values = self._outputs[index]
                if (again := matching_output(outputs, index, values[piece])) is None:
                    del outcomes[index]
                    continue
                if not scan(again).finite:
                    outcome.nonfinite = _set(outcome.nonfinite, values, piece, not_finite(again))
                if follows_inf and nan_mask(values[piece]) is not True:
                    differs = where(lambda part: part != harmless, again)
                    outcome.is_not_harmless = _set(outcome.is_not_harmless, values, piece, differs)
        return outcomes


def _set(mask: Mask, values: Tensor, piece: Index, flags: Tensor) -> Tensor:
    """Write a piece of a mask over `values`, which takes no memory until then."""
    if not piece:
        return flags
    if not isinstance(mask, Tensor):
        mask = torch.zeros(values.shape, dtype=torch.bool, device=values.device)
    mask[piece] = flags
    return mask


def _is_set(_: Tensor, flags: Tensor) -> Tensor:
    return flags != 0


def is_product(func: Any) -> bool:
    return func._schema.name in ("aten::mul", "aten::mul_")


def _has_negative(factor: Tensor) -> bool:
    return factor.dtype.is_signed and not factor.is_complex() and bool((widened(factor) < 0).any())
