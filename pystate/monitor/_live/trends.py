"""What the modules' ranges say before anything fails."""

import math
from collections import Counter
from functools import cache

import torch

from pystate.monitor._live.notices import Notices
from pystate.monitor._live.sampling import STEPS_AFTER_TROUBLE, Sampler
from pystate.monitor._live.step_scans import Range, Readings, StepRanges

# A range has been climbing once it has set this many records, and has doubled.
_RECORDS = 3
_SKIPS = 5
# A climb may have begun just before the sample that shows it, and so be this much steeper.
_CAUTION = 32
_SMALLEST_LEAP = 4
_FORGETTING = 0.99  # A level's peak fades by this factor in each step.
# With its largest element below this, an fp16 gradient has six bits left.
_FADING = torch.finfo(torch.float16).tiny / 16


class Trends:
    def __init__(self, sampler: Sampler, notices: Notices) -> None:
        self._sampler, self._notices = sampler, notices
        self._highest: dict[str, float] = {}
        self._first: dict[str, float] = {}
        self._records: Counter[str] = Counter()
        self._last_sample = 0
        self._peaks: dict[str, float] = {}
        self._alarms: dict[str, float] = {}
        self._least_headroom = math.inf
        self._nonfinite_forwards = 0  # in a row, among the steps that the scaler has skipped
        self._zero_before: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def follow_step(self, step: int, peaks: dict[str, float], sample: StepRanges | None) -> None:
        """Have the next step sampled if the loss or the largest gradient has leapt since the last.

        These are all that an ordinary step knows of a climb that begins between two samples.
        """
        self._nonfinite_forwards = 0
        for name, level in peaks.items():
            self._peaks[name] = max(level, self._peaks.get(name, 0) * _FORGETTING)
            if sample is None and level > self._alarms.get(name, math.inf) > 0:
                self._sampler.request(step + 1)
        if sample is not None:
            self._follow_sample(sample)

    def _follow_sample(self, ranges: StepRanges) -> None:
        """Warn once of each module that nears its dtype's limit, or whose gradient fades."""
        gap, self._last_sample = max(1, ranges.step - self._last_sample), ranges.step
        highest = self._highest
        risen = {n: x for n, x in ranges.outputs.items() if x.max_finite > highest.get(n, -1)}
        gaps = min(map(self._gaps_to_the_limit, risen, risen.values()), default=math.inf)
        self._sampler.follow_climb(ranges.step, gap * gaps / _CAUTION)
        # A leap matters if it is a quarter of the way to a limit, in orders of magnitude.
        headrooms = (x for x in map(_headroom, risen.values()) if x > 1)  # Others are masks.
        self._least_headroom = min([self._least_headroom, *headrooms])
        outlier = max(_SMALLEST_LEAP, self._least_headroom**0.25)
        self._alarms = {name: outlier * peak for name, peak in self._peaks.items()}
        warned = len(self._warned)
        self._warn_of_climbing(ranges, [n for n, one in risen.items() if self._climbs(n, one)])
        self._warn_of_fading(ranges)
        if len(self._warned) > warned:
            self._sampler.request(ranges.step + 1, STEPS_AFTER_TROUBLE)

    def _gaps_to_the_limit(self, name: str, one: Range) -> float:
        """How often the output can grow again as it has since the last sample, and still fit."""
        highest = self._highest.get(name)
        if not highest or ("climbing", name) in self._warned:
            return math.inf
        room = math.log(_headroom(one))
        return room / math.log(one.max_finite / highest) if room > 0 else math.inf

    def _warn_of_climbing(self, ranges: StepRanges, climbing: list[str]) -> None:
        if name := self._first_new("climbing", climbing):
            one = ranges.outputs[name[0]]
            self._notices.warn(
                f"climbing/{name[0]}",
                f"The output of {_some(name)} has climbed to {one.max_finite:.3g} by step "
                f"{ranges.step}. Its headroom is {_headroom(one):.3g} times, before {one.dtype} "
                "overflows. Run it in a wider dtype, or find why it grows.",
            )

    def _warn_of_fading(self, ranges: StepRanges) -> None:
        halves = {
            n: r.max_finite
            for n, r in ranges.gradients.items()
            if r.dtype is torch.float16 and not r.nonfinite
        }
        # One step of zeros is no sign: a layer that starts at zero passes none back.
        fading = [n for n, x in halves.items() if x < _FADING and (x or n in self._zero_before)]
        self._zero_before = {name for name, high in halves.items() if high == 0}
        if name := self._first_new("fading", fading):
            high = halves[name[0]]
            self._notices.warn(
                f"fading/{name[0]}",
                f"The fp16 gradient of {_some(name)} is flushing to zero at step {ranges.step}: "
                f"its largest element is {high:.3g}, a headroom of {high / 2**-24:.3g} times "
                "over the smallest that fp16 holds. Use a GradScaler, or bf16.",
            )

    def follow_skipped(self, step: int, readings: Readings) -> None:
        """Warn once if the GradScaler keeps skipping steps that no lower scale can save."""
        nonfinite = any(not found.finite for found in readings.losses())
        self._nonfinite_forwards = self._nonfinite_forwards + 1 if nonfinite else 0
        if nonfinite:
            self._sampler.request(step)  # The next try will show which module it begins in.
        if self._nonfinite_forwards == _SKIPS and self._first_new("skipping", [""]):
            first = f" At first, {readings.forward}." if readings.forward else ""
            self._notices.warn(
                "skipping",
                f"The GradScaler has skipped {_SKIPS} steps in a row whose loss was not finite, "
                f"which no scale can mend.{first} It counts as a fault once the scale is below 1.",
            )

    def _climbs(self, name: str, one: Range) -> bool:
        """For an output that is higher than it has ever been."""
        high = self._highest[name] = one.max_finite
        first = self._first.setdefault(name, high)
        if high == first:
            return False
        self._records[name] += 1
        limit = _limit_of(one.dtype)
        # Three quarters of the way, in orders of magnitude. The limit itself is a mask.
        return self._records[name] >= _RECORDS and high >= 2 * first and limit**0.75 <= high < limit

    def _first_new(self, kind: str, names: list[str]) -> list[str]:
        new = [name for name in names if (kind, name) not in self._warned]
        self._warned.update((kind, name) for name in new)
        return new


@cache
def _limit_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def _headroom(one: Range) -> float:
    return _limit_of(one.dtype) / one.max_finite if one.max_finite else float("inf")


def _some(names: list[str]) -> str:
    return (names[0] or "the model") + (f" (and of {len(names) - 1} more)" if names[1:] else "")
