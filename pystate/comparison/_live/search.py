"""Runs the two models as often as it takes to say which errors are beyond rounding, and where."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from pystate.comparison._live.backward import FollowingBackward
from pystate.comparison._live.following import Following, Measurement
from pystate.comparison._live.operations import Culprit, OperationLog, find_culprit
from pystate.comparison._live.recording import ReferenceRun
from pystate.comparison._live.runs import ROOT, CallTracer, Key, RunSettings
from pystate.comparison._live.sides import Side
from pystate.comparison._live.widening import Widening
from pystate.comparison._rounding import FINEST_EPS, TOLERANCE

T = TypeVar("T", bound=CallTracer)
_TIMES_THE_NOISE = 3
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_LONGEST_SUM = 1000  # This is in eps. A larger error is not put down to the order of a sum.


@dataclass
class Search:
    reference: Side
    candidate: Side
    settings: RunSettings
    rename: Callable[[str], str]
    tolerance: float | None
    measurements: list[Measurement] = field(default_factory=list)
    guilty: list[Measurement] = field(default_factory=list)
    """For each module, the first that is beyond rounding."""
    beyond_rounding: list[Measurement] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    """The reference's."""
    followed: set[str] = field(default_factory=set)
    uneven: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The numbers of calls, for the modules where the two differ."""
    misfits: list[str] = field(default_factory=list)
    has_drawn: bool = False

    def run(self) -> "Search":
        recording = ReferenceRun(self.reference, self.candidate, self.settings)
        recording.run()
        run = self._follow(self.candidate, recording, None)
        partners = set(self.reference.keys.values()) & set(self.candidate.keys.values())
        counts = {name: (recording.counts[name], run.counts[name]) for name in partners}
        self.uneven = {name: pair for name, pair in sorted(counts.items()) if pair[0] != pair[1]}
        self.misfits = list(dict.fromkeys(name for name, _ in run.misfits))
        self.followed = partners - self.uneven.keys() - set(self.misfits) | {""}
        if any(all(pair) for pair in self.uneven.values()):  # Their calls were paired wrongly.
            run = self._follow(self.candidate, recording, self.followed)
        self.measurements, self.has_drawn = run.measurements, recording.has_drawn or run.has_drawn
        firsts: dict[str, Measurement] = {}
        self.outputs = [one.tensor for one in recording.calls[ROOT].outputs.values()]
        self.beyond_rounding = self._beyond_rounding(recording)
        for one in self.beyond_rounding:
            firsts.setdefault(one.owner[0], one)
        self.guilty = list(firsts.values())
        return self

    def find_culprits(self, guilty: Collection[Measurement]) -> list[Culprit]:
        theirs, ours = self._rerun(OperationLog, guilty)
        culprits = []
        for one in guilty:
            logs = [log.operations[one.owner, one.phase] for log in (theirs, ours)]
            if (one.phase, one.place.role) == ("forward", "input"):
                begun = [
                    _calls_before(x.calls, one.place.call) for x in (theirs.followed, ours.followed)
                ]
                logs = [
                    [x for x in log if x.calls_before <= n]
                    for log, n in zip(logs, begun, strict=True)
                ]
            # Halfway, in orders of magnitude, between rounding and the error that came out.
            least = math.sqrt(min(one.relative, 1) * TOLERANCE * one.eps)
            culprits.append(find_culprit(logs[0], logs[1], min(least, one.relative / 2)))
        return culprits

    def _rerun(self, tracer: type[T], measurements: Collection[Measurement]) -> tuple[T, T]:
        """Both run once more, each under a tracer of the calls that have made these errors."""
        keys = {x: name for x, name in self.reference.keys.items() if name in self.followed}
        recording = ReferenceRun(replace(self.reference, keys=keys), self.candidate, self.settings)
        wanted = {(one.owner, one.phase) for one in measurements}
        recording.run(theirs := tracer(recording, wanted))
        run = self._following(self.candidate, recording, self.followed)
        run.run(ours := tracer(run, wanted))
        return theirs, ours

    def _following(
        self,
        side: Side,
        recording: ReferenceRun,
        followed: Collection[str] | None,
        noise: Callable[[Tensor], Tensor] | None = None,
    ) -> Following:
        run = Following(side, recording, followed, noise)
        rename = self.rename if noise is None else str
        run.after_forward = lambda own, outputs: FollowingBackward(own, rename).run(outputs)
        return run

    def _follow(
        self, side: Side, recording: ReferenceRun, followed: Collection[str] | None
    ) -> Following:
        run = self._following(side, recording, followed)
        try:
            run.run()
        except Exception:
            if not any(one.words for one in run.measurements):
                raise  # Otherwise a shape that differs has been found, and has caused this.
        return run

    def _beyond_rounding(self, recording: ReferenceRun) -> list[Measurement]:
        if self.tolerance is not None:
            return [one for one in self.measurements if one.relative > self.tolerance * one.eps]
        suspects = [one for one in self.measurements if one.relative > _least_error(one)]
        noise = self._noise_at(suspects, recording)

        def is_beyond(one: Measurement) -> bool:
            own_noise = noise.get(self._place_of(one, one.eps, str), 0)
            return one.relative > max(_least_error(one), _TIMES_THE_NOISE * own_noise)

        suspects = [one for one in suspects if one.words or is_beyond(one)]
        doubtful = [one for one in suspects if _may_be_a_long_sum(one)]
        if not doubtful or any(one.words for one in suspects):
            return suspects
        run = self._rerun(Widening, doubtful)[1].followed
        assert isinstance(run, Following)
        cleared = {self._place_of(x, x.eps, str) for x in run.measurements if not is_beyond(x)}
        cleared &= {self._place_of(one, one.eps, str) for one in doubtful}
        return [one for one in suspects if self._place_of(one, one.eps, str) not in cleared]

    def _noise_at(
        self, suspects: list[Measurement], recording: ReferenceRun
    ) -> dict[tuple[object, ...], float]:
        """A badly conditioned module magnifies rounding. The reference itself shows by how much."""
        noise: dict[tuple[object, ...], float] = {}
        for eps in sorted({one.eps for one in suspects if one.words is None}):
            add_noise = partial(_with_noise, eps, torch.Generator().manual_seed(0))
            run = self._following(self.reference, recording, self.followed, add_noise)
            run.run()
            for one in run.measurements:
                key = self._place_of(one, eps, self.rename)
                noise[key] = max(noise.get(key, 0), one.relative)
        return noise

    def _place_of(
        self, one: Measurement, eps: float, rename: Callable[[str], str]
    ) -> tuple[object, ...]:
        place = one.place
        role = place.role if place.role in ("input", "output") else rename(place.role)
        return eps, one.owner, one.phase, place.call, role, place.path


def _least_error(one: Measurement) -> float:
    if one.is_integer:
        return 0
    return one.eps * (_LONGEST_SUM if one.eps == FINEST_EPS else TOLERANCE)


def _may_be_a_long_sum(one: Measurement) -> bool:
    """Half dtypes sum in float32, and so add nothing to their own rounding."""
    return one.eps == _FLOAT32_EPS and one.relative < _LONGEST_SUM * one.eps


def _with_noise(eps: float, generator: torch.Generator, values: Tensor) -> Tensor:
    """Whole numbers stay as they are: they are exact in any dtype, and may be flags or masks."""
    factors = torch.empty(values.shape, dtype=torch.float64, device="cpu").uniform_(
        1 - eps, 1 + eps, generator=generator
    )
    wide = torch.promote_types(values.dtype, torch.float32 if values.is_mps else torch.float64)
    noisy = (values * factors.to(values.device, wide)).to(values.dtype)
    return (
        values.where(values.real == values.real.round(), noisy)
        if values.is_floating_point()
        else noisy
    )


def _calls_before(calls: Collection[Key], key: Key) -> int:
    return next((number for number, one in enumerate(calls) if one == key), len(calls))
