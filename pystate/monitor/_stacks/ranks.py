"""The ranks that train one model, and their collectives. `Meeting` says when those may be made."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import own_rank, reduce_number, share_objects

T = TypeVar("T")


def count_collectives(group: Any) -> int | None:
    """How many collectives this rank has begun in `group`, if its backend counts them."""
    with suppress(RuntimeError):
        return int(group._get_sequence_number_for_group())
    return None


@dataclass(frozen=True)
class RankGroup:
    """The ranks that train one model, and the process groups that connect them."""

    groups: tuple[Any, ...]
    """Usually one process group. A mesh that covers part of the world has one per dimension."""
    members: tuple[int, ...]
    device: torch.device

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

    def share(self, value: T) -> list[T]:
        """Gather every rank's `value`, in rank order."""
        values = {own_rank(): value}
        for group in self.groups:
            parts = share_objects(values, self.device, group)
            values = {rank: item for part in parts for rank, item in part.items()}
        return [values[rank] for rank in sorted(values)]
