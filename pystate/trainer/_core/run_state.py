"""Where a run stands, and whether it goes on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pystate.trainer._core.ranks import TrainerRanks

STOP, TERMINATE = 1, 2


@dataclass
class Accumulation:
    """The batches whose gradients are being added up."""

    unit: float = 0  # the weight that counts as one batch in the backward passes; 0 until chosen
    weight: float = 0
    batches: int = 0
    planned: int = 1  # how many were expected at its start


@dataclass
class OpenRow:
    """What is known of the history's next row by step."""

    loss: float = 0  # the weighted sum over the batches since the last row
    weight: float = 0
    values: dict[str, float] = field(default_factory=dict)


@dataclass
class RunState:
    ranks: TrainerRanks = field(default_factory=TrainerRanks)
    max_steps: float = math.inf
    training: bool = False
    steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    accumulation: Accumulation = field(default_factory=Accumulation)
    open_row: OpenRow = field(default_factory=OpenRow)
    closure: Callable[[], Any] | None = None  # for the optimizer's next step
    fsdp1_units: list[Any] = field(default_factory=list)
    has_several_meshes: bool = False  # Plain weights beside DTensors count as one more.

    first_epoch: int = 0
    epochs_ended: int = 0  # in this call of `train`
    batches_done: int = 0  # in this epoch
    epoch_is_whole: bool = True
    data_start: Any = None  # all that decides this epoch's order
    data_loader: Any = None
    cutting: Any = None  # how this epoch is cut into steps
    remainder: Any = None  # where it went on, if it began with another cutting
    resume: dict[str, Any] | None = None  # what the next pass over the training data starts from
    replaying: bool = False

    catches_sigterm: bool = False
    requested: int = 0
    _agreed: tuple[object, int] = (None, 0)

    def request_stop(self, level: int = STOP) -> None:
        self.requested = max(self.requested, level)

    def stopping(self) -> int:
        """0, STOP or TERMINATE. The ranks agree on it once for each step, and each epoch's end."""
        moment = self.steps, self.epochs_ended
        if self._agreed[0] != moment:
            level = max(self.requested, self._agreed[1], self.steps >= self.max_steps)
            self._agreed = moment, int(self.ranks.largest(level)) if self.ranks.size > 1 else level
        return self._agreed[1]
