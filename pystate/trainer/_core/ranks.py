"""The ranks that run one script."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from pystate._common.distributed import collective_device, reduce_number
from pystate.gathering import gather_object

T = TypeVar("T")


class TrainerRanks:
    """`shares` is how many parts the data is cut into: 1 if every rank has all of it."""

    def __init__(self, rank: int = 0, size: int = 1, split: bool | str = True) -> None:
        self.rank, self.size = rank, size
        self.shares, self.share = (size, rank) if split else (1, 0)
        self.split_already = split == "already"
        self.may_take_turns = True  # It is false if some of them must get the same batches.

    def total(self, number: float, op: Any = None) -> float:
        """The sum, or with `op` another reduction, over the ranks."""
        if self.size == 1:
            return number
        return reduce_number(number, dist.ReduceOp.SUM if op is None else op, collective_device())

    def largest(self, number: float) -> float:
        return self.total(number, dist.ReduceOp.MAX)

    def each(self, value: T) -> list[T]:
        return gather_object([value]) if self.size > 1 else [value]

    def of_main(self, value: T) -> T:
        return self.each(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def together(self, function: Callable[[], T]) -> list[T]:
        """Each rank's result. If it fails on one, all raise."""
        try:
            outcome: tuple[Any, str | None] = function(), None
        except Exception as error:
            self.each((None, f"rank {self.rank} failed with {type(error).__name__}: {error}"))
            raise
        outcomes = self.each(outcome)
        if failure := next((text for _, text in outcomes if text), None):
            raise RuntimeError(failure)
        return [result for result, _ in outcomes]

    def on_main(self, function: Callable[[], T]) -> T:
        return self.together(function if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]
