"""Recovers the factor by which the gradients were clipped, from a few small gradients.

These probes are measured at the end of backward, and again at the optimizer's step. Clipping by
norm multiplies all gradients by one factor, so the other gradients need no second pass.
"""

import math
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from statistics import median

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pystate.kernels._backend import start_norms_of
from pystate.kernels._norms import Norms, finish_norms, norms_on_cpu
from pystate.monitor._stacks.optimizers import WatchedOptimizer

PROBE_COUNT = 4
_MAX_PROBE_ELEMENTS = 1 << 18
_MAX_RATIO_SPREAD = 1.02  # This allows for the rounding of a gradient in bf16.
_STEPS_BETWEEN_CHOICES = 128
_GRADIENT = attrgetter("grad")


class Probes:
    """One optimizer's probes. Call its methods under `unobserved`."""

    def __init__(self, watched: WatchedOptimizer) -> None:
        self.indices: list[int] = []
        """The probes' places among the optimizer's gradients."""
        self.before: bytes | list[Tensor] | None = None
        """Their norms at the end of the latest backward: a table, or one for each device."""
        self._watched = watched
        self._parameters: list[Tensor] | None = None
        self._misses = self._versions = 0

    def measure(self) -> None:
        if self._parameters is None:
            self._choose()
        if self._parameters:
            gradients = tuple(map(_GRADIENT, self._parameters))
            self.before = norms_on_cpu(gradients) or start_norms_of(gradients)
            self._versions = sum(map(getattr, gradients, repeat("_version"), repeat(-1)))

    def if_changed(self) -> tuple[Tensor | None, ...] | None:
        """The gradients, if they have been cleared or written to since the latest backward."""
        gradients = tuple(map(_GRADIENT, self._parameters or ()))
        is_same = self._versions == sum(getattr(one, "_version", -1) for one in gradients)
        return None if is_same else gradients

    def norms_after_backward(self) -> Norms | None:
        """The probes' norms at the end of the latest backward. On a GPU this waits."""
        if isinstance(self.before, list):
            return finish_norms([table.cpu() for table in self.before], 0)
        return Norms(self.before) if self.before else None

    def note_miss(self, largest: NDArray[np.float64]) -> None:
        """The factor is unknown, perhaps because the probes had no gradient. So try others."""
        if not largest.any():  # In an empty update, no other would do better.
            return
        self._misses += 1
        if self._misses.bit_count() == 1 or self._misses % _STEPS_BETWEEN_CHOICES == 0:
            self._choose(largest)

    def _choose(self, largest: NDArray[np.float64] | None = None) -> None:
        """Choose the smallest parameter in each quarter of the model, of those with a gradient."""
        parameters = self._watched.parameters() if self._watched.has_gradients_by_parameter else []
        small = [
            index
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad and 0 < parameter.numel() <= _MAX_PROBE_ELEMENTS
            if largest is None or largest[index]
        ]
        length = max(1, math.ceil(len(small) / PROBE_COUNT))
        parts = (small[start : start + length] for start in range(0, len(small), length))
        self.indices = [min(part, key=lambda index: parameters[index].numel()) for part in parts]
        self._parameters = [parameters[index] for index in self.indices]


def clip_factor(before: Sequence[float], after: Sequence[float]) -> float | None:
    """The ratio of the probes' norms, or None unless they agree on a positive, finite ratio.

    The arguments are their sums of squares.
    """
    if before == after and 0 < sum(before) < math.inf:
        return 1.0
    ratios = [math.sqrt(now / then) for then, now in zip(before, after, strict=False) if then > 0]
    if not (ratios and sum(ratios) < math.inf and min(ratios) > 0):
        return None
    return median(ratios) if max(ratios) <= _MAX_RATIO_SPREAD * min(ratios) else None
