"""Recovers the factor by which gradients were clipped, from a few small ones.

They are measured at the end of backward, and again at the step. Clipping by the norm multiplies all
gradients by one factor, so no second pass over the others is needed.
"""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pystate._common import torch_internals
from pystate.kernels._backend import start_norms_of
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.calls import never_compiled
from pystate.monitor._live.optimizers import WatchedOptimizer

PROBE_COUNT = 4
_MOST_ELEMENTS = 1 << 18
_AGREEMENT = 1.02  # This allows for the rounding of a gradient in bf16.


class GradientProbes:
    def __init__(self, optimizers: list[WatchedOptimizer]) -> None:
        self._optimizers = optimizers
        self._chosen: dict[WatchedOptimizer, list[Tensor]] = {}
        self._tables: dict[WatchedOptimizer, list[Tensor]] = {}
        self._backward = -1

    @never_compiled
    def during_backward(self) -> None:
        """Have them measured when it ends. Of several backwards in a step, the last counts."""
        backward = torch_internals.current_graph_task_id()
        if backward not in (-1, self._backward):
            self._backward, queue = backward, torch_internals.autograd_engine.queue_callback
            # The second callback runs after those in which DDP and FSDP finish their reductions.
            queue(lambda: queue(self._measure))

    def take(self, watched: WatchedOptimizer) -> tuple[list[Tensor], list[Tensor | None]]:
        """The tables of their norms at the end of backward, and the gradients as they are now."""
        return self._tables.pop(watched, []), self._gradients(watched)

    def choose(self, watched: WatchedOptimizer, largest: NDArray[np.float64] | None = None) -> None:
        """The smallest of each quarter of the model, among those whose gradient was not 0."""
        parameters = watched.parameters() if watched.has_gradients_by_parameter else []
        if largest is not None and parameters:
            parameters = [parameters[place] for place in largest.nonzero()[0]]
        with unobserved():
            small = [x for x in parameters if x.requires_grad and 0 < x.numel() <= _MOST_ELEMENTS]
            length = max(1, math.ceil(len(small) / PROBE_COUNT))
            parts = (small[start : start + length] for start in range(0, len(small), length))
            self._chosen[watched] = [min(part, key=Tensor.numel) for part in parts]

    def _gradients(self, watched: WatchedOptimizer) -> list[Tensor | None]:
        gradients = [one.grad for one in self._chosen.get(watched, ())]
        return gradients + [None] * (PROBE_COUNT - len(gradients))

    @never_compiled
    def _measure(self) -> None:
        with unobserved():
            for watched in self._optimizers:
                if watched not in self._chosen:
                    self.choose(watched)
                if self._chosen[watched]:
                    self._tables[watched] = start_norms_of(tuple(self._gradients(watched)))


def clip_factor(before: Sequence[float], after: Sequence[float]) -> float | None:
    """From the probes' norms. It is None unless they agree on one that is positive."""
    ratios = [now / then for then, now in zip(before, after, strict=True) if then > 0]
    if not (ratios and all(0 < x < math.inf for x in ratios)):
        return None
    return median(ratios) if max(ratios) <= _AGREEMENT * min(ratios) else None
