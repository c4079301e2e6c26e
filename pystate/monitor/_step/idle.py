"""Counts the forward passes that lead to no update, and decides which of them to look into.

Accumulation and rollouts make such passes in every step, and a look costs a wait. So only a pass
beyond the usual number is suspect.
"""

import math
from collections import deque
from typing import Any, NamedTuple

from torch import nn

from pystate.kernels._norms import Norms
from pystate.monitor._step.losses import Loss

_LONGEST_GAP = 256
_LOOKS_IN_A_SAMPLE = 2
_FIRST_LOOK_AT_ACCUMULATION = 4  # This holds until an update has shown what is usual.


class Opener(NamedTuple):
    """A pass's first call with gradients."""

    module: nn.Module
    lines: Any
    is_training: bool
    number: int
    reached: set[int]
    """The outputs that backward has reached."""
    earlier_loss: list[Loss]
    """The step's last loss before this pass, if it had any."""


class IdlePass(NamedTuple):
    """A pass that is looked into."""

    numbers: range
    """Those of its calls."""
    probes: list[Norms | None]
    """Each optimizer's, at the end of the latest backward."""
    is_cleared: bool
    """Whether the script has cleared the gradients since."""
    losses: list[Loss] | None
    """Its losses, if a later pass has computed its own by now."""


class IdlePasses:
    """A pass has been idle if its first call comes again before any update."""

    def __init__(self) -> None:
        self.count = 0
        """How many there have been since the last update."""
        self.usual = 0
        self.dropped = 0
        """How many of them were seen to hold a NaN or inf."""
        self.dropped_at = -math.inf
        """How many updates there had been when a step was last seen to be dropped."""
        self.wanted_looks = 0
        """This many of the next ones are looked at in any case."""
        self.trained_module: nn.Module | None = None
        """The first module of the last update, if it was in training mode."""
        self._recent: deque[int] = deque(maxlen=8)

    def is_due(self, is_sampled: bool, may_accumulate: bool) -> bool:
        """`may_accumulate` says that the pass has left gradients, which an update may yet use."""
        if self.wanted_looks:
            self.wanted_looks -= 1
            return True
        if is_sampled and not may_accumulate and self.count <= _LOOKS_IN_A_SAMPLE:
            return True
        excess = self.count - self.usual
        least = _FIRST_LOOK_AT_ACCUMULATION if may_accumulate and not self._recent else 1
        return excess >= least and (excess.bit_count() == 1 or excess % _LONGEST_GAP == 0)

    def after_update(self) -> None:
        self._recent.append(self.count - self.dropped)
        self.usual, self.count, self.dropped = max(self._recent), 0, 0
