"""What a loader is made of, and how to make another like it."""

import random
import warnings
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from pystate.gathering import SequentialDistributedSampler
from pystate.trainer._core.ranks import TrainerRanks

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor"),
)
# These get and set the state of each kind of random generator.
_ACCESSORS: dict[type, Any] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (
        lambda one: one.get_state(legacy=False),
        np.random.RandomState.set_state,
    ),
    np.random.Generator: (
        lambda one: one.bit_generator.state,
        lambda one, state: setattr(one.bit_generator, "state", state),
    ),
}
_RANK_COUNTS = "num_replicas", "num_processes", "world_size"


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_split(loader: Any, ranks: TrainerRanks) -> bool:
    """By a distributed sampler, by accelerate, or by the dataset. Every rank calls this."""
    dataset = getattr(loader, "dataset", loader)
    by_sampler = any(_rank_count_of(sampler) > 1 for sampler in samplers_of(loader))
    by_datasets = getattr(dataset, "_distributed", None) is not None  # split_dataset_by_node
    return _splits_itself(dataset, ranks) or by_sampler or by_datasets


def has_duplicates(loader: Any) -> bool:
    kinds = DistributedSampler, SequentialDistributedSampler
    return is_indexed(loader) and type(loader.sampler) in kinds and loader.batch_size is not None


def is_shuffled(loader: Any) -> bool:
    return is_indexed(loader) and type(loader.sampler) is RandomSampler and bool(loader.batch_size)


def samplers_of(loader: Any) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return []
    outer = loader.sampler, loader.batch_sampler
    return [*outer, *(getattr(one, "sampler", None) for one in outer)]


def index_sampler_of(loader: DataLoader[Any]) -> Any:
    """What gives the indices of one batch after another."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    if loader.batch_sampler is None:
        return rebuilt(loader, sampler=sampler, batch_size=None)
    return rebuilt(loader, batch_sampler=sampler)


def rebuilt(loader: DataLoader[Any], **sampling: Any) -> DataLoader[Any]:
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return DataLoader(loader.dataset, **sampling, **options)


def generator_states(loader: Any) -> list[Any]:
    return [get(generator) for generator, (get, _) in _generators_of(loader)]


def set_generator_states(loader: Any, states: list[Any]) -> None:
    for (generator, (_, put)), state in zip(_generators_of(loader), states, strict=False):
        put(generator, state)


def order_settings(loader: Any) -> dict[str, int | None]:
    """What is known to change a loader's order, beside the random state."""
    if not isinstance(loader, DataLoader):
        return {}
    settings: dict[str, int | None] = {"the number of generators": len(_generators_of(loader))}
    if not is_indexed(loader):
        return settings | {"num_workers": max(loader.num_workers, 1)}
    found = {name: getattr(loader.sampler, name, None) for name in ("seed", "shuffle")}
    return settings | {name: x if isinstance(x, int) else None for name, x in found.items()}


def _generators_of(loader: Any) -> list[tuple[Any, Any]]:
    """Each with its accessors. Those named `generator` come first, as in format 1."""
    named = [getattr(part, "generator", None) for part in (loader, *samplers_of(loader))]
    found = [one for one in named if isinstance(one, torch.Generator)]
    for sampler in samplers_of(loader):
        held = getattr(sampler, "__dict__", {}).values()
        found += [one for one in held if type(one) in _ACCESSORS and one not in found]
    return [(one, _ACCESSORS.get(type(one), _ACCESSORS[torch.Generator])) for one in found]


def _rank_count_of(part: Any) -> int:
    counts = (getattr(part, name, None) for name in _RANK_COUNTS)
    return next((count for count in counts if isinstance(count, int) and count > 1), 1)


def _splits_itself(dataset: Any, ranks: TrainerRanks) -> bool:
    """A count alone may be that of the processes which have tokenised it.

    So the dataset must also know its place: some attribute takes every value below the count.
    """
    count = _rank_count_of(dataset)
    names = [name for name in dir(dataset) if "rank" in name or name.endswith(("_index", "_id"))]
    values = {name: getattr(dataset, name, None) for name in names} if count > 1 else {}
    by_rank = ranks.each({name: x for name, x in values.items() if isinstance(x, int)})
    if any({own.get(name) for own in by_rank} == set(range(count)) for name in by_rank[0]):
        return True
    if count == ranks.size and isinstance(dataset, IterableDataset) and not ranks.split_already:
        warnings.warn(
            f"{type(dataset).__name__} holds the number of ranks, but no rank, so each rank keeps "
            'only its turns of it. If it splits itself, pass split_data="already".',
            stacklevel=2,
        )
    return False
