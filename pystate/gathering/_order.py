"""Finds which sample each gathered row belongs to, from the sampler that dealt the samples out."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from pystate._common.distributed import has_group
from pystate._common.heap import instances_of
from pystate.gathering._leaves import NDArray
from pystate.kernels._copy import RowOrder

_NAME = "DistributedTensorGatherer"


def order_of(ranks: int, share: int, is_interleaved: bool) -> RowOrder:
    if is_interleaved:
        return RowOrder(ranks, rank_step=1, row_step=ranks)
    return RowOrder(ranks, rank_step=share, row_step=1)


def sizes_of(sampler: Any, world_size: Any, num_samples: Any, interleaved: Any) -> tuple[int, int]:
    """The number of ranks and of samples, after checking the gatherer's other arguments."""
    if not all(hasattr(sampler, name) for name in ("dataset", "num_replicas", "rank")):
        raise TypeError(
            f"{_NAME}: sampler is a {type(sampler).__name__}, but must have the dataset, "
            "num_replicas and rank of a DistributedSampler. Of a DataLoader, pass its .sampler."
        )
    if interleaved is not None:
        raise ValueError(f"{_NAME}: sampler gives the order. Leave interleaved out.")
    sizes = sampler.num_replicas, len(sampler.dataset)
    given = {"world_size": world_size, "num_samples": num_samples}
    for (name, value), size in zip(given.items(), sizes, strict=True):
        if value not in (None, size):
            raise ValueError(f"{_NAME}: {name} is {value}, but the sampler's is {size}.")
    if (dropped := sizes[1] - len(sampler) * sizes[0]) > 0:
        raise ValueError(
            f"{_NAME}: the sampler drops {dropped} of the {sizes[1]} samples. Give it "
            "drop_last=False."
        )
    return sizes


def layout_of(sampler: Any) -> tuple[RowOrder, NDArray | None]:
    """The order to store the rows in, and each sample's row if that is not yet the dataset's."""
    indices, length = _indices_by_rank(sampler), len(sampler.dataset)
    ranks, share = indices.shape
    for is_interleaved, stored in ((False, indices), (True, indices.T)):
        if np.array_equal(stored.ravel()[:length], np.arange(length)):
            return order_of(ranks, share, is_interleaved), None
    samples, places = np.unique(indices.T, return_index=True)
    if not np.array_equal(samples, np.arange(length)):
        raise ValueError(
            f"{_NAME}: over all ranks, the sampler gives {len(samples)} different indices, but "
            f"must give each of the dataset's {length}."
        )
    return order_of(ranks, share, True), places


def refuse_unstated_order(world_size: int, num_samples: int) -> None:
    """Raise if only a DistributedSampler can have shared out these samples. This is slow."""
    if not has_group() or not 1 < world_size < num_samples:
        return
    if _only_round_robin(world_size, lambda length: length == num_samples):
        raise ValueError(
            f"{_NAME}: the only sampler of these {num_samples} samples in this process is a "
            "DistributedSampler, whose rows the default order would scramble. Pass it as sampler=. "
            "Or state the order: interleaved=True for an unshuffled one, and interleaved=False if "
            "each rank has one contiguous range."
        )


@cache  # The search is slow. An error is not cached.
def refuse_unstated_duplicates(world_size: int, count: int) -> None:
    """Raise if only a DistributedSampler can have added this many duplicates."""
    if _only_round_robin(world_size, lambda length: -length % world_size == count):
        raise ValueError(
            f"gather_for_metrics: num_samples drops the last {count} rows, but this process has a "
            f"DistributedSampler that adds {count} duplicates, each on another rank. Pass "
            "interleaved=True for its samples, or interleaved=False if each rank has one range."
        )


def _only_round_robin(world_size: int, fits: Callable[[int], bool]) -> bool:
    """Whether there are samplers for a dataset whose length fits, and all of them deal it out."""
    samplers = []
    for sampler in instances_of(Sampler):
        with suppress(AttributeError, TypeError):
            ranks, dataset = map(vars(sampler).get, ("num_replicas", "dataset"))
            samplers += [sampler] * (ranks == world_size and fits(len(dataset)))  # type: ignore[arg-type]
    return bool(samplers) and all(map(_deals_round_robin, samplers))


def _deals_round_robin(sampler: Any) -> bool:
    """A subclass with an order of its own may give each rank a range."""
    return type(sampler).__iter__ is DistributedSampler.__iter__


def _indices_by_rank(sampler: Any) -> NDArray:
    ranks, twin = sampler.num_replicas, copy.copy(sampler)
    if _deals_round_robin(sampler):  # One pass then gives what all ranks get.
        twin.num_replicas, twin.rank, twin.num_samples = 1, 0, sampler.total_size
        return np.fromiter(twin, np.int64).reshape(-1, ranks).T
    indices = []
    for rank in range(ranks):
        twin.rank = rank
        indices.append(np.fromiter(twin, np.int64))
    if set(map(len, indices)) != {len(sampler)}:
        raise ValueError(f"{_NAME}: the sampler must give each rank {len(sampler)} samples.")
    return np.stack(indices)
