"""The sampler whose order `DistributedTensorGatherer` expects by default."""

from collections.abc import Iterator, Sized

import torch.distributed as dist
from torch.utils.data import Sampler

from pystate._common.checks import whole_number
from pystate.gathering._exchange import has_ranks


class SequentialDistributedSampler(Sampler[int]):
    """Gives each rank one contiguous range of a dataset's indices, in order.

    All ranges have the same length. Indices past the end of the dataset wrap around to its start,
    and `DistributedTensorGatherer` drops those duplicates again.

    Args:
        dataset: The dataset. Only its length is used.
        num_replicas: The number of ranks. None means the process group's size, or 1 without a
            group.
        rank: The rank to sample for. None means this process's rank, or 0 without a group.
        batch_size: Round each range's length up to a multiple of this. None does not round.

    Attributes:
        num_samples: The number of indices for each rank.
        total_size: The number of indices for all ranks, including duplicates.

    Raises:
        ValueError: `rank` is not from 0 to `num_replicas - 1`, or `batch_size` is below 1.

    Example:
        >>> from pystate import SequentialDistributedSampler
        >>> [list(SequentialDistributedSampler(range(5), 2, rank)) for rank in (0, 1)]
        [[0, 1, 2], [3, 4, 0]]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        name = "SequentialDistributedSampler"
        if num_replicas is None:
            num_replicas = dist.get_world_size() if has_ranks(name) else 1
        if rank is None:
            rank = dist.get_rank() if has_ranks(name) else 0
        self.dataset = dataset
        self.num_replicas = whole_number(num_replicas, f"{name}: num_replicas", 1)
        self.rank = whole_number(rank, f"{name}: rank", 0)
        if rank >= num_replicas:
            raise ValueError(
                f"{name}: rank is {rank}, but must be below num_replicas={num_replicas}."
            )
        self.batch_size = batch_size
        multiple = 1 if batch_size is None else whole_number(batch_size, f"{name}: batch_size", 1)
        self.num_samples = -(-len(dataset) // (multiple * self.num_replicas)) * multiple
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        start, length = self.rank * self.num_samples, len(self.dataset)
        return (index % length for index in range(start, start + self.num_samples))

    def __len__(self) -> int:
        return self.num_samples
