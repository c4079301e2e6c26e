"""The trainer's view of the process group, and the small collectives that it needs."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from pystate._common.distributed import CPU, backends_of, reduce_number
from pystate.gathering import gather_object

T = TypeVar("T")
_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the world


class TrainerRanks:
    """This process's rank and its share of the data.

    `shares` is the number of parts that the data is split into, and `share` is the index of this
    rank's part. If every rank reads all the data, there is one share.
    """

    def __init__(self, rank: int = 0, size: int = 1, split: bool | str = True) -> None:
        self.rank = rank
        self.size = size
        self.shares, self.share = (size, rank) if split else (1, 0)
        self.split_already = split == "already"
        # This is False if some of the ranks must get the same batches, as in tensor parallelism.
        self.allows_round_robin = True

    def total(self, number: float, op: Any = None) -> float:
        """Sum a number over the ranks, or reduce it with `op`."""
        if self.size == 1:
            return number
        return reduce_number(number, dist.ReduceOp.SUM if op is None else op, CPU, _host_group())

    def largest(self, number: float) -> float:
        return self.total(number, dist.ReduceOp.MAX)

    def all_gather(self, value: T) -> list[T]:
        return gather_object([value]) if self.size > 1 else [value]

    def from_main(self, value: T) -> T:
        """Broadcast rank 0's value."""
        return self.all_gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def on_all(self, function: Callable[[], T]) -> list[T]:
        """Call a function on every rank and gather the results. If one rank fails, all raise."""
        try:
            outcome: tuple[Any, str | None] = function(), None
        except Exception as error:
            self.all_gather((None, f"rank {self.rank} failed with {type(error).__name__}: {error}"))
            raise
        outcomes = self.all_gather(outcome)
        if failure := next((text for _, text in outcomes if text), None):
            raise RuntimeError(failure)
        return [result for result, _ in outcomes]

    def on_main(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0 and broadcast the result. If it fails, all ranks raise."""
        return self.on_all(function if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]


def _host_group() -> Any:
    """A group of all ranks for CPU tensors. A number sent through the GPUs waits for their work."""
    if "cpu" in backends_of():
        return None
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]
