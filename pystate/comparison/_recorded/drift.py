"""How far two right runs may have drifted apart. Nothing is handed over, so rounding adds up."""

import math
from statistics import median

from pystate.comparison._recorded.gaps import Gap
from pystate.comparison._rounding import FINEST_EPS, TOLERANCE

_LEAP = 8  # An error is born where it is so many times the largest before it.
_MOST = 0.5  # No rounding explains more than this.
_NEGLIGIBLE = 0.1  # A tensor counts as no smaller than this share of a usual one of its kind.
_NOISE = 0.1  # A gradient that differs by this much and is still negligible is rounding alone.


class Drift:
    """Each `in_` method returns whether a gap is beyond rounding, and otherwise takes it in."""

    def __init__(self) -> None:
        self.eps = FINEST_EPS
        self._forward = self._backward = 0.0
        self._least_rms: dict[str, float] = {}
        self._noisy: set[str] = set()

    def begin(self, gaps: list[tuple[str, Gap]]) -> None:
        """With all of an iteration's, by their kinds."""
        self.eps = max([self.eps, *(gap.eps for _, gap in gaps)])
        for kind in ("weight", "gradient"):
            sizes = [gap.rms for own, gap in gaps if own == kind and gap.rms]
            self._least_rms[kind] = _NEGLIGIBLE * median(sizes) if sizes else 0

    def in_given(self, gap: Gap) -> bool:
        """An input, or a weight at the start."""
        if not gap.is_beyond_a_cast:
            self._forward = max(self._forward, gap.relative())
        return gap.is_beyond_a_cast

    def in_forward(self, gap: Gap) -> bool:
        if gap.is_integer:  # Rounding may change a choice, such as that of an expert.
            return gap.relative() > (_flips(self._forward) if gap.numel > 1 else 0)
        allowed = max(TOLERANCE * self.eps, _LEAP * self._forward)
        if not (differs := gap.relative() > min(allowed, _MOST)):
            self._forward = max(self._forward, gap.relative())
        return differs

    def in_gradient(self, name: str, gap: Gap) -> bool:
        # Its sums cancel more than those of forward, and a ReLU near 0 may have switched.
        least = max(2 * TOLERANCE * self.eps, min(64 * self.eps, 1e-4))
        relative = gap.relative(self._least_rms["gradient"])
        if not (differs := relative > min(max(least, _flips(self._forward)), _MOST)):
            self._backward = max(self._backward, relative)
            # The gradient of a key's bias is only noise, and is often fused with two true ones.
            if gap.relative() > _NOISE or (gap.distance and name.endswith("bias")):
                self._noisy.add(name)
        return differs

    def in_weight(self, name: str, gap: Gap, update: float) -> bool:
        """`update` is the norm of its change since the last iteration."""
        # Adam makes a whole step of a gradient's sign, even if that is only noise.
        is_noise = name in self._noisy and (self.eps < 1e-4 or name.endswith("bias"))
        share = 2 if is_noise else min(_flips(self._backward), _MOST)
        drift = 2 * self._forward * max(gap.norm, self._least_rms["weight"] * math.sqrt(gap.numel))
        if not (differs := gap.distance > gap.eps * gap.norm + drift + share * update):
            self._forward = max(self._forward, gap.relative(self._least_rms["weight"]))
        return differs


def _flips(error: float) -> float:
    """An error of this size flips such a share of the signs, and the L2 norm takes its root."""
    return 3 * math.sqrt(error)
