"""Warns of trends in the modules' ranges before anything fails, and requests extra samples."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import torch

from pystate.monitor._checks.check import Check, View
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._records.scans import Range, StepRanges
from pystate.monitor._step.sampling import STEPS_AFTER_TROUBLE

# An output counts as climbing once it has reached this many new highs, and has doubled.
_MIN_NEW_HIGHS = 3
# A climb may have begun just before the sample that shows it, so it is assumed to be up to this
# many times steeper than it looks.
_SAFETY_FACTOR = 32
_MIN_SPIKE_FACTOR = 4
_PEAK_DECAY = 0.99  # A remembered peak decays by this factor in each step.
# An fp16 gradient whose largest element is below this has only six bits of precision left.
_FP16_UNDERFLOW_THRESHOLD = torch.finfo(torch.float16).tiny / 16


class Trends(Check):
    """Follows outputs that climb towards overflow, and fp16 gradients that underflow.

    It gives warnings, and no alerts.
    """

    is_wanted = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._highest: dict[str, float] = {}
        self._first: dict[str, float] = {}
        self._new_highs: Counter[str] = Counter()
        self._last_sample = 0
        self._limits = Limits()
        self._least_headroom = math.inf
        self._zero_before: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def limits(self, view: View) -> Limits:
        return self._limits

    def look(self, view: View) -> tuple[()]:
        """Sample the next step if the loss or the largest gradient has jumped.

        Those are all that an ordinary step shows of a climb that begins between two samples.
        """
        measures, limits = view.measures, self._limits
        if measures.readings.ranges.outputs:
            self._follow_sample(view, replace(measures.readings.ranges, step=measures.step))
        elif (
            measures.largest_result > limits.largest_result
            or measures.largest_gradient > limits.largest_gradient
        ):
            view.sampler.request(measures.step + 1)
        return ()

    def _follow_sample(self, view: View, ranges: StepRanges) -> None:
        """Warn once of each module that nears its dtype's limit, or whose gradient underflows."""
        gap = max(1, ranges.step - self._last_sample)
        self._last_sample = ranges.step
        highest = self._highest
        risen = {
            name: output
            for name, output in ranges.outputs.items()
            if output.max_finite > highest.get(name, -1)
        }
        gaps = min(map(self._gaps_to_the_limit, risen, risen.values()), default=math.inf)
        view.sampler.follow_climb(ranges.step, gap * gaps / _SAFETY_FACTOR)
        # A spike matters if it is a quarter of the way to a limit, in orders of magnitude.
        # An output without headroom is a mask, and is left out.
        headrooms = (room for room in map(_headroom, risen.values()) if room > 1)
        self._least_headroom = min([self._least_headroom, *headrooms])
        spike_factor = max(_MIN_SPIKE_FACTOR, self._least_headroom**0.25)
        recent = [view.measures] if view.watched is None else list(view.track.recent)
        result = gradient = 0.0
        for one in (one for one in recent if one.is_finite):
            result = max(one.largest_result, result * _PEAK_DECAY)
            gradient = max(one.largest_gradient, gradient * _PEAK_DECAY)
        self._limits = Limits(
            largest_gradient=spike_factor * gradient if gradient else math.inf,
            largest_result=spike_factor * result if result else math.inf,
        )
        warned = len(self._warned)
        climbing = [name for name, output in risen.items() if self._climbs(name, output)]
        self._warn_of_climbing(view, ranges, climbing)
        self._warn_of_underflow(view, ranges)
        if len(self._warned) > warned:
            view.sampler.request(ranges.step + 1, STEPS_AFTER_TROUBLE)

    def _gaps_to_the_limit(self, name: str, output: Range) -> float:
        """How many more times the output can repeat its latest growth before it overflows."""
        highest = self._highest.get(name)
        if not highest or ("climbing", name) in self._warned:
            return math.inf
        room = math.log(_headroom(output))
        return room / math.log(output.max_finite / highest) if room > 0 else math.inf

    def _warn_of_climbing(self, view: View, ranges: StepRanges, climbing: list[str]) -> None:
        if names := self._claim_unwarned("climbing", climbing):
            output = ranges.outputs[names[0]]
            view.warn(
                f"climbing/{names[0]}",
                f"The output of {_describe_modules(names)} has climbed to {output.max_finite:.3g} "
                f"by step {ranges.step}. Its headroom is {_headroom(output):.3g} times, before "
                f"{output.dtype} overflows. Run it in a wider dtype, or find why it grows.",
            )

    def _warn_of_underflow(self, view: View, ranges: StepRanges) -> None:
        fp16_highs = {
            name: gradient.max_finite
            for name, gradient in ranges.gradients.items()
            if gradient.dtype is torch.float16 and not gradient.nonfinite
        }
        # Zeros count only in two samples running: a zero-initialised layer passes back zeros once.
        underflowing = [
            name
            for name, high in fp16_highs.items()
            if high < _FP16_UNDERFLOW_THRESHOLD and (high or name in self._zero_before)
        ]
        self._zero_before = {name for name, high in fp16_highs.items() if high == 0}
        if names := self._claim_unwarned("fading", underflowing):
            high = fp16_highs[names[0]]
            view.warn(
                f"fading/{names[0]}",
                f"The fp16 gradient of {_describe_modules(names)} is flushing to zero at step "
                f"{ranges.step}: its largest element is {high:.3g}, a headroom of "
                f"{high / 2**-24:.3g} times over the smallest that fp16 holds. "
                "Use a GradScaler, or bf16.",
            )

    def _climbs(self, name: str, output: Range) -> bool:
        """Record an output's new high, and return whether it has climbed close to overflow."""
        high = self._highest[name] = output.max_finite
        first = self._first.setdefault(name, high)
        if high == first:
            return False
        self._new_highs[name] += 1
        limit = _limit_of(output.dtype)
        # Close means three quarters of the way to the limit, in orders of magnitude. A value at the
        # limit itself is a mask.
        return (
            self._new_highs[name] >= _MIN_NEW_HIGHS
            and high >= 2 * first
            and limit**0.75 <= high < limit
        )

    def _claim_unwarned(self, kind: str, names: list[str]) -> list[str]:
        """Return the names that have had no warning of this kind, and mark them as warned."""
        new = [name for name in names if (kind, name) not in self._warned]
        self._warned.update((kind, name) for name in new)
        return new


@cache
def _limit_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def _headroom(values: Range) -> float:
    """The factor by which a range can grow before its dtype overflows."""
    return _limit_of(values.dtype) / values.max_finite if values.max_finite else float("inf")


def _describe_modules(names: list[str]) -> str:
    return (names[0] or "the model") + (f" (and of {len(names) - 1} more)" if names[1:] else "")
