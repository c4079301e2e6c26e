"""Recovers the factor by which the gradients were clipped, from a few small gradients.

These probes are measured at the end of backward, and again at the optimizer's step. Clipping by
norm multiplies all gradients by one factor, so the other gradients need no second pass.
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
_MAX_PROBE_ELEMENTS = 1 << 18
_MAX_RATIO_SPREAD = 1.02  # This allows for the rounding of a gradient in bf16.


class GradientProbes:
    """Chooses each optimizer's probes, and measures them when backward ends."""

    def __init__(self, optimizers: list[WatchedOptimizer]) -> None:
        self._optimizers = optimizers
        self._chosen: dict[WatchedOptimizer, list[Tensor]] = {}
        self._tables: dict[WatchedOptimizer, list[Tensor]] = {}
        self._graph_task_id = -1

    @never_compiled
    def during_backward(self) -> None:
        """Measure the probes when this backward ends. Of several in a step, the last one counts."""
        task_id = torch_internals.current_graph_task_id()
        if task_id not in (-1, self._graph_task_id):
            self._graph_task_id = task_id
            queue = torch_internals.autograd_engine.queue_callback
            # The second callback runs after those in which DDP and FSDP finish their reductions.
            queue(lambda: queue(self._measure))

    def take(self, watched: WatchedOptimizer) -> tuple[list[Tensor], list[Tensor | None]]:
        """The probes' norms from the end of backward, and their gradients as they are now."""
        return self._tables.pop(watched, []), self._gradients(watched)

    def choose(self, watched: WatchedOptimizer, largest: NDArray[np.float64] | None = None) -> None:
        """Choose the smallest parameter in each quarter of the model as a probe.

        `largest` holds each gradient's largest magnitude. If it is given, parameters whose gradient
        was 0 are left out.
        """
        parameters = watched.parameters() if watched.has_gradients_by_parameter else []
        if largest is not None and parameters:
            parameters = [parameters[index] for index in largest.nonzero()[0]]
        with unobserved():
            small = [
                param
                for param in parameters
                if param.requires_grad and 0 < param.numel() <= _MAX_PROBE_ELEMENTS
            ]
            length = max(1, math.ceil(len(small) / PROBE_COUNT))
            parts = (small[start : start + length] for start in range(0, len(small), length))
            self._chosen[watched] = [min(part, key=Tensor.numel) for part in parts]

    def _gradients(self, watched: WatchedOptimizer) -> list[Tensor | None]:
        gradients = [parameter.grad for parameter in self._chosen.get(watched, ())]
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
    """The ratio of the probes' norms, or None unless they agree on a positive, finite ratio."""
    ratios = [now / then for then, now in zip(before, after, strict=True) if then > 0]
    if not (ratios and all(0 < ratio < math.inf for ratio in ratios)):
        return None
    return median(ratios) if max(ratios) <= _MAX_RATIO_SPREAD * min(ratios) else None
