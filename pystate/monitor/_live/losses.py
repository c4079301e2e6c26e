"""Collects the value of a step's loss, for curves and alerts. Other code scans it for NaN."""

from collections import defaultdict
from enum import IntEnum

from torch import Tensor

from pystate._common.distributed import local
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._live.outputs import ReturnedLoss

_MAX_VALUES_PER_SOURCE = 256


class LossSource(IntEnum):
    """Where a loss was seen. If a step has several sources, the lowest-numbered one is used."""

    STEP_FUNCTION = 0
    CHECKED = 1
    """The user passed it to `check`."""
    ENGINE = 2
    """The optimizer runs backward itself, and reported it."""
    MODEL = 3
    BACKWARD = 4
    """Backward started from it. It may be divided for accumulation, and scaled by a GradScaler."""


class LossValues:
    """The losses that have been seen since the last update, by source."""

    def __init__(self) -> None:
        self.added_up = {LossSource.BACKWARD}
        """The sources whose values are summed. The values of other sources are averaged."""
        self.last_taken: Tensor | float | None = None
        self._values: dict[LossSource, list[tuple[Tensor | float, ReturnedLoss | None]]]
        self._values = defaultdict(list)

    def add(self, source: LossSource, loss: Tensor, returned: ReturnedLoss | None = None) -> None:
        """Record a loss. A scalar that the model `returned` counts only if backward reaches it."""
        with unobserved():
            values = local(loss)
            recorded = self._values[source]
            if (
                len(recorded) < _MAX_VALUES_PER_SOURCE
                and has_storage(values)
                and values.is_floating_point()
            ):
                value = values if values.is_cpu and not values.ndim else values.float().mean()
                recorded.append((value.item() if value.is_cpu else value, returned))

    def take(self) -> tuple[Tensor | float | None, LossSource | None]:
        """Return the step's loss and its source, and reset. Call this under `unobserved`.

        The loss stays a tensor where reading it would need a device sync.
        """
        by_source, self._values = self._values, defaultdict(list)
        self.last_taken = None
        for source in sorted(by_source):
            values = [
                loss
                for loss, returned in by_source[source]
                if not returned or returned.got_gradient
            ]
            if values and len({getattr(value, "device", None) for value in values}) == 1:
                total = sum(values[1:], values[0])
                self.last_taken = total if source in self.added_up else total / len(values)
                return self.last_taken, source
        return None, None
