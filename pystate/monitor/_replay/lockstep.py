"""Keeps a rank's replay from waiting in a collective for a rank that has failed or ended."""

import zlib

import torch
import torch.distributed as dist

from pystate.monitor._blame.tracer import CollectiveReached
from pystate.monitor._stacks.ranks import RankGroup

CUT_SHORT = "another rank's replay ended before a collective."
_ENDED, _FAILED = -1, -2


class Lockstep:
    """Checks before each collective that all ranks have reached a collective of the same name.

    If `ranks` is None, the other ranks are not replaying, so the first collective ends the replay.
    """

    def __init__(self, ranks: RankGroup | None) -> None:
        self.has_failed = False
        """Whether this rank's replay has failed. After `finish`, whether any rank's has."""
        self._ranks = ranks
        self._is_over = ranks is None

    def before_collective(self, name: str) -> None:
        if self._ranks is None:
            raise CollectiveReached("it needs a collective, and the other ranks are elsewhere.")
        if self._is_over or not self._all_agree_on(zlib.crc32(name.encode())):
            self._is_over = self.has_failed = True
            raise CollectiveReached(CUT_SHORT)

    def finish(self) -> None:
        """Tells the other ranks that this one is done. Call it even if nothing was replayed."""
        if not self._is_over:
            if not self._all_agree_on(_FAILED if self.has_failed else _ENDED):
                self.has_failed = True
            self._is_over = True

    def _all_agree_on(self, code: int) -> bool:
        """Whether all ranks pass the same code. One all-reduce gives the maximum and minimum."""
        assert self._ranks is not None
        with torch.inference_mode(False):
            both = torch.tensor([code, -code], dtype=torch.int64, device=self._ranks.device)
            highest, negated_lowest = self._ranks.reduce(both, dist.ReduceOp.MAX).tolist()
        return bool(highest == -negated_lowest)
