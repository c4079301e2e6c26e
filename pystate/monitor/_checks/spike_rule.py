"""Decides whether the loss or the gradient norm has spiked above its recent range.

The range is measured within short blocks, so that a trend does not widen it. It is measured as a
ratio, so that a heavy tail does widen it. docs/internals.md states the rule, and the benchmarks
count its false alarms.
"""

import math
from collections import deque
from functools import partial
from itertools import islice
from operator import is_not
from statistics import median
from typing import NamedTuple

from pystate.monitor._records.alert import Outlier
from pystate.monitor._records.measures import Measures

_WINDOW = 128  # The range is measured over this many steps.
_BLOCK = 16  # The window is split into blocks of this many steps.
_RECENT = 32  # The usual value is the median of this many steps.
# Until _MIN_STEPS values are known, only a gross spike counts, and none before _FIRST_STEPS.
_FIRST_STEPS, _MIN_STEPS = 8, 20
# With r as the highest ratio of a block's maximum to its median, the limit is the usual value
# times r ** _RATIO_POWER. For a severe spike, the usual value times r * _RATIO_FACTOR is enough.
_RATIO_POWER, _RATIO_FACTOR = 3, 4
_SPREAD_FACTOR = 5  # Without ratios, this multiplies the widest gap from median to maximum.
# An early value is an outlier if it is _OUTLIER_RATIO times as high as every value that lies
# within _NEIGHBOURS steps of it.
_NEIGHBOURS, _OUTLIER_RATIO, _GROSS_OUTLIER_RATIO = 4, 4, 20
_SETTLED_STEPS = 64  # Before this many steps, an outlier cannot be told from a heavy tail.
_SHORT_BATCH = 0.75  # A batch is short if it has less than this fraction of the usual rows.
_SPIKES_UNTIL_NEW_LEVEL = 16  # After this many consecutive spikes, the run is at a new level.
_IS_KNOWN = partial(is_not, None)
HORIZON = 8  # A bound on what can be a spike holds for this many steps.
_CALM_STEPS = 8  # Spikes with fewer steps between them are one episode.


class Thresholds(NamedTuple):
    """The thresholds that differ between the loss and the gradient norm."""

    min_ratio: float
    """A spike is at least this many times the recent median."""
    negligible: float
    """Below this fraction of the run's first values nothing is a spike, as when a loss nears 0."""
    severe: float
    """Above this fraction of the run's first values, a heavy tail widens the limit far less."""
    gross: float
    """A gross spike is at least this many times the highest value so far."""


LOSS = Thresholds(min_ratio=1.3, negligible=0.01, severe=0.25, gross=4)
NORM = Thresholds(min_ratio=3, negligible=0.1, severe=2, gross=10)


class Series:
    """The recent values of one quantity, which define its normal range."""

    def __init__(self, label: str, thresholds: Thresholds) -> None:
        self.label, self._thresholds = label, thresholds
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self._first_level: float | None = None

    def check(self, value: float, leniency: float) -> Outlier | None:
        """Return an `Outlier` if `value` is a spike. `leniency` scales the allowed rise."""
        if len(self._values) < _FIRST_STEPS or value <= self._recent_max():
            return None
        usual = median(islice(reversed(self._values), _RECENT))
        if value - usual <= (self._thresholds.min_ratio - 1) * abs(usual):
            return None  # Most new maxima return here, which saves computing the limit.
        if len(self._values) < _MIN_STEPS:
            limit = self._gross_limit()
        else:
            limit = math.inf if self._first_level is None else self._limit(usual, self._first_level)
        limit = usual + (limit - usual) * leniency
        return Outlier(self.label, value, usual, limit) if value > limit else None

    def add(self, value: float, is_short: bool) -> None:
        """Record a value. A short batch is noisier than others, so it may not widen the range."""
        self._values.append(min(value, self._recent_max()) if is_short and self._values else value)
        if len(self._values) == _FIRST_STEPS:
            self._clamp_early_outliers(_GROSS_OUTLIER_RATIO)
        elif len(self._values) == _SETTLED_STEPS:
            self._clamp_early_outliers(_OUTLIER_RATIO)
        if self._first_level is None and len(self._values) >= _MIN_STEPS:
            self._first_level = median(map(abs, self._values)) or None

    def add_all(self, values: list[float]) -> None:
        """Record the values of several steps with full batches."""
        if len(self._values) >= _SETTLED_STEPS and self._first_level is not None:
            self._values.extend(values)
        else:
            for value in values:
                self.add(value, is_short=False)

    def bound(self) -> float:
        """A value up to which none of the next `HORIZON` is a spike, whatever the others are.

        A spike is above the recent maximum and well above the recent median. The values that stay
        in those two windows bound both from below.
        """
        count = len(self._values)
        if not count:
            return math.inf
        if count < _FIRST_STEPS or count < _SETTLED_STEPS < count + HORIZON:
            return -math.inf  # The early outliers are about to be clamped.
        staying = list(islice(reversed(self._values), _RECENT - HORIZON + 1))
        highest = max(staying[: _BLOCK - HORIZON + 1])
        if count < _RECENT:
            return highest
        usual = sorted(staying)[_RECENT // 2 - HORIZON]
        return max(highest, usual + (self._thresholds.min_ratio - 1) * abs(usual))

    def clear(self) -> None:
        self._values.clear()

    def _clamp_early_outliers(self, ratio: float) -> None:
        """Clamp spikes among the first values, which were not judged and would hide later ones."""
        values = list(self._values)
        for index, value in enumerate(values):
            neighbours = (
                values[max(0, index - _NEIGHBOURS) : index]
                + values[index + 1 : index + 1 + _NEIGHBOURS]
            )
            if value > ratio * max(neighbours) > 0:
                self._values[index] = max(neighbours)

    def _recent_max(self) -> float:
        return max(islice(reversed(self._values), _BLOCK))

    def _gross_limit(self) -> float:
        """Few values say little of a tail, so the limit grows with the square of their spread."""
        sizes = list(map(abs, self._values))
        if not median(sizes):
            return math.inf
        factor = self._thresholds.gross if min(self._values) > 0 else NORM.gross
        limit = max(sizes) * max(factor, min(max(sizes) / median(sizes), 1e30) ** 2)
        return max(limit, self._thresholds.negligible * (self._first_level or 0))

    def _limit(self, usual: float, first_level: float) -> float:
        """Return the highest value that is not a spike."""
        values, thresholds = list(self._values), self._thresholds
        ends = range(len(values), _BLOCK - 1, -_BLOCK)
        blocks = [values[-_RECENT:], *(values[end - _BLOCK : end] for end in ends)]
        ranges = [(median(block), max(block)) for block in blocks]
        severe = thresholds.severe * first_level
        if min(values) <= 0:  # Ratios mean nothing for a loss that changes its sign.
            return usual + max(
                _SPREAD_FACTOR
                * max(block_max - block_median for block_median, block_max in ranges),
                severe,
            )
        ratio = min(max(block_max / block_median for block_median, block_max in ranges), 1e30)
        by_range = min(usual * ratio**_RATIO_POWER, max(_RATIO_FACTOR * usual * ratio, severe))
        return max(by_range, thresholds.min_ratio * usual, thresholds.negligible * first_level)


class SpikeDetector:
    """Detects the spikes of one optimizer's loss and gradient norm.

    A spike does not enter the normal range, unless the run stays at that level.
    """

    def __init__(self, accepts_new_levels: bool) -> None:
        self.begins_episode = False
        """Whether the latest spike was the first of its episode."""
        self._accepts_new_levels = accepts_new_levels
        self._loss = Series("loss", LOSS)
        self._norm = Series("gradient norm", NORM)
        self._clipped_norm = Series("gradient norm, as the optimizer got it,", NORM)
        self._batch_sizes: deque[float] = deque(maxlen=_BLOCK)
        self.consecutive_spikes = 0
        self._calm_steps = _CALM_STEPS

    def restart(self) -> None:
        for series in (self._loss, self._norm, self._clipped_norm):
            series.clear()

    def bounds(self) -> tuple[float, float]:
        """The `Series.bound` of the loss and of the gradient norm."""
        return self._loss.bound(), min(self._norm.bound(), self._clipped_norm.bound())

    def add_calm(self, steps: list[Measures]) -> None:
        """Record steps that lay within the bounds, as `judge` would."""
        if not steps:
            return
        _, _, losses, norms, _, _, are_clipped, rows, *_ = zip(*steps, strict=True)
        if len({*rows, *self._batch_sizes}) > 1 or any(are_clipped):
            for levels in steps:
                self.judge(levels)
            return
        self._batch_sizes.extend(rows)
        self.consecutive_spikes = 0
        self._calm_steps += len(steps)
        self._loss.add_all(list(filter(_IS_KNOWN, losses)))
        self._norm.add_all(list(norms))

    def judge(self, levels: Measures) -> list[Outlier]:
        """Return the step's outliers, the loss first. If there are none, record its values."""
        norm = self._clipped_norm if levels.is_after_clipping else self._norm
        pairs = (self._loss, levels.loss), (norm, levels.gradient_norm)
        known = [
            (series, value) for series, value in pairs if value is not None and math.isfinite(value)
        ]
        self._batch_sizes.append(levels.rows)
        usual_rows = sorted(self._batch_sizes)[len(self._batch_sizes) // 2]
        is_short = 0 < levels.rows < _SHORT_BATCH * usual_rows
        leniency = usual_rows / levels.rows if is_short else 1
        outliers = [
            outlier for series, value in known if (outlier := series.check(value, leniency))
        ]
        # In a fresh run's first steps, the norm alone may leap without any cause.
        is_fresh = levels.step == levels.number < _MIN_STEPS
        if not outliers or (is_fresh and outliers[0].label != self._loss.label):
            outliers = []
            self.consecutive_spikes = 0
            self._calm_steps += 1
            for series, value in known:
                series.add(value, is_short)
            return outliers
        self.begins_episode = self._calm_steps >= _CALM_STEPS
        self.consecutive_spikes += 1
        self._calm_steps = 0
        if self.consecutive_spikes >= _SPIKES_UNTIL_NEW_LEVEL and self._accepts_new_levels:
            self.restart()
        return outliers
