"""The collectives that bring the ranks of one model to the same verdict.

A poll is an all-reduce in which each rank sends a `PollRequest`, and all learn the highest one.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import own_rank, reduce_number, share_objects

T = TypeVar("T")
_MAX_RANKS = 1e6


class PollRequest(IntEnum):
    """What a rank asks for in a poll. The highest request decides what all ranks do next."""

    NONE = 0
    SCAN = 1
    """The rank will scan the weights and the state after the update."""
    SUSPICION = 2
    """The rank may have a fault, which the next collective settles."""
    UPDATE_FAULT = 3
    """The rank has found damage after the update."""
    SPIKE = 4
    """Under `Join`, each rank judges its own step, and tells the others in a poll."""
    FATAL_SPIKE = 5
    """The rank raises for a spike, so a rank that has joined must raise too."""

    @property
    def ballot(self) -> float:
        """The number that a rank sends, scaled so that the sum reveals the highest request.

        It is negative so that a rank that waits in `Join` can tell a poll from Join's own count.
        """
        return -(_MAX_RANKS ** int(self))

    @classmethod
    def of_total(cls, total: float) -> "PollRequest":
        """The highest request in a sum of ballots."""
        return max(
            request for request in cls if request is cls.NONE or total <= 0.99 * request.ballot
        )


@dataclass(frozen=True)
class RankGroup:
    """The ranks that train one model, and the process groups that connect them."""

    groups: tuple[Any, ...]
    """Usually one process group. A mesh that covers part of the world has one per dimension."""
    members: tuple[int, ...]
    device: torch.device
    may_join: bool = False
    """Whether `Join` is in use. A rank that has run out of inputs then only answers polls."""

    @property
    def is_first(self) -> bool:
        return own_rank() == self.members[0]

    def flag(self, own: bool) -> bool:
        """Whether `own` is true on any rank."""
        number = float(own)
        for group in self.groups:
            number = reduce_number(number, dist.ReduceOp.MAX, self.device, group)
        return bool(number)

    def reduce(self, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduce `values` in place, and return them."""
        for group in self.groups:
            dist.all_reduce(values, op, group)
        return values

    def poll(self, own: PollRequest) -> PollRequest:
        """Send this rank's request, and return the highest of all ranks."""
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            ballot = torch.full([1], own.ballot, dtype=torch.float32, device=self.device)
            return PollRequest.of_total(self.reduce(ballot).item())

    def share(self, value: T) -> list[T]:
        """Gather every rank's `value`, in rank order."""
        values = {own_rank(): value}
        for group in self.groups:
            parts = share_objects(values, self.device, group)
            values = {rank: item for part in parts for rank, item in part.items()}
        return [values[rank] for rank in sorted(values)]
