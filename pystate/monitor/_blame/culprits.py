"""Diagnoses the fault of an operation that has made a non-finite value, and words its origin."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pystate._common.tracing import OpLocation, named_arguments
from pystate.kernels import scan
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.origins import OriginTracker
from pystate.monitor._blame.rerun import HARMLESS, RepeatableOp, matching_output
from pystate.monitor._blame.shadow import Origin, OriginKind
from pystate.monitor._blame.values import (
    any_under,
    distinct,
    values_of,
    with_replaced,
)

# Large operands are cut down to this, if an operation cannot be run in float64.
_MODEST = 2.0


class Culprits:
    """Makes the origins that blame one call of an operation, one for each kind of fault.

    In the methods below, `values` is an output and `index` is its position among the outputs.
    """

    def __init__(self, tracker: OriginTracker, site: OpLocation, call: RepeatableOp) -> None:
        self._tracker, self._site, self._call = tracker, site, call
        self._op = str(call.func)
        self._operands = [value for value in call.before if isinstance(value, (Tensor, float))]
        self._by_kind: dict[str, Origin] = {}

    def of_own_fault(self, index: int, values: Tensor) -> Origin:
        """Return the origin of the elements that would be non-finite on finite inputs too."""
        return self.of_kind(values, self._diagnose(index, values))

    def of_misused_inf(self, values: Tensor, inf_origin: Origin, kind: str) -> Origin:
        """Return the fault for misusing an existing inf. In a buffer, only -inf can be a mask."""
        buffer_scan = self._tracker.suspect_buffers.get(inf_origin.source or "")
        if buffer_scan is None:
            return self.of_kind(values, kind)
        if buffer_scan.posinf_count:
            is_used_as_value = kind == diagnosis.INF_AS_VALUE
            culprit = self.of_kind(values, diagnosis.BUFFER_INF if is_used_as_value else kind)
            culprit.advice = advice.for_buffer(str(inf_origin.source), buffer_scan)
        else:
            culprit = self.of_kind(values, kind)
            usual_fix = advice.usual_fix(kind, "forward", self._op, "")
            culprit.advice = f"The -inf is from the buffer {inf_origin.source}. {usual_fix}"
        return culprit

    def of_kind(self, values: Tensor, kind: str) -> Origin:
        if kind not in self._by_kind:
            self._by_kind[kind] = self._tracker.shadow.new_origin(
                OriginKind.FAULT,
                site=self._site,
                kind=kind,
                inner_op=self._op if self._op != self._site.op else None,
                operands=[
                    diagnosis.describe_tensor(operand)
                    if isinstance(operand, Tensor)
                    else f"{operand:.3g}"
                    for operand in self._operands[:5]
                ],
                result=diagnosis.describe_tensor(values),
                advice=self._measured_advice(kind, values),
            )
        return self._by_kind[kind]

    def _diagnose(self, index: int, values: Tensor) -> str:
        if any(isinstance(operand, float) and math.isnan(operand) for operand in self._operands):
            return diagnosis.WRITTEN_NAN
        if diagnosis.can_only_overflow(self._op):
            return diagnosis.OVERFLOW
        is_overflow = self._is_cured_by(partial(_harmless_copy, torch.float64), index, values)
        if is_overflow is None:  # Fused kernels and Apple's GPUs have no float64.
            is_overflow = self._is_cured_by(_modest_copy, index, values)
            # Smaller operands may also lie inside a domain, so a NaN proves less than an inf.
            is_doubtful = scan(values).nan_count and self._largest_operand() < advice.ABSURD
            is_foreign = self._call.func.namespace != "aten"
            if is_overflow is None or (is_doubtful if is_overflow else is_foreign):
                return diagnosis.UNKNOWN
        if is_overflow:
            return diagnosis.OVERFLOW
        return diagnosis.kind_of_computed(self._op, self._operands, scan(values))

    def _is_cured_by(self, change: Callable[[Any], Any], index: int, values: Tensor) -> bool | None:
        """Whether changed operands make a non-finite element finite. None if they cannot be run."""
        for piece in self._call.pieces(values):
            if not scan(own := values[piece]).finite:
                outputs = self._call.repeat(lambda _, value: change(value), values.shape, piece)
                trial = matching_output(outputs, index, own)
                if trial is None:
                    return None
                if any_under(own, True, lambda _, again: again.isfinite(), trial):
                    return True
        return False

    def _largest_operand(self) -> float:
        tensors = [tensor for tensor in map(values_of, self._operands) if tensor is not None]
        return max((scan(tensor).max_finite for tensor in tensors), default=0)

    def _measured_advice(self, kind: str, values: Tensor) -> str | None:
        """Return advice for the causes that can be confirmed from the operands, or None."""
        tracker, call = self._tracker, self._call
        if "batch_norm" in self._op and not self._site.backward:
            given = named_arguments(call.func, call.args, call.kwargs)
            if (variance := given.get("running_var")) is not None and (variance < 0).any():
                name = tracker.source_of(variance)[1]
                return f"The buffer {name} is negative. {advice.BAD_BUFFER}"
        if "ctc_loss." in self._op:
            return advice.for_ctc(named_arguments(call.func, call.args, call.kwargs), values)
        if kind == diagnosis.ZERO_BY_ZERO and tracker.has_no_targets and values.numel() == 1:
            return advice.NO_TARGETS
        largest = self._largest_operand()
        absurd = {
            name: buffer_scan
            for name, buffer_scan in tracker.suspect_buffers.items()
            if buffer_scan.max_finite > advice.ABSURD
        }
        if kind == diagnosis.OVERFLOW and absurd and largest > advice.ABSURD:
            # The buffer whose magnitude is closest to the largest operand's is the likely source.
            name = min(absurd, key=lambda name: abs(math.log(absurd[name].max_finite / largest)))
            return advice.for_buffer(name, absurd[name])
        return None


def _harmless_copy(dtype: torch.dtype | None, value: Any) -> Any:
    """Replace non-finite inputs, because only this operation's own fault is being diagnosed."""
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return dtype or value
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    if value.is_sparse:
        return value.to(dtype or value.dtype).coalesce().nan_to_num(*[HARMLESS[0]] * 3)
    return with_replaced(value, True, HARMLESS[0], dtype)


def _modest_copy(value: Any) -> Any:
    copy = _harmless_copy(None, value)
    if copy is not value:
        distinct(copy).clamp_(-_MODEST, _MODEST)
    return copy
