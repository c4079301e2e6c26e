"""Finds the rest of an epoch that began with another world size, batch size or `grad_acc`.

The ranks take batches round-robin from a single order, so the finished work is always a prefix of
that order.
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
"""What an epoch's order consists of.

"samples" means sample indices, "batches" lists of indices, and "stream" batches that have to be
loaded. "split" means that each rank has its own data, in an order that pystate does not know.
"""


@dataclass(frozen=True)
class EpochLayout:
    """How an epoch is divided among ranks, batches and steps. Checkpoints store these fields."""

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
    """The unfinished part of an epoch. Checkpoints store these fields.

    Attributes:
        source: What the epoch's order consists of.
        passed: How many samples are done if the source is "samples", and otherwise how many
            batches.
        random: The global random state from which rank 0 drew the order.
        generators: The states of the loader's own generators at that moment.
        began_alone: Whether the epoch began in a single process.
        is_first_epoch: Whether this is epoch 0.
    """

    source: Source
    passed: int
    random: dict[str, Any]
    generators: list[Any]
    began_alone: bool
    is_first_epoch: bool


def layout_of(loader: Any, ranks: TrainerRanks, grad_acc: int) -> EpochLayout:
    """The layout of an epoch over this loader. Every rank must call this."""
    is_loader = isinstance(loader, DataLoader)
    batches = length_of(loader)
    is_plain = type(loader) is DataLoader and loaders.is_indexed(loader) and batches is not NOTHING
    source: Source = "stream"
    if is_plain:
        source = "samples" if loader.batch_size else "batches"
    # DistributedSampler also deals out a single order round-robin.
    is_round_robin = source == "samples" and type(loader.sampler) is DistributedSampler
    if ranks.shares > 1 and (ranks.split_already or loaders.is_split(loader, ranks)):
        source = source if is_round_robin else "split"
    if is_round_robin and loader.sampler.num_replicas != ranks.shares:
        source = "split"
    return EpochLayout(
        ranks=ranks.size,
        shares=ranks.shares,
        grad_acc=grad_acc,
        batch_size=loader.batch_size if is_loader else None,
        batches=batches or None,
        source=source,
        sampler=type(loader.sampler).__name__ if is_loader else "",
        samples=(length_of(loader.dataset) or None) if is_loader else None,
        order=loaders.order_settings(loader),
    )


def why_not_resumable(old: EpochLayout, new: EpochLayout) -> str | None:
    """The reason why an epoch cannot continue under a new layout; None if it can."""
    if "split" in (old.source, new.source):
        return "each rank has data of its own, so pystate cannot tell which samples are left"
    if old.sampler != new.sampler or old.source != new.source:
        return "the loader or its sampler is of another kind, so the order would differ"
    if old.samples != new.samples:
        return "the dataset is of another size"
    same_batches = (old.batches, old.batch_size) == (new.batches, new.batch_size)
    if old.source != "samples" and not same_batches:
        return (
            "its batches differ, and cannot be regrouped: that takes a DataLoader with "
            "batch_size and an indexed dataset"
        )
    return None


def after_batches(remainder: Remainder, count: int, layout: EpochLayout) -> Remainder:
    """The remainder after each rank has taken `count` more batches."""
    size = layout.batch_size if layout.source == "samples" else None
    return replace(remainder, passed=remainder.passed + count * layout.shares * (size or 1))


def remaining_loader(loader: DataLoader[Any], remainder: Remainder) -> DataLoader[Any]:
    """A loader of the data that is left, for all ranks together."""
    by_samples = remainder.source == "samples"
    sampler = loader.sampler if by_samples else loaders.index_sampler_of(loader)
    if type(sampler) is DistributedSampler:
        sampler = copy.copy(sampler)
        sampler.rank = 0
        sampler.num_replicas = 1
        sampler.num_samples = sampler.total_size = length_of(sampler.dataset)
    # Persistent workers are seeded only in the first epoch. That matters only for a single process,
    # since several ranks use a rebuilt loader, whose workers do not persist.
    kept_workers = loader.persistent_workers and remainder.began_alone
    with keeping_random_state(()):
        set_random_state(remainder.random, ())
        loaders.set_generator_states(loader, remainder.generators)
        if remainder.is_first_epoch or not kept_workers:
            # A DataLoader draws its workers' seed before its order, so repeat that draw.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        rest = list(sampler)[remainder.passed :]
    if not by_samples:
        return loaders.with_index_sampler(loader, rest)
    batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    return loaders.rebuilt(loader, sampler=rest, **batching)
