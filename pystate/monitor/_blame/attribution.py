"""Finds which input each non-finite element of an operation's output is owed to.

There is no rule for each operation. It runs again with some of the non-finite inputs replaced by
harmless ones, and what stays non-finite is owed to the others, or to the operation itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pystate._common.tracing import OpLocation, named_arguments
from pystate.kernels import scan
from pystate.kernels._unwrap import has_memory
from pystate.monitor._blame import advice, diagnosis
from pystate.monitor._blame.origins import OriginTracker, Parts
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

# Every function's domain holds one of these.
_HARMLESS = 0.5, 2.0
_MOST_EXPERIMENTS = 6
_LONGEST_TRAIL = 40


class Attribution:
    """Shares out the non-finite elements of one operation's outputs among its inputs and itself."""

    def __init__(
        self, origin_tracker: OriginTracker, site: OpLocation, repeatable_op: RepeatableOp
    ) -> None:
        self._origin_tracker, self._site, self._repeatable_op = origin_tracker, site, repeatable_op
        self._op = str(repeatable_op.func)
        self._inputs: dict[int, Parts] = {}
        self._scalars: dict[int, Origin] = {}
        self._made: dict[str, Origin] = {}
        self._trials: dict[tuple[Origin | None, float], list[Tensor] | None] = {}
        for index, value in enumerate(repeatable_op.before):
            if isinstance(value, float) and math.isinf(value):
                self._scalars[index] = origin_tracker.infinities.get(
                    value
                ) or origin_tracker.written(None)
            elif (values := nonfinite_values(value)) is not None:
                place = values_of(repeatable_op.arguments[index])
                # A sparse tensor that is changed in place gets new memory.
                self._inputs[index] = origin_tracker.parts(
                    values if place is None or place.shape != values.shape else place, values
                )
        origins = {origin for parts in self._inputs.values() for origin, _ in parts}
        self._origins = sorted({*origins, *self._scalars.values()}, key=by_priority)

    def explain(self, outputs: dict[int, Tensor]) -> None:
        shares = [(values, self._share_out(index, values)) for index, values in outputs.items()]
        for values, parts in shares:
            self._origin_tracker.shadow.write(values, parts)
            for origin, mask in parts:
                self._origin_tracker.note_rows(origin, mask)
                self._extend_trail(origin)
        if self._op.startswith(("aten.mul.", "aten.mul_.")):
            self._note_masking()

    def _note_masking(self) -> None:
        """Mark each fault whose elements all meet a 0 of a mask, or of a masked gradient."""
        for index, parts in self._inputs.items():
            other = self._repeatable_op.before[1 - index] if index < 2 else None
            if not (isinstance(other, Tensor) and has_memory(other)):
                continue
            is_set = widened(other) != 0
            is_mask = not self._site.backward and bool((widened(other) == is_set).all())
            for origin, mask in parts:
                if is_set.any() and not (mask & is_set).any():
                    origin.is_masked |= is_mask
                    origin.is_unused |= self._site.backward

    def _share_out(self, index: int, values: Tensor) -> Parts:
        rest = own = not_finite(values)
        for harmless in _HARMLESS if self._origins else ():
            if own.any():
                own = own & self._stays_bad(index, values, None, harmless, False)
        parts = [(self._culprit(index, values, None), own)] if own.any() else []
        rest = rest & ~own
        candidates = self._origins[:_MOST_EXPERIMENTS]
        for origin in candidates:
            if not rest.any():
                break
            mask = rest
            if origin is not candidates[-1]:
                mask = rest & self._stays_bad(index, values, origin, _HARMLESS[0], True)
            rest = rest & ~mask
            if origin.origin_kind is OriginKind.INTENDED_INF:
                parts += self._follow_written(index, values, origin, mask)
            elif mask.any():
                parts.append((origin, mask))
        return parts

    def _follow_written(self, index: int, values: Tensor, origin: Origin, mask: Tensor) -> Parts:
        """An inf stays a mask while it is moved, or combined element by element."""
        origin_tracker, parts = self._origin_tracker, []
        nan = mask & widened(values).isnan()
        if (inf := mask & ~nan).any():
            trial = self._trial(index, values, None, _HARMLESS[0])
            if trial is None or (widened(trial)[inf] == _HARMLESS[0]).all():
                parts.append((origin, inf))
            elif self._keeps_places(values, origin, inf):
                parts.append((origin_tracker.written(origin.source), inf))
            elif origin.untouched:
                place, held = next(self._holders(origin))
                return [(origin_tracker.bad_input(origin.source, place, held), mask)]
            else:
                parts.append((self._unmasked(index, values, origin, diagnosis.INF_AS_VALUE), inf))
            if parts[0][0].origin_kind is OriginKind.INTENDED_INF:
                parts[0][0].site = self._site
        if nan.any():
            kind = diagnosis.kind_of_unmasked(self._op)
            parts.append((self._unmasked(index, values, origin, kind), nan))
        return parts

    def _unmasked(self, index: int, values: Tensor, written: Origin, kind: str) -> Origin:
        """The fault of using an inf that was there before. In a buffer, only -inf is a mask."""
        found = self._origin_tracker.odd_buffers.get(written.source or "")
        if found is None:
            return self._culprit(index, values, kind)
        if found.posinf_count:
            is_use = kind == diagnosis.INF_AS_VALUE
            culprit = self._culprit(index, values, diagnosis.BUFFER_INF if is_use else kind)
            culprit.advice = advice.for_buffer(str(written.source), found)
        else:
            culprit = self._culprit(index, values, kind)
            usual = advice.usual_fix(kind, "forward", self._op, "")
            culprit.advice = f"The -inf is from the buffer {written.source}. {usual}"
        return culprit

    def _keeps_places(self, values: Tensor, origin: Origin, inf: Tensor) -> bool:
        if torch.Tag.pointwise in self._repeatable_op.func.tags:
            return True
        for place, held in self._holders(origin):
            sizes = zip(reversed(held.shape), reversed(inf.shape), strict=False)
            fits = held.ndim <= inf.ndim and all(size in (1, full) for size, full in sizes)
            if fits and (widened(place) == widened(values))[inf].all():
                return True
        return False

    def _holders(self, wanted: Origin) -> Any:
        for index, parts in self._inputs.items():
            for origin, mask in parts:
                if origin is wanted:
                    yield values_of(self._repeatable_op.before[index]), mask

    def _stays_bad(
        self, index: int, values: Tensor, kept: Origin | None, harmless: float, unknown: bool
    ) -> Tensor | bool:
        trial = self._trial(index, values, kept, harmless)
        return unknown if trial is None else not_finite(trial)

    def _trial(
        self, index: int, values: Tensor, kept: Origin | None, harmless: float
    ) -> Tensor | None:
        """That output, had only the origin `kept` been among the inputs."""

        def replace(place: int, value: Any) -> Any:
            if self._scalars.get(place, kept) is not kept:
                return harmless
            for origin, mask in self._inputs.get(place, ()):
                if origin is not kept:
                    value = widened(value).clone().masked_fill_(mask, harmless).to(value.dtype)
            return value

        if (kept, harmless) not in self._trials:
            self._trials[kept, harmless] = self._repeatable_op.repeat(replace)
        return _comparable(self._trials[kept, harmless], index, values)

    def _culprit(self, index: int, values: Tensor, kind: str | None) -> Origin:
        operands = [x for x in self._repeatable_op.before if isinstance(x, (Tensor, float))]
        if kind is None and any(isinstance(x, float) and math.isnan(x) for x in operands):
            kind = diagnosis.WRITTEN_NAN
        elif kind is None:
            wide = _comparable(self._repeatable_op.repeat(_in_float64), index, values)
            fits = wide is not None and bool(wide.isfinite()[not_finite(values)].any())
            kind = diagnosis.kind_of_computed(self._op, operands, scan(values), fits)
        if kind not in self._made:
            self._made[kind] = self._origin_tracker.shadow.new_origin(
                OriginKind.FAULT,
                site=self._site,
                kind=kind,
                inner_op=self._op if self._op != self._site.op else None,
                operands=[
                    diagnosis.describe_tensor(x) if isinstance(x, Tensor) else f"{x:.3g}"
                    for x in operands[:5]
                ],
                result=diagnosis.describe_tensor(values),
                advice=self._measured_advice(kind, operands, values),
            )
        return self._made[kind]

    def _measured_advice(self, kind: str, operands: list[Any], values: Tensor) -> str | None:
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
        tensors = [one for one in map(values_of, operands) if one is not None]
        largest = max((scan(one).max_finite for one in tensors), default=0)
        absurd = {
            name: x
            for name, x in origin_tracker.odd_buffers.items()
            if x.max_finite > advice.ABSURD
        }
        if kind == diagnosis.OVERFLOW and absurd and largest > advice.ABSURD:
            name = min(absurd, key=lambda one: abs(math.log(absurd[one].max_finite / largest)))
            return advice.for_buffer(name, absurd[name])
        return None

    def _extend_trail(self, origin: Origin) -> None:
        module = self._site.module
        stop = "outside the model" if module is None else module or "the model"
        stop += " (backward)" * self._site.backward
        if len(origin.trail) < _LONGEST_TRAIL and stop not in origin.trail:
            origin.trail.append(stop)


def _in_float64(_: int, value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return value.double().nan_to_num(*[_HARMLESS[0]] * 3)  # Earlier faults are not in question.


def _comparable(outputs: list[Tensor] | None, index: int, values: Tensor) -> Tensor | None:
    other = values_of(outputs[index]) if outputs and index < len(outputs) else None
    return other if other is not None and other.shape == values.shape else None
