"""bitsandbytes' paged optimizers, whose large state lies in managed memory."""

from typing import Any

from torch import Tensor

from pystate.monitor._live.optimizers import WatchedOptimizer


class WatchedPages(WatchedOptimizer):
    shows_state = False

    def blind_spots(self) -> list[str]:
        return [
            "The optimizer's paged state is not scanned, as that would pull it to the host in "
            "every step. A fault there is seen once it reaches a weight. Use an optimizer that is "
            "not paged to have it scanned."
        ]

    def states_of(self, parameters: list[Tensor]) -> list[Any]:
        return [
            {key: one for key, one in state.items() if not getattr(one, "is_paged", False)}
            for state in super().states_of(parameters)
        ]
