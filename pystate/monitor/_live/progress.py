"""Follows the learning rate, loss, gradient norm and largest weight, to describe a divergence."""

import math
from collections import deque
from statistics import median

from pystate._common.text import table
from pystate.monitor._live.damage import GroupScan
from pystate.monitor._live.levels import StepLevels

_STEPS_KEPT = 64
_STEPS_SHOWN = 6
_CLIMB_FACTOR = 20  # A loss or a norm has climbed once it is this many times its earlier value.
# A run has diverged if its largest weight grew by either factor: within the kept steps, or in all.
_RECENT_GROWTH_FACTOR = 5
_TOTAL_GROWTH_FACTOR = 100


def _finite_magnitudes(values: list[float | None]) -> list[float]:
    return [abs(value) for value in values if value is not None and math.isfinite(value)]


class Progress:
    """The levels and the largest weights of the latest steps."""

    def __init__(self, weights: GroupScan) -> None:
        self._steps: deque[StepLevels] = deque(maxlen=_STEPS_KEPT)
        self._weights = weights
        self._first_weight: float | None = weights.largest
        self._largest_weights: deque[float | None] = deque([weights.largest], maxlen=_STEPS_KEPT)

    def add(self, levels: StepLevels, weights: GroupScan) -> None:
        """Record an update. `weights` is the latest scan, which may be from an earlier step."""
        self._steps.append(levels)
        is_new = weights is not self._weights
        self._weights = weights
        self._largest_weights.append(weights.largest if is_new else None)
        if is_new and self._first_weight is None:
            self._first_weight = weights.largest

    def restart(self, weights: GroupScan) -> None:
        """Forget the earlier steps, which show no trend once a checkpoint has been loaded."""
        self._steps.clear()
        self._largest_weights.clear()
        self._weights = weights
        self._first_weight = None

    def table(self) -> str:
        """The last few steps as a text table."""
        rows = []
        for levels in list(self._steps)[-_STEPS_SHOWN:]:
            values = levels.rate, levels.loss, levels.gradient_norm
            cells = ["" if value is None else f"{value:.3g}" for value in values]
            rows.append((str(levels.step), *cells))
        return table([("step", "rate", "loss", "gradient norm"), *rows], right=range(4))

    @property
    def rate(self) -> float | None:
        return self._steps[-1].rate if self._steps else None

    def describe_climb(self) -> str | None:
        """A sentence, if the loss or the gradient norm was climbing before the last step."""
        climbs = []
        for label, field in (("loss", "loss"), ("gradient norm", "gradient_norm")):
            values = [getattr(levels, field) for levels in self._steps]
            finite = _finite_magnitudes(values)
            # A spike in the faulty step alone is not a climb: a bad batch can cause that.
            before = _finite_magnitudes(values[:-1])
            if len(before) >= 2:
                usual = median(before[: (len(before) + 1) // 3])
                if usual > 0 and min(max(before[-2:]), max(finite[-2:])) >= _CLIMB_FACTOR * usual:
                    climbs.append(f"the {label} from {usual:.3g} to {max(finite[-3:]):.3g}")
        return f"The run had been climbing: {', and '.join(climbs)}." if climbs else None

    def have_weights_moved(self, weights: GroupScan) -> bool:
        """Whether the largest weight has grown. If it has not, the data made the loss climb."""
        return self._first_weight is not None and weights.largest > 1.5 * self._first_weight

    def describe_growth(self, weights: GroupScan) -> str | None:
        """A sentence, if the weights look like those of a run that has diverged."""
        recent = next((largest for largest in self._largest_weights if largest is not None), None)
        for earlier, factor in (
            (self._first_weight, _TOTAL_GROWTH_FACTOR),
            (recent, _RECENT_GROWTH_FACTOR),
        ):
            if earlier is not None and weights.largest > factor * max(earlier, 1):
                return (
                    f"The largest weight has grown from {earlier:.3g} to {weights.largest:.3g}, in "
                    f"{weights.names()[weights.place_of_largest]}."
                )
        return None
