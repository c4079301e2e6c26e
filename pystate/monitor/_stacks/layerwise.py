"""The adapter for transformers' LayerWiseDummyOptimizer, which updates during backward."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from pystate._common.model_index import ModelIndex
from pystate._common.tracing import is_replaying
from pystate.monitor._records.scans import StepScans
from pystate.monitor._stacks.optimizers import Groups, StepListener, WatchedOptimizer

_IN_BACKWARD = (
    "The optimizer steps inside backward, so an update cannot be stopped or replayed. A fault "
    'raises after it has reached the weights, also with on_fault="skip". To have it blamed, use an '
    "optimizer that steps after backward."
)


class WatchedLayers(WatchedOptimizer):
    """Adapts a dummy optimizer that stands for one real optimizer per parameter.

    Each gradient is scanned just before it is applied. The scans are read at the dummy's step.
    """

    can_stop_update = False
    replay_obstacle = "the updates in backward have already changed the weights."

    def __init__(self, optimizer: Any, model_index: ModelIndex) -> None:
        super().__init__(optimizer, model_index)
        self._layer_optimizers: dict[Tensor, Any] = optimizer.optimizer_dict
        self._scans = StepScans()
        self._nonfinite: set[int] = set()

    def parts(self) -> list[Any]:
        return [self.optimizer, *self._layer_optimizers.values()]

    def blind_spots(self) -> list[str]:
        return [_IN_BACKWARD]

    def hook(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        return super().hook(listener) + [
            optimizer.register_step_pre_hook(partial(self._scan_gradient, index, parameter))
            for index, (parameter, optimizer) in enumerate(self._layer_optimizers.items())
        ]

    def parameters(self) -> list[Tensor]:
        return list(self._layer_optimizers)

    def gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._layer_optimizers]

    def groups(self) -> Groups:
        return ()

    def has_applied_nonfinite_gradients(self) -> bool:
        scans = self._scans.take()[0].of("gradient")
        self._nonfinite |= {index for index, scan in scans.items() if not scan.finite}
        return bool(self._nonfinite)

    def applied_nonfinite_gradients(self) -> list[str]:
        indices, self._nonfinite = self._nonfinite, set()
        return self.gradient_names(sorted(indices)) if indices else []

    def has_any_gradient(self) -> bool:
        # Every backward clears the gradients, so their absence does not mean an abandoned step.
        return True

    def states_of(self, parameters: list[Tensor]) -> list[Any]:
        return [
            self._layer_optimizers[parameter].state.get(parameter, {}) for parameter in parameters
        ]

    def _scan_gradient(self, index: int, parameter: Tensor, *_: object) -> None:
        if not is_replaying():
            self._scans.add_each("gradient", [(index, parameter.grad)])
