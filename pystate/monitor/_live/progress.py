"""The rate, the loss and the gradient norm of the latest steps, which show a divergence."""

import math
from collections import deque
from statistics import median

from pystate._common.text import table
from pystate.monitor._live.damage import GroupScan
from pystate.monitor._live.levels import StepLevels

_STEPS_KEPT, _STEPS_SHOWN = 64, 6
_CLIMB = 20  # A level has climbed once it is this many times what it used to be.
# The weights of a run that has diverged grow so many times: within the kept steps, and in all.
_QUICK_GROWTH, _GROWTH = 5, 100


class Progress:
    def __init__(self, weights: GroupScan) -> None:
        self._steps: deque[StepLevels] = deque(maxlen=_STEPS_KEPT)
        self._weights = weights
        self._first_weight: float | None = weights.largest
        self._largest_weights: deque[float | None] = deque([weights.largest], maxlen=_STEPS_KEPT)

    def add(self, levels: StepLevels, weights: GroupScan) -> None:
        """`weights` is the latest scan of them, which may be from an earlier step."""
        self._steps.append(levels)
        is_new, self._weights = weights is not self._weights, weights
        self._largest_weights.append(weights.largest if is_new else None)
        if is_new and self._first_weight is None:
            self._first_weight = weights.largest

    def restart(self, weights: GroupScan) -> None:
        """After a load, nothing that came before shows a trend."""
        self._steps.clear()
        self._largest_weights.clear()
        self._weights, self._first_weight = weights, None

    def table(self) -> str:
        rows = [
            (str(one.step), *("" if x is None else f"{x:.3g}" for x in one[1:4]))
            for one in list(self._steps)[-_STEPS_SHOWN:]
        ]
        return table([("step", "rate", "loss", "gradient norm"), *rows], right=range(4))

    @property
    def rate(self) -> float | None:
        return self._steps[-1].rate if self._steps else None

    def describe_climb(self) -> str | None:
        """A sentence, if the loss or the gradient norm was climbing before the last step."""
        climbs = []
        for label, field in (("loss", "loss"), ("gradient norm", "gradient_norm")):
            levels = [(x := getattr(one, field)) and abs(x) for one in self._steps]
            finite = [x for x in levels if x is not None and math.isfinite(x)]
            # One leap in the faulty step itself is no climb: a bad batch does that.
            before = [x for x in levels[:-1] if x is not None and math.isfinite(x)]
            if len(before) >= 2:
                usual = median(before[: (len(before) + 1) // 3])
                if usual > 0 and min(max(before[-2:]), max(finite[-2:])) >= _CLIMB * usual:
                    climbs.append(f"the {label} from {usual:.3g} to {max(finite[-3:]):.3g}")
        return f"The run had been climbing: {', and '.join(climbs)}." if climbs else None

    def have_weights_moved(self, weights: GroupScan) -> bool:
        """If they have not, it is the data that has made the loss climb."""
        return self._first_weight is not None and weights.largest > 1.5 * self._first_weight

    def describe_growth(self, weights: GroupScan) -> str | None:
        """A sentence, if the weights look like those of a run that has diverged."""
        recent = next((x for x in self._largest_weights if x is not None), None)
        for earlier, factor in ((self._first_weight, _GROWTH), (recent, _QUICK_GROWTH)):
            if earlier is not None and weights.largest > factor * max(earlier, 1):
                return (
                    f"The largest weight has grown from {earlier:.3g} to {weights.largest:.3g}, in "
                    f"{weights.names()[weights.place_of_largest]}."
                )
        return None
