"""Losses that are still on a GPU. Reading each at once would stall the GPU in every batch."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_UNREAD = 4096


class UnreadLosses:
    """Queues each loss with what is to be done with its value, until a mean is needed."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._uses: list[Callable[[float], None]] = []

    def add(self, loss: Tensor, use: Callable[[float], None]) -> None:
        if len(self._losses) == _MOST_UNREAD:
            self.read()
        # The copy is safe from later writes, such as those of a CUDA graph.
        self._losses.append(loss.detach().reshape(()).clone())
        self._uses.append(use)

    def read(self) -> None:
        """Wait once for all the losses, and pass them on in their order."""
        if not self._losses:
            return
        losses, uses = self._losses, self._uses
        self._losses, self._uses = [], []
        values = torch.stack([loss.to(losses[0].device) for loss in losses]).tolist()
        for use, value in zip(uses, values, strict=True):
            use(value)
