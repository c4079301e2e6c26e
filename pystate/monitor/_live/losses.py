"""The value of a step's loss, which is shown and followed. Its finiteness is scanned apart."""

from collections import defaultdict
from enum import IntEnum

from torch import Tensor

from pystate._common.distributed import local
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.outputs import ReturnedLoss

_MOST_VALUES = 256


class LossSource(IntEnum):
    """Of those that a step has, the first counts."""

    STEP_FUNCTION = 0
    CHECKED = 1
    ENGINE = 2
    MODEL = 3
    BACKWARD = 4
    """What backward starts from is divided for accumulation, and multiplied by a scaler."""


class LossValues:
    def __init__(self) -> None:
        self.added_up = {LossSource.BACKWARD}
        """These sources give parts of the step's loss. Of the others the mean is taken."""
        self.last_taken: Tensor | float | None = None
        self._values: dict[LossSource, list[tuple[Tensor | float, ReturnedLoss | None]]]
        self._values = defaultdict(list)

    def add(self, source: LossSource, loss: Tensor, returned: ReturnedLoss | None = None) -> None:
        """A scalar that the model has `returned` counts only if backward reaches it."""
        with unobserved():
            values, own = local(loss), self._values[source]
            if len(own) < _MOST_VALUES and has_memory(values) and values.is_floating_point():
                value = values if values.is_cpu and not values.ndim else values.float().mean()
                own.append((value.item() if value.is_cpu else value, returned))

    def take(self) -> tuple[Tensor | float | None, LossSource | None]:
        """It is a tensor where reading it would wait. Call it under `unobserved`."""
        by_source, self._values, self.last_taken = self._values, defaultdict(list), None
        for source in sorted(by_source):
            values = [
                x for x, returned in by_source[source] if not returned or returned.got_gradient
            ]
            if values and len({getattr(one, "device", None) for one in values}) == 1:
                total = sum(values[1:], values[0])
                self.last_taken = total if source in self.added_up else total / len(values)
                return self.last_taken, source
        return None, None
