"""Decides whether the loss or the gradient norm has leapt out of its recent range.

The range is measured within short blocks, so that a trend does not widen it, and as a ratio, so
that a heavy tail does. docs/alerts.md states the rule, and the benchmarks count its false alarms.
"""

import math
from collections import deque
from itertools import islice
from statistics import median
from typing import NamedTuple

from pystate.monitor._live.levels import StepLevels

_WINDOW, _BLOCK, _RECENT, FEWEST_STEPS = 128, 16, 32, 20
_POWER, _TIMES_THE_TOP, _SPREADS = 3, 4, 5
_NEAR, _OUTLIER = 4, 4  # An outlier is so many times as high as all that are so near.
_SETTLED = 64  # Before so many steps, an outlier cannot be told from a heavy tail.
_SHORT = 0.75  # A batch is short if it has less than this share of the usual rows.
_NEW_NORMAL = 16  # After so many spikes in a row, the run has moved to another level.
_CALM_STEPS = 8  # Spikes with fewer steps between them are one episode.


class Limits(NamedTuple):
    least_ratio: float
    """To the recent median."""
    negligible: float
    """Below this share of the run's first values there is no spike, as when a loss nears 0."""
    grave: float
    """Above this share of them, a heavy tail is no excuse."""


LOSS, NORM = Limits(1.3, 0.01, 0.25), Limits(3, 0.1, 2)


class Outlier(NamedTuple):
    label: str
    value: float
    usual: float
    limit: float


class Series:
    def __init__(self, label: str, limits: Limits) -> None:
        self.label, self._limits = label, limits
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self._first_level: float | None = None

    def leap_to(self, value: float, leniency: float) -> Outlier | None:
        if self._first_level is None or len(self._values) < FEWEST_STEPS or value <= self._top():
            return None
        usual = median(islice(reversed(self._values), _RECENT))
        if value - usual <= (self._limits.least_ratio - 1) * abs(usual):
            return None  # Most new highs end here, and so cost little.
        limit = self._limit(usual, self._first_level)
        limit = usual + (limit - usual) * leniency
        return Outlier(self.label, value, usual, limit) if value > limit else None

    def add(self, value: float, is_short: bool) -> None:
        """A short batch is noisier than the others, and must not widen their range."""
        self._values.append(min(value, self._top()) if is_short and self._values else value)
        if len(self._values) == _SETTLED:
            self._remove_outliers()
        if self._first_level is None and len(self._values) >= FEWEST_STEPS:
            self._first_level = median(map(abs, self._values)) or None

    def clear(self) -> None:
        self._values.clear()

    def _remove_outliers(self) -> None:
        """The first values were not judged, and a spike among them would hide all later ones."""
        values = list(self._values)
        for place, value in enumerate(values):
            around = values[max(0, place - _NEAR) : place] + values[place + 1 : place + 1 + _NEAR]
            if value > _OUTLIER * max(around) > 0:
                self._values[place] = max(around)

    def _top(self) -> float:
        return max(islice(reversed(self._values), _BLOCK))

    def _limit(self, usual: float, first_level: float) -> float:
        """The highest value that is no spike."""
        values, limits = list(self._values), self._limits
        ends = range(len(values), _BLOCK - 1, -_BLOCK)
        blocks = [values[-_RECENT:], *(values[end - _BLOCK : end] for end in ends)]
        ranges = [(median(block), max(block)) for block in blocks]
        grave = limits.grave * first_level
        if min(values) <= 0:  # Ratios mean nothing for a loss that changes its sign.
            return usual + max(_SPREADS * max(top - middle for middle, top in ranges), grave)
        ratio = min(max(top / middle for middle, top in ranges), 1e30)
        by_range = min(usual * ratio**_POWER, max(_TIMES_THE_TOP * usual * ratio, grave))
        return max(by_range, limits.least_ratio * usual, limits.negligible * first_level)


class SpikeDetector:
    """For one optimizer. A spike is kept out of the range, unless the run stays up there."""

    def __init__(self, accepts_new_levels: bool) -> None:
        self.begins_episode = False
        """Of the latest spike."""
        self._accepts_new_levels = accepts_new_levels
        self._loss, self._norm = Series("loss", LOSS), Series("gradient norm", NORM)
        self._clipped_norm = Series("gradient norm, as the optimizer got it,", NORM)
        self._rows: deque[float] = deque(maxlen=_BLOCK)
        self.in_a_row, self._calm_steps = 0, _CALM_STEPS

    def restart(self) -> None:
        for series in (self._loss, self._norm, self._clipped_norm):
            series.clear()

    def judge(self, levels: StepLevels) -> list[Outlier]:
        norm = self._clipped_norm if levels.is_as_clipped else self._norm
        pairs = (self._loss, levels.loss), (norm, levels.gradient_norm)
        known = [(series, x) for series, x in pairs if x is not None and math.isfinite(x)]
        self._rows.append(levels.rows)
        usual_rows = sorted(self._rows)[len(self._rows) // 2]
        is_short = 0 < levels.rows < _SHORT * usual_rows
        leniency = usual_rows / levels.rows if is_short else 1
        outliers = [outlier for series, x in known if (outlier := series.leap_to(x, leniency))]
        if not outliers:
            self.in_a_row, self._calm_steps = 0, self._calm_steps + 1
            for series, value in known:
                series.add(value, is_short)
            return outliers
        self.begins_episode = self._calm_steps >= _CALM_STEPS
        self.in_a_row, self._calm_steps = self.in_a_row + 1, 0
        if self.in_a_row >= _NEW_NORMAL and self._accepts_new_levels:
            self.restart()
        return outliers
