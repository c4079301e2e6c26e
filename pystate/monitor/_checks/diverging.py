"""Detects a loss that climbs steadily, which the spike rule takes for a trend and follows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pystate._common.alert_kinds import DIVERGING
from pystate.monitor._checks.check import Check, View
from pystate.monitor._checks.wording import describe_rate
from pystate.monitor._records.alert import Alert, Note
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._step.inventory import Inventory
from pystate.monitor._step.run_log import LOSS, NORM, RATE

_FIRST_UPDATES = 8
# A loss has diverged at this many times its first level, or at the other two factors together: of
# its first level and of its lowest. A GAN's loss may rise tenfold in a healthy run.
_ABOVE_FIRST, _ABOVE_BOTH = 30, (3, 100)
# Where the loss is unseen or not positive, the gradient norm must grow by this, and to this size.
_NORM_FACTOR, _LEAST_NORM = 1000, 100
_FURTHER_IF_ACTING = 1000  # In RL, the values to be learnt grow as the policy improves.
_BLOCK_SIZES, _BLOCKS = (2, 4, 8, 16, 32, 64, 128, 256, 500), 4
# In a steady climb each block's median is above the last, and no one rise is most of the whole.
_LEAST_RISE, _LEAST_CLIMB, _LARGEST_SHARE = 1.15, 4, 0.7


class _Levels(NamedTuple):
    """The medians of a run's first updates, and its lowest loss. NaN stands for none."""

    loss: float = math.nan
    norm: float = math.nan
    lowest: float = math.nan
    reported: float = 0

    @property
    def has_positive_loss(self) -> bool:
        return self.loss > 0 and self.lowest > 0

    @property
    def limits(self) -> Limits:
        if self.has_positive_loss:
            both = max(_ABOVE_BOTH[0] * self.loss, _ABOVE_BOTH[1] * self.lowest)
            return Limits(loss=max(min(_ABOVE_FIRST * self.loss, both), self.reported))
        norm = max(_NORM_FACTOR * self.norm, _LEAST_NORM, self.reported)
        return Limits(gradient_norm=norm if self.norm > 0 else math.inf)

    def is_back_at(self, row: NDArray[np.float64]) -> bool:
        """Whether a run that has diverged is sound again, as after a rollback or in a new trial."""
        now, first = (row[LOSS], self.loss) if self.has_positive_loss else (row[NORM], self.norm)
        return bool(now <= _ABOVE_BOTH[0] * first)


class Diverging(Check):
    """It takes its levels from the sampled steps, and looks in between only above them."""

    kinds = (DIVERGING,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._limits = Limits()  # These follow from the latest look.
        self._reported_at: dict[type, int] = {}

    def applies(self, inventory: Inventory) -> bool:
        return any(watched.has_gradient_norm for watched in inventory.optimizers)

    def limits(self, view: View) -> Limits:
        return self._limits

    def look(self, view: View) -> Iterator[Alert]:
        if view.watched is None:
            return
        track = view.track
        levels, curve = track.memories.get(self, _Levels()), track.curve()
        if math.isnan(levels.norm) and len(curve) >= _FIRST_UPDATES:
            first = curve[:_FIRST_UPDATES]
            levels = levels._replace(loss=_median(first[:, LOSS]), norm=_median(first[:, NORM]))
        lowest = float(np.fmin(levels.lowest, _median(curve[-_FIRST_UPDATES:, LOSS])))
        if levels.reported == math.inf and levels.is_back_at(curve[-1]):
            levels = levels._replace(reported=0)
        levels = track.memories[self] = levels._replace(lowest=lowest)
        limits = self._limits = levels.limits
        by_loss = limits.loss < math.inf
        column, limit = (LOSS, limits.loss) if by_loss else (NORM, limits.gradient_norm)
        if not (len(curve) and curve[-1, column] > limit):
            return
        # A run that stays high without climbing is looked at only now and then.
        self._limits = Limits(due=view.measures.number + _FIRST_UPDATES // 2)
        climbed = next(filter(None, (_climb(curve[:, column], limit, n) for n in _BLOCK_SIZES)), 0)
        if not climbed or (curve[-climbed:, RATE] == 0).all():  # Then the data have changed.
            return
        now, before = float(curve[-1, column]), levels.lowest if by_loss else levels.norm
        next_limit = _FURTHER_IF_ACTING * _ABOVE_FIRST * (levels.loss if by_loss else levels.norm)
        is_harmless = view.is_acting and now < next_limit
        track.memories[self] = levels._replace(reported=next_limit if is_harmless else math.inf)
        self._limits = track.memories[self].limits
        kind, step = Note if is_harmless else Alert, view.measures.step
        # Several optimizers of one model diverge together.
        if step - self._reported_at.get(kind, -math.inf) > climbed:
            self._reported_at[kind] = step
            label = "loss" if by_loss else "gradient norm"
            text = (
                f"The {label} has climbed from {before:.3g} to {now:.3g}, steadily over the last "
                f"{climbed} updates. {_advice(view, curve[-climbed:, RATE], is_harmless)}"
            )
            yield kind(DIVERGING, step, [], text, severity=now / before)


def _median(values: NDArray[np.float64]) -> float:
    finite = sorted(filter(math.isfinite, values.tolist()))
    return finite[len(finite) // 2] if finite else math.nan


def _climb(values: NDArray[np.float64], limit: float, size: int) -> int:
    """The length of the last blocks of this size, if they climb steadily past the limit; or 0."""
    if len(values) < _BLOCKS * size or not _median(values[-_BLOCKS:]) > limit:
        return 0
    medians = np.array(list(map(_median, values[-_BLOCKS * size :].reshape(_BLOCKS, size))))
    if not (medians > 0).all():
        return 0
    rises = np.diff(np.log(medians))
    is_steady = rises.min() >= math.log(_LEAST_RISE) and rises.max() <= _LARGEST_SHARE * rises.sum()
    return _BLOCKS * size if is_steady and rises.sum() >= math.log(_LEAST_CLIMB) else 0


def _advice(view: View, rates: NDArray[np.float64], is_harmless: bool) -> str:
    lowest = min((rate for rate in view.measures.rates if rate is not None), default=None)
    if lowest is not None and lowest < 0:
        return f"The learning rate is negative, at {lowest:.3g}. Look at where its schedule ends."
    if is_harmless:
        return "That is usual where the model collects its own data, as in reinforcement learning."
    if lowest is None:
        return "Look at the size of the updates, and at the sign of the loss."
    return f"{describe_rate(rates[0], rates[-1])} Lower it, or look at the sign of the loss."
