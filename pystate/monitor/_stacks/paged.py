"""The adapter for bitsandbytes' paged optimizers, whose large state is in CUDA managed memory."""

from typing import Any

from torch import Tensor

from pystate.monitor._stacks.optimizers import WatchedOptimizer


class WatchedPages(WatchedOptimizer):
    """Leaves paged state out of the scans, because scanning would pull it to the host."""

    shows_state = False

    def blind_spots(self) -> list[str]:
        return [
            "The optimizer's paged state is not scanned, as that would pull it to the host in "
            "every step. A fault there is seen once it reaches a weight. Use an optimizer that is "
            "not paged to have it scanned."
        ]

    def states_of(self, parameters: list[Tensor]) -> list[Any]:
        return [
            {key: value for key, value in state.items() if not getattr(value, "is_paged", False)}
            for state in super().states_of(parameters)
        ]
