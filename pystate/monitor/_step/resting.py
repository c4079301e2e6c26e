"""Lists the weights that no watched optimizer updates, and shares their scans among the samples."""

import weakref

from torch import Tensor, nn

from pystate._common.distributed import local
from pystate.monitor._step.inventory import Inventory

OF_A_COPY = " of a module shaped like the model"
_BYTES_PER_TURN = 256 << 20


class RestingWeights:
    """Frozen weights, those that are copied from master weights, and the weights of `copies`."""

    def __init__(self, inventory: Inventory) -> None:
        self.copies: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """Modules outside the model that follow it, as an EMA does, by their ids."""
        self._inventory, self._next = inventory, 0

    def all(self) -> dict[str, Tensor]:
        """The weights by name. Call this under `unobserved`."""
        weights = self._inventory.model_index.parameters()
        for number, copy in enumerate(list(self.copies.values())):
            suffix = OF_A_COPY + (f" ({number + 1})" if number else "")
            weights |= {name + suffix: weight for name, weight in copy.named_parameters()}
        trained = {id(one) for watched in self._inventory.optimizers for one in watched.trained()}
        return {name: weight for name, weight in weights.items() if id(weight) not in trained}

    def next_turn(self) -> dict[str, Tensor]:
        weights = list(self.all().items())
        turn: dict[str, Tensor] = {}
        nbytes = 0
        while len(turn) < len(weights) and nbytes < _BYTES_PER_TURN:
            name, weight = weights[self._next % len(weights)]
            turn[name], self._next = weight, self._next + 1
            nbytes += local(weight).numel() * weight.element_size()
        return turn
