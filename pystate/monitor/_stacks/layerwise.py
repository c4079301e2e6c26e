"""transformers' LayerWiseDummyOptimizer, behind which each parameter is updated in backward."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from pystate._common.model_index import ModelIndex
from pystate._common.tracing import is_replaying
from pystate.monitor._live.bounds import Groups
from pystate.monitor._live.optimizers import StepListener, WatchedOptimizer
from pystate.monitor._live.step_scans import StepScans

_IN_BACKWARD = (
    "The optimizer steps inside backward, so an update cannot be stopped or replayed. A fault "
    'raises after it has reached the weights, also with on_fault="skip". To have it blamed, use an '
    "optimizer that steps after backward."
)


class WatchedLayers(WatchedOptimizer):
    """Each gradient is scanned just before it is applied, and read at the dummy's step."""

    can_stop_update = False
    replay_obstacle = "the updates in backward have already changed the weights."

    def __init__(self, optimizer: Any, model_index: ModelIndex) -> None:
        super().__init__(optimizer, model_index)
        self._layers: dict[Tensor, Any] = optimizer.optimizer_dict
        self._scans = StepScans()

    def parts(self) -> list[Any]:
        return [self.optimizer, *self._layers.values()]

    def blind_spots(self) -> list[str]:
        return [_IN_BACKWARD]

    def hook(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        return super().hook(listener) + [
            layer.register_step_pre_hook(partial(self._scan_gradient, place, parameter))
            for place, (parameter, layer) in enumerate(self._layers.items())
        ]

    def parameters(self) -> list[Tensor]:
        return list(self._layers)

    def groups(self) -> Groups:
        return ()

    def spent_gradients(self) -> list[str]:
        scans = self._scans.take()[0].of("gradient")
        places = [place for place, found in scans.items() if not found.finite]
        return self.gradient_names(sorted(places)) if places else []

    def has_any_gradient(self) -> bool:
        return True  # They are cleared in every backward, so that shows no abandoned step.

    def states_of(self, parameters: list[Tensor]) -> list[Any]:
        return [self._layers[one].state.get(one, {}) for one in parameters]

    def _scan_gradient(self, place: int, parameter: Tensor, *_: object) -> None:
        if not is_replaying():
            self._scans.add_each("gradient", [(place, parameter.grad)])
