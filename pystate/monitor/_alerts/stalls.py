"""Finds the parameters of an optimizer that get no gradient, or one of zero, and why."""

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
"""The gradients are looked at after every so many updates."""
# A module may be called, or its result used, only now and then. So that gets more time.
_PATIENCE_IF_UNUSED = 64

_CLEARED = "Backward gives a gradient, but it is gone at the step. Call zero_grad() after step()."
_NO_BACKWARD = "No backward reaches the model between two steps. Call backward() before step()."
_NOT_THE_MODELS = (
    "The optimizer holds it, but the model does not. If the model's parameters were replaced, make "
    "the optimizer after that."
)
_OVERFLOW = (
    "Backward gives gradients with a norm of {:.3g}, which overflows {}. Clipping by that norm "
    "multiplies them all by 0. Compute the norm in a wider dtype, or scale the loss down."
)
_ZEROED = (
    "Backward gives other gradients, so code before the step zeroes them: zero_grad() in the wrong "
    "place, or clipping by a norm that has overflowed."
)


class Cause(NamedTuple):
    kind: str
    text: str
    patience: int = words.PATIENCE


class Stalls:
    """For one optimizer. Each parameter is explained once, and reported once."""

    def __init__(self, track: Track, reruns: Reruns, history: History) -> None:
        self._track, self._reruns, self._history = track, reruns, history
        self._idle = np.zeros(0, int)  # These are the updates since each had a gradient.
        self._is_settled = self._has_learnt = np.zeros(0, bool)
        self._is_irregular = np.zeros(0, bool)
        self._causes: dict[int, Cause] = {}

    def look(self, step: int, totals: Totals) -> Iterator[Alert]:
        """Call it after each `PERIOD` updates, while the step's gradients and calls are there."""
        self._count_idle_steps()
        if not (places := np.flatnonzero((self._idle >= words.PATIENCE) & ~self._is_settled)).size:
            return
        if new := [place for place in places.tolist() if place not in self._causes]:
            self._is_settled[new] = True
            for place, cause in self._explain(new, totals):
                self._causes[place], self._is_settled[place] = cause, False
        yield from self.report(step, is_last=False)

    def report(self, step: int, is_last: bool) -> Iterator[Alert]:
        """At the end of a run, no more patience can help."""
        watched, groups = self._track.watched, defaultdict(list)
        parameters = watched.parameters()
        for place, cause in list(self._causes.items()):
            if self._idle[place] < words.PATIENCE or not parameters[place].requires_grad:
                del self._causes[place]
            elif is_last or self._idle[place] >= cause.patience:
                groups[self._causes.pop(place)].append(place)
                self._is_settled[place] = True
        for cause, places in groups.items():
            places.sort(key=lambda place: -parameters[place].numel())
            names = watched.names_of(parameters[place] for place in places)
            had = "no gradient" if cause.kind == NO_GRADIENT else "a gradient of all zeros"
            since = f"{words.subject(names)} has had {had} for {self._idle[places].min()} updates."
            yield Alert(cause.kind, step, names, f"{since} {cause.text}")

    def _count_idle_steps(self) -> None:
        """At a rate of 0 nothing moves, so a layer that starts at zero passes no gradient on."""
        track = self._track
        has_gradient = (
            np.stack([track.squares[-n] for n in range(min(PERIOD, len(track.squares)), 0, -1)])
            != 0
        )
        if has_gradient.shape[1] != len(self._idle):
            self._idle, self._causes = np.zeros(has_gradient.shape[1], int), {}
            self._is_settled, self._has_learnt, self._is_irregular = np.zeros(
                (3, len(self._idle)), bool
            )
        has_any = has_gradient.any(0)
        steps = sum(track.levels[-n].rate != 0 for n in range(1, len(has_gradient) + 1))
        # One that has come back after a gap is routed, like an expert.
        comes_back = (has_gradient[1:] & ~has_gradient[:-1]).any(0) | (has_any & (self._idle > 0))
        self._is_irregular |= comes_back & self._has_learnt
        self._has_learnt |= has_any
        self._idle = np.where(has_any, has_gradient[::-1].argmax(0), self._idle + steps)

    def _explain(self, places: list[int], totals: Totals) -> Iterator[tuple[int, Cause]]:
        """Those that are left out are healthy."""
        watched = self._track.watched
        parameters, is_total = watched.parameters(), totals.gradient_norm == 0
        names = watched.names_of(parameters)
        routed = {_pattern_of(names[place]) for place in np.flatnonzero(self._is_irregular)}
        is_sharded = self._reruns.layouts.find().shards_weights
        suspects = {}
        for place in places:
            one, name = parameters[place], names[place]
            # Of a shard, only the absence of a gradient holds for the whole weight.
            is_known = is_total or not is_sharded or (is_dtensor(one) and one.grad is None)
            is_routed = words.is_expert(name) or _pattern_of(name) in routed
            if not one.requires_grad:
                self._is_settled[place], self._idle[place] = False, 0
            elif is_known and (is_total or not is_routed) and (is_sharded or one.numel()):
                suspects[name] = place
        absent = [name for name, place in suspects.items() if parameters[place].grad is None]
        zeros = {n: parameters[place] for n, place in suspects.items() if n not in absent}
        # A bias may have no effect by design, as that of attention's keys.
        zeros = zeros if is_total or any(one.ndim > 1 for one in zeros.values()) else {}
        if not (absent or zeros):
            return
        calls = self._reruns.calls(prefers_tape=True)
        rerun = self._reruns.run(calls.recordings, absent)
        has_backward = self._reruns.observer.calls.saw_backward
        for name in absent:
            if cause := self._why_absent(name, rerun, is_total, has_backward):
                yield suspects[name], cause
        has_learnt = any(self._has_learnt[suspects[name]] for name in zeros)
        if zeros and (reason := self._why_zero(zeros, rerun, totals, has_learnt)):
            yield from ((suspects[name], Cause(ZERO_GRADIENT, reason)) for name in zeros)

    def _why_absent(
        self, name: str, rerun: Rerun, is_total: bool, has_backward: bool
    ) -> Cause | None:
        if name in rerun.norms:  # If only some are cleared, the user freezes them in that way.
            return Cause(NO_GRADIENT, _CLEARED) if is_total else None
        end = rerun.flow_ends.get(name)
        if end is not None and end.ending not in (Ending.RETURNED, Ending.DROPPED):
            # Under no_grad each layer is cut at its own line, and the first stands for them all.
            if end.ending is not Ending.CUT:
                end = next(x for x in rerun.flow_ends.values() if x.ending is end.ending)
            return Cause(NO_GRADIENT, _describe_end(end))
        if is_total and not has_backward and end is not None:
            return Cause(NO_GRADIENT, f"{_NO_BACKWARD} {_describe_end(end)}")
        if end is not None:
            reason = _describe_end(end)
        elif name not in self._reruns.model_index.parameters():
            reason = _NOT_THE_MODELS
        elif not any(owner_of(name) in one.outputs for one in self._history.samples):
            is_seen = self._history.samples and not self._reruns.is_compiled
            reason = words.NEVER_CALLED if is_seen or not rerun.failure else _unknown(rerun)
        else:
            reason = _unknown(rerun) if rerun.failure else words.NEVER_USED
        return Cause(NO_GRADIENT, reason, _PATIENCE_IF_UNUSED)

    def _why_zero(
        self, zeros: dict[str, Tensor], rerun: Rerun, totals: Totals, has_learnt: bool
    ) -> str | None:
        is_total = totals.gradient_norm == 0
        if rerun.norm_of(zeros) > 0 or (is_total and any(totals.probes_before)):
            if not is_total:
                return None  # The user masks them.
            norm, dtype = rerun.norm_of(rerun.norms), next(iter(zeros.values())).dtype
            limit = torch.finfo(dtype).max
            overflows = norm > (limit if dtype is torch.float16 else limit**0.5)
            return _OVERFLOW.format(norm, dtype) if overflows else _ZEROED
        if is_total and has_learnt:
            return None  # The loss has nothing left to teach, as a hinge that is satisfied.
        matrices = [one for one in zeros.values() if one.ndim > 1]
        if matrices[1:] and not any(is_dtensor(x) or scan(x).abs_max for x in matrices):
            return words.ZERO_FACTORS
        sample = self._history.samples[-1].outputs if self._history.samples else {}
        dead = next(
            (n for n, one in sample.items() if n and not (one.max_finite or one.nonfinite)), None
        )
        seen = "" if dead is None else f"The output of {dead} was all zero in the last sample. "
        return seen + words.ZERO_UNEXPLAINED


def _pattern_of(name: str) -> str:
    """The same for the modules of one list."""
    return re.sub(r"\d+(?=\D*$)", "#", name)


def _unknown(rerun: Rerun) -> str:
    return f"The cause is not known: {rerun.failure} {words.IF_MEANT}"


def _describe_end(end: FlowEnd) -> str:
    line = "" if end.line[0] is None else f" at {end.line[0]}:{end.line[1]}"
    if end.ending is Ending.CUT:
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
