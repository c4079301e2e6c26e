"""Keeps the ranks' replays from waiting for one that has failed or ended."""

import zlib

import torch
import torch.distributed as dist

from pystate.monitor._blame.tracer import CollectiveReached
from pystate.monitor._live.ranks import RankGroup

CUT_SHORT = "another rank's replay ended before a collective."
_ENDED, _FAILED = -1, -2


class Lockstep:
    """Before each collective, the ranks check that they have all come to one of the same kind.

    Without `ranks` the others take no part, so the first collective ends the replay.
    """

    def __init__(self, ranks: RankGroup | None) -> None:
        self.has_failed = False
        """This rank's replay has raised. After `finish`: any rank's has, or has been cut short."""
        self._ranks, self._is_over = ranks, ranks is None

    def before_collective(self, name: str) -> None:
        if self._ranks is None:
            raise CollectiveReached("it needs a collective, and the other ranks are elsewhere.")
        if self._is_over or not self._all_say(zlib.crc32(name.encode())):
            self._is_over = self.has_failed = True
            raise CollectiveReached(CUT_SHORT)

    def finish(self) -> None:
        """Every rank calls it, also one that has replayed nothing."""
        if not self._is_over:
            self.has_failed |= not self._all_say(_FAILED if self.has_failed else _ENDED)
            self._is_over = True

    def _all_say(self, code: int) -> bool:
        assert self._ranks is not None
        with torch.inference_mode(False):
            both = torch.tensor([code, -code], dtype=torch.int64, device=self._ranks.device)
            highest, negated_lowest = self._ranks.reduce(both, dist.ReduceOp.MAX).tolist()
        return bool(highest == -negated_lowest)
