"""Estimates how far two correct runs may have drifted apart.

Recorded runs cannot be patched with each other's values, so their rounding errors add up.
"""

import math
from statistics import median

from pystate.comparison._recorded.distance import TensorDistance
from pystate.comparison._rounding import FINEST_EPS, TOLERANCE

_JUMP_FACTOR = 8  # An error originates where it is this many times the largest one before it.
_MAX_DRIFT = 0.5  # Rounding never explains a larger relative error.
_NEGLIGIBLE = 0.1  # A tensor counts as no smaller than this fraction of the median of its kind.
_NOISE = 0.1  # A gradient that is accepted despite this relative error holds only rounding noise.


class DriftTracker:
    """Tracks the largest errors that have been accepted as rounding.

    Each `_differs` method returns whether a distance is beyond rounding. If it is not, it raises
    the allowance for the tensors that follow.
    """

    def __init__(self) -> None:
        self.eps = FINEST_EPS
        self._forward_error = 0.0
        self._backward_error = 0.0
        self._min_rms: dict[str, float] = {}
        self._noisy_gradients: set[str] = set()

    def begin_iteration(self, distances: list[tuple[str, TensorDistance]]) -> None:
        """Takes all of an iteration's distances, each with the kind of its tensor."""
        self.eps = max([self.eps, *(distance.eps for _, distance in distances)])
        for wanted in ("weight", "gradient"):
            sizes = [
                distance.rms for kind, distance in distances if kind == wanted and distance.rms
            ]
            self._min_rms[wanted] = _NEGLIGIBLE * median(sizes) if sizes else 0

    def input_differs(self, distance: TensorDistance) -> bool:
        """Judges a tensor that the run has not computed: an input, or an initial weight."""
        if distance.is_beyond_a_cast:
            return True
        self._forward_error = max(self._forward_error, distance.relative())
        return False

    def activation_differs(self, distance: TensorDistance) -> bool:
        relative = distance.relative()
        if distance.is_integer:  # Rounding may change a choice, such as that of an expert.
            return relative > (_error_from_flips(self._forward_error) if distance.numel > 1 else 0)
        allowed = max(TOLERANCE * self.eps, _JUMP_FACTOR * self._forward_error)
        if relative > min(allowed, _MAX_DRIFT):
            return True
        self._forward_error = max(self._forward_error, relative)
        return False

    def gradient_differs(self, name: str, distance: TensorDistance) -> bool:
        # Backward's sums cancel more than forward's, and a ReLU near 0 may have switched.
        rounding = max(2 * TOLERANCE * self.eps, min(64 * self.eps, 1e-4))
        allowed = max(rounding, _error_from_flips(self._forward_error))
        relative = distance.relative(self._min_rms["gradient"])
        if relative > min(allowed, _MAX_DRIFT):
            return True
        self._backward_error = max(self._backward_error, relative)
        # The gradient of attention's key bias is only noise, and is often fused with the query's
        # and the value's.
        if distance.relative() > _NOISE or (distance.absolute and name.endswith("bias")):
            self._noisy_gradients.add(name)
        return False

    def weight_differs(self, name: str, distance: TensorDistance, update_norm: float) -> bool:
        """Judges a parameter, which has changed by `update_norm` since the last iteration."""
        # Adam takes a full step in the direction of a gradient's sign, even if that is only noise.
        is_noise = name in self._noisy_gradients and (self.eps < 1e-4 or name.endswith("bias"))
        update_share = 2 if is_noise else min(_error_from_flips(self._backward_error), _MAX_DRIFT)
        min_rms = self._min_rms["weight"]
        drift = 2 * self._forward_error * max(distance.norm, min_rms * math.sqrt(distance.numel))
        if distance.absolute > distance.eps * distance.norm + drift + update_share * update_norm:
            return True
        self._forward_error = max(self._forward_error, distance.relative(min_rms))
        return False


def _error_from_flips(error: float) -> float:
    """The relative L2 error that results when an error of this size flips signs or choices.

    It flips about that fraction of them, and the L2 norm takes the square root of the fraction.
    """
    return 3 * math.sqrt(error)
