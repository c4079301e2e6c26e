"""Inspects a loader's samplers and random generators, and builds modified copies of it."""

import random
import warnings
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from pystate.gathering import SequentialDistributedSampler
from pystate.trainer._core.ranks import TrainerRanks

_LOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)
# These get and set the state of each kind of random generator.
_ACCESSORS: dict[type, Any] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (
        lambda generator: generator.get_state(legacy=False),
        np.random.RandomState.set_state,
    ),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}
_RANK_COUNTS = "num_replicas", "num_processes", "world_size"


def is_indexed(loader: Any) -> bool:
    """Whether this is a DataLoader over a map-style dataset."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_split(loader: Any, ranks: TrainerRanks) -> bool:
    """Whether a distributed sampler, accelerate or the dataset has split the data already.

    Every rank must call this.
    """
    dataset = getattr(loader, "dataset", loader)
    by_sampler = any(_rank_count_of(sampler) > 1 for sampler in samplers_of(loader))
    # The datasets library sets this attribute in split_dataset_by_node.
    by_datasets = getattr(dataset, "_distributed", None) is not None
    return _splits_itself(dataset, ranks) or by_sampler or by_datasets


def has_duplicates(loader: Any) -> bool:
    """Whether the sampler is of a kind that repeats samples to give the ranks equal shares."""
    kinds = DistributedSampler, SequentialDistributedSampler
    return is_indexed(loader) and type(loader.sampler) in kinds and loader.batch_size is not None


def is_shuffled(loader: Any) -> bool:
    return is_indexed(loader) and type(loader.sampler) is RandomSampler and bool(loader.batch_size)


def samplers_of(loader: Any) -> list[Any]:
    """A DataLoader's sampler and batch sampler, and those that they wrap. Some may be None."""
    if not isinstance(loader, DataLoader):
        return []
    outer = loader.sampler, loader.batch_sampler
    return [*outer, *(getattr(sampler, "sampler", None) for sampler in outer)]


def index_sampler_of(loader: DataLoader[Any]) -> Any:
    """The sampler that yields the indices of one batch at a time."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """A copy of the loader in which `sampler` yields the indices of each batch."""
    if loader.batch_sampler is None:
        return rebuilt(loader, sampler=sampler, batch_size=None)
    return rebuilt(loader, batch_sampler=sampler)


def rebuilt(loader: DataLoader[Any], **sampling: Any) -> DataLoader[Any]:
    """A new DataLoader with the same dataset and loading options, but other sampling arguments."""
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return DataLoader(loader.dataset, **sampling, **options)


def generator_states(loader: Any) -> list[Any]:
    return [get(generator) for generator, (get, _) in _generators_of(loader)]


def set_generator_states(loader: Any, states: list[Any]) -> None:
    for (generator, (_, put)), state in zip(_generators_of(loader), states, strict=False):
        put(generator, state)


def order_settings(loader: Any) -> dict[str, int | None]:
    """The settings that are known to change a loader's order, apart from the random state."""
    if not isinstance(loader, DataLoader):
        return {}
    settings: dict[str, int | None] = {"the number of generators": len(_generators_of(loader))}
    if not is_indexed(loader):
        return settings | {"num_workers": max(loader.num_workers, 1)}
    of_sampler = {name: getattr(loader.sampler, name, None) for name in ("seed", "shuffle")}
    return settings | {
        name: value if isinstance(value, int) else None for name, value in of_sampler.items()
    }


def _generators_of(loader: Any) -> list[tuple[Any, Any]]:
    """A loader's random generators, each with the functions that get and set its state.

    Those in an attribute named `generator` come first, which is the order in format 1.
    """
    named = [getattr(part, "generator", None) for part in (loader, *samplers_of(loader))]
    generators = [value for value in named if isinstance(value, torch.Generator)]
    for sampler in samplers_of(loader):
        held = getattr(sampler, "__dict__", {}).values()
        generators += [
            value for value in held if type(value) in _ACCESSORS and value not in generators
        ]
    return [
        (value, _ACCESSORS.get(type(value), _ACCESSORS[torch.Generator])) for value in generators
    ]


def _rank_count_of(part: Any) -> int:
    counts = (getattr(part, name, None) for name in _RANK_COUNTS)
    return next((count for count in counts if isinstance(count, int) and count > 1), 1)


def _splits_itself(dataset: Any, ranks: TrainerRanks) -> bool:
    """Whether a dataset's attributes show that it yields only this rank's share.

    A process count alone is not enough, since it may be the number of tokenising workers. The
    dataset must also hold its rank: an attribute that, over the ranks, takes every value below the
    count.
    """
    count = _rank_count_of(dataset)
    names = [name for name in dir(dataset) if "rank" in name or name.endswith(("_index", "_id"))]
    values = {name: getattr(dataset, name, None) for name in names} if count > 1 else {}
    by_rank = ranks.all_gather(
        {name: value for name, value in values.items() if isinstance(value, int)}
    )
    if any(
        {attributes.get(name) for attributes in by_rank} == set(range(count)) for name in by_rank[0]
    ):
        return True
    if count == ranks.size and isinstance(dataset, IterableDataset) and not ranks.split_already:
        warnings.warn(
            f"{type(dataset).__name__} holds the number of ranks, but no rank, so its batches are "
            'dealt to the ranks round-robin. If it splits itself, pass split_data="already".',
            stacklevel=2,
        )
    return False
