"""Tells whether a script has cleared the gradients between two backward passes of one step.

It has then dropped the earlier passes, and their losses do no harm.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from pystate.kernels._backend import start_norms_of
from pystate.kernels._norms import finish_norms
from pystate.monitor._step.clipping import Probes
from pystate.monitor._step.losses import Loss


class Clearing(NamedTuple):
    """A change of the gradients, which may also be clipping. Use it under `unobserved`."""

    losses: list[Loss]
    """Those of the passes before it."""
    norms: list[Tensor]
    """The tables of the probes' norms after it. There are none if the gradients are None."""

    def is_confirmed(self) -> bool:
        """On a GPU this waits, if there are norms."""
        return finish_norms([table.cpu() for table in self.norms], 0).overall_largest == 0


def clearing_since_backward(all_probes: Iterable[Probes], losses: list[Loss]) -> Clearing | None:
    changed = [probes.if_changed() for probes in all_probes]
    if any(gradients is None for gradients in changed):
        return None
    left = tuple(one for one in chain(*filter(None, changed)) if one is not None)
    return Clearing(losses, start_norms_of(left) if left else [])
