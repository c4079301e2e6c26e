"""The progress of a training run, and the requests to stop it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pystate.trainer._core.labels import HostLabels
from pystate.trainer._core.ranks import TrainerRanks

# The levels of a stop request. STOP returns from `train`, and TERMINATE exits the process.
STOP, TERMINATE = 1, 2


@dataclass
class Accumulation:
    """The batches whose gradients are being accumulated for the next optimizer step."""

    unit: float = 0  # The weight that each batch is assumed to have in backward; 0 until chosen.
    weight: float = 0
    batches: int = 0
    planned: int = 1  # How many batches were expected when the accumulation began.


@dataclass
class OpenRow:
    """The next `log_every` row of the history, while it is being filled."""

    loss: float = 0  # The weighted sum over the batches since the last row.
    weight: float = 0
    values: dict[str, float] = field(default_factory=dict)

    def add(self, loss: float, weight: float) -> None:
        self.loss += loss
        self.weight += weight


@dataclass
class RunState:
    """The private state of one call of `Proxy.train`."""

    ranks: TrainerRanks = field(default_factory=TrainerRanks)
    max_steps: float = math.inf
    training: bool = False
    steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    accumulation: Accumulation = field(default_factory=Accumulation)
    labels: HostLabels = field(default_factory=HostLabels)
    open_row: OpenRow = field(default_factory=OpenRow)
    closure: Callable[[], Any] | None = None  # The closure for the optimizer's next step.
    fsdp1_units: list[Any] = field(default_factory=list)
    can_torch_clip: bool = True

    first_epoch: int = 0
    epochs_ended: int = 0  # Counted within this call of `train`.
    batches_done: int = 0  # Counted within this epoch.
    epoch_completed: bool = True  # False if training stopped in mid-epoch.
    data_start: Any = None  # The random and generator states that decide this epoch's order.
    data_loader: Any = None
    layout: Any = None  # This epoch's EpochLayout.
    remainder: Any = None  # A Remainder, if this epoch was resumed with a different layout.
    resume: dict[str, Any] | None = None  # Checkpoint state that the next training pass restores.
    replaying: bool = False  # True while a watch replays a step.

    catches_sigterm: bool = False
    requested: int = 0  # The stop level that this rank has asked for.
    _agreed: tuple[object, int] = (None, 0)  # When the ranks last agreed, and on which level.

    def request_stop(self, level: int = STOP) -> None:
        self.requested = max(self.requested, level)

    def stopping(self) -> int:
        """The stop level of all ranks: 0, STOP or TERMINATE.

        The ranks agree on it once per optimizer step, and once per epoch end.
        """
        moment = self.steps, self.epochs_ended
        if self._agreed[0] != moment:
            at_limit = STOP if self.steps >= self.max_steps else 0
            level = max(self.requested, self._agreed[1], at_limit)
            if self.ranks.size > 1:
                level = int(self.ranks.largest(level))
            self._agreed = moment, level
        return self._agreed[1]
