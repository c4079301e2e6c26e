"""The rest of an epoch that began with other ranks, another batch size or another `grad_acc`.

The ranks take turns at one order, so what is done is always the start of that order.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, DistributedSampler

from pystate._common.randomness import keeping_random_state, set_random_state
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._data import loaders
from pystate.trainer._torch_lib.base import NOTHING
from pystate.trainer._torch_lib.util import length_of

Source = Literal["samples", "batches", "stream", "split"]
"""What the order is made of: indices of samples, lists of them, batches that have to be read, or,
where each rank has data of its own, nothing that pystate knows."""


@dataclass(frozen=True)
class Cutting:
    """How an epoch is cut into steps."""

    ranks: int
    shares: int
    grad_acc: int
    batch_size: int | None
    batches: int | None
    source: Source
    sampler: str
    samples: int | None
    order: dict[str, int | None]


@dataclass(frozen=True)
class Remainder:
    source: Source
    passed: int
    """How many samples are done, if the source is "samples"; otherwise how many batches."""
    random: dict[str, Any]
    """With `generators`, it is the state from which rank 0 has drawn the order."""
    generators: list[Any]
    began_alone: bool
    is_first_epoch: bool


def cutting_of(loader: Any, ranks: TrainerRanks, grad_acc: int) -> Cutting:
    """Every rank calls this."""
    is_loader, batches = isinstance(loader, DataLoader), length_of(loader)
    is_plain = type(loader) is DataLoader and loaders.is_indexed(loader) and batches is not NOTHING
    source: Source = "stream" if not is_plain else "samples" if loader.batch_size else "batches"
    # The shares of torch's sampler are turns at one order too.
    takes_turns = source == "samples" and type(loader.sampler) is DistributedSampler
    if ranks.shares > 1 and (ranks.split_already or loaders.is_split(loader, ranks)):
        source = source if takes_turns else "split"
    if takes_turns and loader.sampler.num_replicas != ranks.shares:
        source = "split"
    return Cutting(
        *(ranks.size, ranks.shares, grad_acc),
        batch_size=loader.batch_size if is_loader else None,
        batches=batches or None,
        source=source,
        sampler=type(loader.sampler).__name__ if is_loader else "",
        samples=(length_of(loader.dataset) or None) if is_loader else None,
        order=loaders.order_settings(loader),
    )


def obstacle_between(then: Cutting, now: Cutting) -> str | None:
    """Why the rest of an epoch cannot be found under the new cutting, if it cannot."""
    if "split" in (then.source, now.source):
        return "each rank has data of its own, so pystate cannot tell which samples are left"
    if then.sampler != now.sampler or then.source != now.source:
        return "the loader or its sampler is of another kind, so the order would be another"
    if then.samples != now.samples:
        return "the dataset is of another size"
    same_batches = (then.batches, then.batch_size) == (now.batches, now.batch_size)
    if then.source != "samples" and not same_batches:
        return (
            "its batches are others, and cannot be cut anew: that takes a DataLoader with "
            "batch_size and an indexed dataset"
        )
    return None


def after_batches(remainder: Remainder, count: int, cutting: Cutting) -> Remainder:
    """What is left when each rank has taken this many more."""
    size = cutting.batch_size if cutting.source == "samples" else None
    return replace(remainder, passed=remainder.passed + count * cutting.shares * (size or 1))


def remaining_loader(loader: DataLoader[Any], remainder: Remainder) -> DataLoader[Any]:
    """It has what is left for all ranks together."""
    by_samples = remainder.source == "samples"
    sampler = loader.sampler if by_samples else loaders.index_sampler_of(loader)
    if type(sampler) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.rank, sampler.num_replicas = 0, 1
        sampler.num_samples = sampler.total_size = length_of(sampler.dataset)
    # Workers that persist get a seed only once, and only a lone rank uses the loader that has them.
    kept_workers = loader.persistent_workers and remainder.began_alone
    with keeping_random_state(()):
        set_random_state(remainder.random, ())
        loaders.set_generator_states(loader, remainder.generators)
        if remainder.is_first_epoch or not kept_workers:
            # A loader draws its workers' seed before its order.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        rest = list(sampler)[remainder.passed :]
    if not by_samples:
        return loaders.with_index_sampler(loader, rest)
    batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    return loaders.rebuilt(loader, sampler=rest, **batching)
