"""Attributes each non-finite element of an operation's output to an input or to the operation.

This needs no rule for each operation. The operation runs again with some non-finite inputs replaced
by harmless values. Whatever stays non-finite is due to the remaining inputs, or to the operation
itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pystate._common.tracing import OpLocation, named_arguments
from pystate.kernels import scan
from pystate.kernels._unwrap import has_memory
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.origins import OriginMasks, OriginTracker
from pystate.monitor._blame.rerun import RepeatableOp
from pystate.monitor._blame.shadow import (
    Origin,
    OriginKind,
    by_priority,
    nonfinite_values,
    not_finite,
    values_of,
    widened,
)

# These values replace non-finite inputs. Every function's domain contains at least one of them.
_HARMLESS = 0.5, 2.0
_MAX_CANDIDATES = 6
_MAX_TRAIL_LENGTH = 40


class Attribution:
    """Finds the origins of the non-finite elements in the outputs of one call.

    In the methods below, `values` is an output and `index` is its position among the outputs.
    """

    def __init__(
        self, origin_tracker: OriginTracker, site: OpLocation, repeatable_op: RepeatableOp
    ) -> None:
        self._origin_tracker, self._site, self._repeatable_op = origin_tracker, site, repeatable_op
        self._op = str(repeatable_op.func)
        self._input_masks: dict[int, OriginMasks] = {}
        self._scalar_origins: dict[int, Origin] = {}
        self._culprits: dict[str, Origin] = {}
        self._trials: dict[tuple[Origin | None, float], list[Tensor] | None] = {}
        for index, value in enumerate(repeatable_op.before):
            if isinstance(value, float) and math.isinf(value):
                origin = origin_tracker.scalar_infs.get(value)
                self._scalar_origins[index] = origin or origin_tracker.intended_inf(None)
            elif (values := nonfinite_values(value)) is not None:
                current = values_of(repeatable_op.arguments[index])
                # A sparse tensor that is changed in place gets new memory.
                if current is None or current.shape != values.shape:
                    current = values
                self._input_masks[index] = origin_tracker.origin_masks(current, values)
        origins = {origin for masks in self._input_masks.values() for origin, _ in masks}
        self._origins = sorted({*origins, *self._scalar_origins.values()}, key=by_priority)

    def explain(self, outputs: dict[int, Tensor]) -> None:
        """Record in the shadow memory the origins of the non-finite elements of `outputs`."""
        attributed = [(values, self._attribute(index, values)) for index, values in outputs.items()]
        for values, masks in attributed:
            self._origin_tracker.shadow.write(values, masks)
            for origin, mask in masks:
                self._origin_tracker.record_rows(origin, mask)
                self._extend_trail(origin)
        if self._op.startswith(("aten.mul.", "aten.mul_.")):
            self._mark_masked_origins()

    def _mark_masked_origins(self) -> None:
        """Flag each origin whose elements are all multiplied by a 0 in a mask or a gradient."""
        for index, masks in self._input_masks.items():
            other_factor = self._repeatable_op.before[1 - index] if index < 2 else None
            if not (isinstance(other_factor, Tensor) and has_memory(other_factor)):
                continue
            is_nonzero = widened(other_factor) != 0
            is_mask = not self._site.backward and bool((widened(other_factor) == is_nonzero).all())
            for origin, mask in masks:
                if is_nonzero.any() and not (mask & is_nonzero).any():
                    origin.is_masked |= is_mask
                    origin.is_unused |= self._site.backward

    def _attribute(self, index: int, values: Tensor) -> OriginMasks:
        """Split the non-finite elements of one output by origin."""
        nonfinite = not_finite(values)
        # The operation itself is to blame for elements that stay non-finite on harmless inputs.
        produced = nonfinite
        if self._origins:
            for harmless in _HARMLESS:
                if produced.any():
                    produced = produced & self._stays_nonfinite(
                        index, values, None, harmless, default=False
                    )
        masks = [(self._culprit(index, values, None), produced)] if produced.any() else []
        remaining = nonfinite & ~produced
        candidates = self._origins[:_MAX_CANDIDATES]
        for origin in candidates:
            if not remaining.any():
                break
            mask = remaining
            if origin is not candidates[-1]:
                mask = remaining & self._stays_nonfinite(
                    index, values, origin, _HARMLESS[0], default=True
                )
            remaining = remaining & ~mask
            if origin.origin_kind is OriginKind.INTENDED_INF:
                masks += self._follow_intended_inf(index, values, origin, mask)
            elif mask.any():
                masks.append((origin, mask))
        return masks

    def _follow_intended_inf(
        self, index: int, values: Tensor, origin: Origin, mask: Tensor
    ) -> OriginMasks:
        """Decide whether the elements that come from an intended inf are still harmless.

        An inf remains a mask while it is only moved, or combined elementwise. Any other use is a
        fault.
        """
        origin_tracker = self._origin_tracker
        masks = []
        nan = mask & widened(values).isnan()
        inf = mask & ~nan
        if inf.any():
            trial = self._trial(index, values, None, _HARMLESS[0])
            if trial is None or (widened(trial)[inf] == _HARMLESS[0]).all():
                masks.append((origin, inf))
            elif self._keeps_positions(values, origin, inf):
                masks.append((origin_tracker.intended_inf(origin.source), inf))
            elif origin.is_unchanged_input:
                operand, operand_mask = next(self._inputs_holding(origin))
                return [(origin_tracker.bad_input(origin.source, operand, operand_mask), mask)]
            else:
                masks.append(
                    (self._misused_inf(index, values, origin, diagnosis.INF_AS_VALUE), inf)
                )
            inf_origin, _ = masks[0]
            if inf_origin.origin_kind is OriginKind.INTENDED_INF:
                inf_origin.site = self._site
        if nan.any():
            kind = diagnosis.kind_of_unmasked(self._op)
            masks.append((self._misused_inf(index, values, origin, kind), nan))
        return masks

    def _misused_inf(self, index: int, values: Tensor, inf_origin: Origin, kind: str) -> Origin:
        """Return the fault for misusing an existing inf. In a buffer, only -inf can be a mask."""
        buffer_scan = self._origin_tracker.suspect_buffers.get(inf_origin.source or "")
        if buffer_scan is None:
            return self._culprit(index, values, kind)
        if buffer_scan.posinf_count:
            is_used_as_value = kind == diagnosis.INF_AS_VALUE
            culprit = self._culprit(
                index, values, diagnosis.BUFFER_INF if is_used_as_value else kind
            )
            culprit.advice = advice.for_buffer(str(inf_origin.source), buffer_scan)
        else:
            culprit = self._culprit(index, values, kind)
            usual_fix = advice.usual_fix(kind, "forward", self._op, "")
            culprit.advice = f"The -inf is from the buffer {inf_origin.source}. {usual_fix}"
        return culprit

    def _keeps_positions(self, values: Tensor, origin: Origin, inf: Tensor) -> bool:
        """Whether the output's infs are where an input had them, allowing for broadcasting."""
        if torch.Tag.pointwise in self._repeatable_op.func.tags:
            return True
        for operand, operand_mask in self._inputs_holding(origin):
            sizes = zip(reversed(operand_mask.shape), reversed(inf.shape), strict=False)
            broadcasts = operand_mask.ndim <= inf.ndim and all(
                size in (1, full) for size, full in sizes
            )
            if broadcasts and (widened(operand) == widened(values))[inf].all():
                return True
        return False

    def _inputs_holding(self, wanted: Origin) -> Any:
        """Yield each input that has elements from `wanted`, with the mask of those elements."""
        for index, masks in self._input_masks.items():
            for origin, mask in masks:
                if origin is wanted:
                    yield values_of(self._repeatable_op.before[index]), mask

    def _stays_nonfinite(
        self, index: int, values: Tensor, kept: Origin | None, harmless: float, default: bool
    ) -> Tensor | bool:
        """Return the non-finite mask of a trial's output, or `default` if the trial cannot run."""
        trial = self._trial(index, values, kept, harmless)
        return default if trial is None else not_finite(trial)

    def _trial(
        self, index: int, values: Tensor, kept: Origin | None, harmless: float
    ) -> Tensor | None:
        """Recompute the output with non-finite inputs set to `harmless`, except those of `kept`."""

        def replace(position: int, value: Any) -> Any:
            if self._scalar_origins.get(position, kept) is not kept:
                return harmless
            for origin, mask in self._input_masks.get(position, ()):
                if origin is not kept:
                    value = widened(value).clone().masked_fill_(mask, harmless).to(value.dtype)
            return value

        if (kept, harmless) not in self._trials:
            self._trials[kept, harmless] = self._repeatable_op.repeat(replace)
        return _matching_output(self._trials[kept, harmless], index, values)

    def _culprit(self, index: int, values: Tensor, kind: str | None) -> Origin:
        """Return the origin that blames this operation. If `kind` is None, diagnose the fault."""
        operands = [
            operand
            for operand in self._repeatable_op.before
            if isinstance(operand, (Tensor, float))
        ]
        if kind is None and any(
            isinstance(operand, float) and math.isnan(operand) for operand in operands
        ):
            kind = diagnosis.WRITTEN_NAN
        elif kind is None:
            float64_output = _matching_output(
                self._repeatable_op.repeat(_in_float64), index, values
            )
            fits_in_float64 = float64_output is not None and bool(
                float64_output.isfinite()[not_finite(values)].any()
            )
            kind = diagnosis.kind_of_computed(self._op, operands, scan(values), fits_in_float64)
        if kind not in self._culprits:
            self._culprits[kind] = self._origin_tracker.shadow.new_origin(
                OriginKind.FAULT,
                site=self._site,
                kind=kind,
                inner_op=self._op if self._op != self._site.op else None,
                operands=[
                    diagnosis.describe_tensor(operand)
                    if isinstance(operand, Tensor)
                    else f"{operand:.3g}"
                    for operand in operands[:5]
                ],
                result=diagnosis.describe_tensor(values),
                advice=self._measured_advice(kind, operands, values),
            )
        return self._culprits[kind]

    def _measured_advice(self, kind: str, operands: list[Any], values: Tensor) -> str | None:
        """Return advice for the causes that can be confirmed from the operands, or None."""
        origin_tracker, repeatable_op = self._origin_tracker, self._repeatable_op
        if "batch_norm" in self._op and not self._site.backward:
            given = named_arguments(repeatable_op.func, repeatable_op.args, repeatable_op.kwargs)
            if (variance := given.get("running_var")) is not None and (variance < 0).any():
                name = origin_tracker.source_of(variance)[1]
                return f"The buffer {name} is negative. {advice.BAD_BUFFER}"
        if "ctc_loss." in self._op:
            arguments = named_arguments(
                repeatable_op.func, repeatable_op.args, repeatable_op.kwargs
            )
            return advice.for_ctc(arguments, values)
        if kind == diagnosis.ZERO_BY_ZERO and origin_tracker.has_no_targets and values.numel() == 1:
            return advice.NO_TARGETS
        tensors = [tensor for tensor in map(values_of, operands) if tensor is not None]
        largest = max((scan(tensor).max_finite for tensor in tensors), default=0)
        absurd = {
            name: buffer_scan
            for name, buffer_scan in origin_tracker.suspect_buffers.items()
            if buffer_scan.max_finite > advice.ABSURD
        }
        if kind == diagnosis.OVERFLOW and absurd and largest > advice.ABSURD:
            # The buffer whose magnitude is closest to the largest operand's is the likely source.
            name = min(absurd, key=lambda name: abs(math.log(absurd[name].max_finite / largest)))
            return advice.for_buffer(name, absurd[name])
        return None

    def _extend_trail(self, origin: Origin) -> None:
        module = self._site.module
        location = "outside the model" if module is None else module or "the model"
        if self._site.backward:
            location += " (backward)"
        if len(origin.trail) < _MAX_TRAIL_LENGTH and location not in origin.trail:
            origin.trail.append(location)


def _in_float64(_: int, value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    # Non-finite inputs are replaced, because only this operation's own fault is being diagnosed.
    harmless = _HARMLESS[0]
    return value.double().nan_to_num(nan=harmless, posinf=harmless, neginf=harmless)


def _matching_output(outputs: list[Tensor] | None, index: int, values: Tensor) -> Tensor | None:
    """Return a trial's output at `index`, or None if it is missing or shaped unlike `values`."""
    other = values_of(outputs[index]) if outputs and index < len(outputs) else None
    return other if other is not None and other.shape == values.shape else None
