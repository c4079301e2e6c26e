"""Brings the ranks that train one model to the same verdict."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import own_rank, reduce_number, share_objects

T = TypeVar("T")
_MOST_RANKS = 1e6


class PollRequest(IntEnum):
    """What a rank brings to a poll. The highest of all ranks decides what they do next."""

    NONE = 0
    SCAN = 1
    """It will scan what the update leaves."""
    SUSPICION = 2
    """It may have a fault, which the next collective settles."""
    UPDATE_FAULT = 3
    SPIKE = 4
    """Under `Join`, each rank judges its own step, and tells the others in a poll."""
    FATAL_SPIKE = 5
    """It raises, so a rank that has joined must raise too."""

    @property
    def ballot(self) -> float:
        """A poll adds these up. Under `Join`, ranks that wait for a count know one by its sign."""
        return -(_MOST_RANKS ** int(self))

    @classmethod
    def of_total(cls, total: float) -> "PollRequest":
        return max(one for one in cls if one is cls.NONE or total <= 0.99 * one.ballot)


@dataclass(frozen=True)
class RankGroup:
    groups: tuple[Any, ...]
    """As a rule there is one. A mesh that is a part of the world has one for each dimension."""
    members: tuple[int, ...]
    device: torch.device
    may_join: bool = False
    """Under `Join`, some may have run out of inputs, and then they only answer polls."""

    @property
    def is_first(self) -> bool:
        return own_rank() == self.members[0]

    def flag(self, own: bool) -> bool:
        """Whether it is true on any rank."""
        number = float(own)
        for group in self.groups:
            number = reduce_number(number, dist.ReduceOp.MAX, self.device, group)
        return bool(number)

    def reduce(self, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        for group in self.groups:
            dist.all_reduce(values, op, group)
        return values

    def poll(self, own: PollRequest) -> PollRequest:
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            ballot = torch.full([1], own.ballot, dtype=torch.float32, device=self.device)
            return PollRequest.of_total(self.reduce(ballot).item())

    def share(self, value: T) -> list[T]:
        """Every rank's, in the order of the ranks."""
        values = {own_rank(): value}
        for group in self.groups:
            parts = share_objects(values, self.device, group)
            values = {rank: one for part in parts for rank, one in part.items()}
        return [values[rank] for rank in sorted(values)]
