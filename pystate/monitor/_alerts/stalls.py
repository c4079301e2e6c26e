"""Detects parameters whose gradient stays missing or zero, and finds the cause."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pystate._common.distributed import is_dtensor
from pystate._common.model_index import owner_of
from pystate.kernels import scan
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import NO_GRADIENT, ZERO_GRADIENT, Alert
from pystate.monitor._alerts.reruns import Reruns
from pystate.monitor._live.curves import Track
from pystate.monitor._live.history import History
from pystate.monitor._live.totals import Totals
from pystate.monitor._replay.flow import Ending, FlowEnd
from pystate.monitor._replay.rerun import Rerun

PERIOD = 8
"""The number of updates between two checks of the gradients."""
# A module may be called, or its result used, only now and then, so this cause is reported later.
_PATIENCE_IF_UNUSED = 64

_CLEARED = "Backward gives a gradient, but it is gone at the step. Call zero_grad() after step()."
_NO_BACKWARD = "No backward reaches the model between two steps. Call backward() before step()."
_NOT_IN_MODEL = (
    "The optimizer holds it, but the model does not. If the model's parameters were replaced, "
    "create the optimizer after that."
)
_OVERFLOW = (
    "Backward gives gradients with a norm of {:.3g}, which overflows {}. Clipping by that norm "
    "multiplies them all by 0. Compute the norm in a wider dtype, or scale the loss down."
)
_ZEROED = (
    "Backward gives non-zero gradients, so code before the step zeroes them: zero_grad() in the "
    "wrong place, or clipping by a norm that has overflowed."
)


class Cause(NamedTuple):
    """Why a parameter has stalled. It is reported after `patience` updates without a gradient."""

    kind: str
    text: str
    patience: int = words.PATIENCE


class Stalls:
    """Tracks the stalled parameters of one optimizer. Each is explained and reported only once."""

    def __init__(self, track: Track, reruns: Reruns, history: History) -> None:
        self._track, self._reruns, self._history = track, reruns, history
        self._reset(0)

    def _reset(self, parameter_count: int) -> None:
        """Start over. The arrays and `_causes` are indexed like the optimizer's parameters."""
        self._idle_steps = np.zeros(parameter_count, int)  # updates since a non-zero gradient
        self._is_settled = np.zeros(parameter_count, bool)  # reported, or found to be healthy
        self._had_gradient = np.zeros(parameter_count, bool)
        self._is_intermittent = np.zeros(parameter_count, bool)
        self._causes: dict[int, Cause] = {}  # explained, but not yet reported

    def check(self, step: int, totals: Totals) -> Iterator[Alert]:
        """Yield new alerts. Call this every `PERIOD` updates.

        The step's gradients and recorded calls must still exist.
        """
        self._count_idle_steps()
        stalled = np.flatnonzero((self._idle_steps >= words.PATIENCE) & ~self._is_settled)
        if not stalled.size:
            return
        if unexplained := [index for index in stalled.tolist() if index not in self._causes]:
            self._is_settled[unexplained] = True
            for index, cause in self._explain(unexplained, totals):
                self._causes[index] = cause
                self._is_settled[index] = False
        yield from self.report(step, is_last=False)

    def report(self, step: int, is_last: bool) -> Iterator[Alert]:
        """Yield an alert for each cause whose patience has run out, or for all if `is_last`."""
        watched = self._track.watched
        indices_by_cause = defaultdict(list)
        parameters = watched.parameters()
        for index, cause in list(self._causes.items()):
            if self._idle_steps[index] < words.PATIENCE or not parameters[index].requires_grad:
                del self._causes[index]
            elif is_last or self._idle_steps[index] >= cause.patience:
                indices_by_cause[self._causes.pop(index)].append(index)
                self._is_settled[index] = True
        for cause, indices in indices_by_cause.items():
            indices.sort(key=lambda index: -parameters[index].numel())
            names = watched.names_of(parameters[index] for index in indices)
            symptom = "no gradient" if cause.kind == NO_GRADIENT else "a gradient of all zeros"
            updates = self._idle_steps[indices].min()
            summary = f"{words.subject(names)} has had {symptom} for {updates} updates."
            yield Alert(cause.kind, step, names, f"{summary} {cause.text}")

    def _count_idle_steps(self) -> None:
        """Update the counts from the gradient norms of the last `PERIOD` updates."""
        track = self._track
        step_count = min(PERIOD, len(track.squares))
        # The shape is (steps, parameters), with the oldest step first.
        has_gradient = np.stack([track.squares[-n] for n in range(step_count, 0, -1)]) != 0
        if has_gradient.shape[1] != len(self._idle_steps):
            self._reset(has_gradient.shape[1])
        has_any = has_gradient.any(0)
        # Steps with a learning rate of 0 do not count: nothing moves in them, so a layer that
        # starts at zero still passes no gradient to the layers before it.
        counted_steps = sum(track.levels[-n].rate != 0 for n in range(1, step_count + 1))
        # A parameter whose gradient returns after a gap is routed, like an expert.
        returns_in_period = (has_gradient[1:] & ~has_gradient[:-1]).any(0)
        returns = returns_in_period | (has_any & (self._idle_steps > 0))
        self._is_intermittent |= returns & self._had_gradient
        self._had_gradient |= has_any
        steps_since_gradient = has_gradient[::-1].argmax(0)
        self._idle_steps = np.where(has_any, steps_since_gradient, self._idle_steps + counted_steps)

    def _explain(self, indices: list[int], totals: Totals) -> Iterator[tuple[int, Cause]]:
        """Yield the index and the cause of each stalled parameter that is not healthy."""
        watched = self._track.watched
        parameters = watched.parameters()
        all_stalled = totals.gradient_norm == 0
        names = watched.names_of(parameters)
        routed_patterns = {
            _pattern_of(names[index]) for index in np.flatnonzero(self._is_intermittent)
        }
        is_sharded = self._reruns.layouts.find().shards_weights
        suspects = {}
        for index in indices:
            parameter, name = parameters[index], names[index]
            # A shard's zero gradient says nothing about the full weight, but a missing one does.
            is_known = (
                all_stalled or not is_sharded or (is_dtensor(parameter) and parameter.grad is None)
            )
            is_routed = words.is_expert(name) or _pattern_of(name) in routed_patterns
            if not parameter.requires_grad:
                self._is_settled[index] = False
                self._idle_steps[index] = 0
            elif is_known and (all_stalled or not is_routed) and (is_sharded or parameter.numel()):
                suspects[name] = index
        missing = [name for name, index in suspects.items() if parameters[index].grad is None]
        with_zero_gradient = {
            name: parameters[index] for name, index in suspects.items() if name not in missing
        }
        # A bias may have no effect by design, like the key bias in attention.
        has_matrix = any(parameter.ndim > 1 for parameter in with_zero_gradient.values())
        if not (all_stalled or has_matrix):
            with_zero_gradient = {}
        if not (missing or with_zero_gradient):
            return
        calls = self._reruns.calls(prefers_tape=True)
        rerun = self._reruns.run(calls.recordings, missing)
        has_backward = self._reruns.observer.calls.saw_backward
        for name in missing:
            if cause := self._explain_missing(name, rerun, all_stalled, has_backward):
                yield suspects[name], cause
        if not with_zero_gradient:
            return
        had_gradient = any(self._had_gradient[suspects[name]] for name in with_zero_gradient)
        if reason := self._explain_zero(with_zero_gradient, rerun, totals, had_gradient):
            for name in with_zero_gradient:
                yield suspects[name], Cause(ZERO_GRADIENT, reason)

    def _explain_missing(
        self, name: str, rerun: Rerun, all_stalled: bool, has_backward: bool
    ) -> Cause | None:
        """Return why a parameter's `grad` is None, or None if the user intends that."""
        if name in rerun.norms:  # Clearing only some gradients is a way to freeze parameters.
            return Cause(NO_GRADIENT, _CLEARED) if all_stalled else None
        end = rerun.flow_ends.get(name)
        if end is not None and end.ending not in (Ending.RETURNED, Ending.DROPPED):
            # Under no_grad each layer's graph ends at its own line. The first represents them all.
            if end.ending is not Ending.DETACHED:
                end = next(
                    other for other in rerun.flow_ends.values() if other.ending is end.ending
                )
            return Cause(NO_GRADIENT, _describe_end(end))
        if all_stalled and not has_backward and end is not None:
            return Cause(NO_GRADIENT, f"{_NO_BACKWARD} {_describe_end(end)}")
        if end is not None:
            reason = _describe_end(end)
        elif name not in self._reruns.model_index.parameters():
            reason = _NOT_IN_MODEL
        elif not any(owner_of(name) in sample.outputs for sample in self._history.samples):
            samples_show_all_calls = self._history.samples and not self._reruns.is_compiled
            if samples_show_all_calls or not rerun.failure:
                reason = words.NEVER_CALLED
            else:
                reason = _describe_unknown_cause(rerun)
        else:
            reason = _describe_unknown_cause(rerun) if rerun.failure else words.NEVER_USED
        return Cause(NO_GRADIENT, reason, _PATIENCE_IF_UNUSED)

    def _explain_zero(
        self, parameters: dict[str, Tensor], rerun: Rerun, totals: Totals, had_gradient: bool
    ) -> str | None:
        """Return why the gradients of `parameters` are all zero, or None if that is healthy."""
        all_stalled = totals.gradient_norm == 0
        if rerun.norm_of(parameters) > 0 or (all_stalled and any(totals.probes_before)):
            if not all_stalled:
                return None  # The user masks these gradients on purpose.
            norm = rerun.norm_of(rerun.norms)
            dtype = next(iter(parameters.values())).dtype
            limit = torch.finfo(dtype).max
            overflows = norm > (limit if dtype is torch.float16 else limit**0.5)
            return _OVERFLOW.format(norm, dtype) if overflows else _ZEROED
        if all_stalled and had_gradient:
            return None  # The loss is at a flat minimum, like a hinge loss that is satisfied.
        matrices = [parameter for parameter in parameters.values() if parameter.ndim > 1]
        if len(matrices) > 1 and not any(
            is_dtensor(matrix) or scan(matrix).abs_max for matrix in matrices
        ):
            return words.ZERO_FACTORS
        outputs = self._history.samples[-1].outputs if self._history.samples else {}
        for module, output in outputs.items():
            if module and not (output.max_finite or output.nonfinite):
                hint = f"The output of {module} was all zero in the last sample."
                return f"{hint} {words.ZERO_UNEXPLAINED}"
        return words.ZERO_UNEXPLAINED


def _pattern_of(name: str) -> str:
    """Replace the last number in a name with "#", so that siblings in a ModuleList match."""
    return re.sub(r"\d+(?=\D*$)", "#", name)


def _describe_unknown_cause(rerun: Rerun) -> str:
    return f"The cause is not known: {rerun.failure} {words.IF_MEANT}"


def _describe_end(end: FlowEnd) -> str:
    """Describe where the autograd graph from a parameter ends without reaching the loss."""
    line = "" if end.line[0] is None else f" at {end.line[0]}:{end.line[1]}"
    if end.ending is Ending.DETACHED:
        return words.cut_off(f"by {end.function}{line}")
    if end.ending is Ending.NO_GRAD:
        return words.cut_off(f"by no_grad{line}, or by a reentrant checkpoint around that")
    if end.ending is Ending.CHECKPOINT:
        return (
            f"It runs{line} in a reentrant checkpoint whose inputs need no gradient. Pass "
            "use_reentrant=False."
        )
    if end.ending is Ending.RETURNED:
        return words.cut_off(f"after {end.module or 'the model'} has returned it{line}")
    return words.cut_off(f"after {end.function}{line}, as nothing differentiable uses that")
