"""One rank's batches for one pass over a loader.

Every rank gets equally many, since each forward may hold collectives. A rank that has run out
repeats a batch, which is marked as a filler.
"""

import random
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from pystate._common.randomness import get_random_state, keeping_random_state, set_random_state
from pystate.gathering import SequentialDistributedSampler
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._torch_lib.base import NOTHING
from pystate.trainer._torch_lib.util import length_of

Item = tuple[Any, bool]  # a batch, and whether it is a filler
_END: Any = object()
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor"),
)


class Feed:
    """Iterate over it once. `total` is exact when the last batch has been handed out."""

    def __init__(
        self, loader: Any, ranks: TrainerRanks, phase: str, epoch: int, skip: int = 0
    ) -> None:
        self._ranks, self._epoch, self._skip = ranks, epoch, skip
        split_already = ranks.split_already
        if phase == "TRAIN":
            for part in (loader, *_samplers(loader), getattr(loader, "dataset", None)):
                if callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(epoch)  # type: ignore[union-attr]
        elif _has_duplicates(loader) or (phase == "PREDICT" and _is_shuffled(loader)):
            split_already &= not _has_duplicates(loader)  # without its sampler it is whole again
            loader = _in_order(loader)
        self.total = length_of(loader)
        indexed = _is_indexed(loader) and self.total is not NOTHING

        if ranks.shares > 1 and (split_already or _is_split(loader)):
            self._items = self._evened(loader if indexed else self._stream(loader, False))
        elif indexed and ranks.size == 1:
            self._items = self._whole(loader)
        elif indexed and type(loader) is DataLoader:
            self._items = self._own_indices(loader)
        elif type(loader) in (list, tuple) and ranks.size == 1:
            self._items = ((batch, False) for batch in loader[skip:])
        else:
            self._items = self._own_turns(self._stream(loader, True))

    def __iter__(self) -> Iterator[Item]:
        return self._items

    def _whole(self, loader: Any) -> Iterator[Item]:
        batches = iter(loader)
        # Without workers, the batches to skip need not be loaded.
        unloaded = None if loader.num_workers else getattr(batches, "_sampler_iter", None)
        for _ in islice(unloaded or batches, self._skip):
            pass
        return ((batch, False) for batch in batches)

    def _own_indices(self, loader: DataLoader[Any]) -> Iterator[Item]:
        ranks = self._ranks
        real, self.total = (
            len(range(ranks.share, self.total, ranks.shares)),
            -(-self.total // ranks.shares),
        )
        own = _OwnIndices(loader, ranks, self.total)
        single = loader.batch_sampler is None
        sampling: Any = {"sampler": own, "batch_size": None} if single else {"batch_sampler": own}
        batches = self._whole(_rebuilt(loader, **sampling))
        return ((batch, n >= real) for n, (batch, _) in enumerate(batches, self._skip))

    def _own_turns(self, stream: Iterator[Any]) -> Iterator[Item]:
        """Every rank reads the whole stream, and keeps its turns."""
        ranks = self._ranks
        self.total = self.total and -(-self.total // ranks.shares)
        rounds = iter(lambda: list(islice(stream, ranks.shares)), [])
        items = ((r[ranks.share], False) if ranks.share < len(r) else (r[0], True) for r in rounds)
        return self._looking_ahead(items)

    def _evened(self, own: Any) -> Iterator[Item]:
        def items() -> Iterator[Item]:
            batches, spare = iter(own), _END
            while True:
                batch = next(batches, _END)
                having = self._ranks.total(batch is not _END)
                if not having:
                    return
                if spare is _END and having < self._ranks.size:  # a rank may have had none at all
                    offered = self._ranks.each(None if batch is _END else [batch])
                    spare = next(filter(None, offered))[0]
                spare = spare if batch is _END else batch
                yield spare, batch is _END

        if _is_indexed(own) and len(set(self._ranks.each(self.total))) == 1:
            return self._whole(own) if self.total is not NOTHING else self._looking_ahead(items())
        return self._looking_ahead(items())

    def _looking_ahead(self, items: Iterator[Item]) -> Iterator[Item]:
        """The last batch ends a group, so it must be known as the last before it is used."""
        items = islice(items, self._skip, None)
        first = next(items, _END)
        if first is _END:
            self.total = self._skip

        def rest(item: Item, count: int) -> Iterator[Item]:
            while item is not _END:
                following, count = next(items, _END), count + 1
                if following is _END:
                    self.total = count
                elif self.total is not NOTHING and self.total <= count:
                    self.total = NOTHING  # its length was wrong
                yield item
                item = following

        return rest(first, self._skip)

    def _stream(self, loader: Any, same_on_all_ranks: bool) -> Iterator[Any]:
        """With random generators of its own, so that it is the same whatever the model draws."""
        seed = zlib.crc32(torch.get_rng_state().numpy().tobytes(), self._epoch)
        seed = self._ranks.of_main(seed) if same_on_all_ranks else seed
        with keeping_random_state(()):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            batches = iter(loader)
            state = get_random_state(())
        while True:
            with keeping_random_state(()):
                set_random_state(state, ())
                batch = next(batches, _END)
                state = get_random_state(())
            if batch is _END:
                return
            yield batch


class _OwnIndices:
    """This rank's turns at a loader's batches, in the order that the main rank draws."""

    def __init__(self, loader: DataLoader[Any], ranks: TrainerRanks, count: int) -> None:
        self._loader, self._ranks, self._count = loader, ranks, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        loader, ranks = self._loader, self._ranks
        own_state = get_random_state(())
        state, generators = ranks.of_main((own_state, generator_states(loader)))
        set_random_state(state, ())
        set_generator_states(loader, generators)
        chosen: list[Any] = []
        first: list[Any] = []
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        for number, indices in enumerate(sampler):
            first = first or [indices]
            if number % ranks.shares == ranks.share:
                chosen.append(indices)
        if ranks.rank > 0 and ranks.shares > 1:
            set_random_state(own_state, ())
        yield from chosen + first * (self._count - len(chosen))


def generator_states(loader: Any) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(loader)]


def set_generator_states(loader: Any, states: list[torch.Tensor]) -> None:
    for generator, state in zip(_generators(loader), states, strict=False):
        generator.set_state(state)


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in (loader, *_samplers(loader)))
    return [one for one in found if isinstance(one, torch.Generator)]


def _samplers(loader: Any) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return []
    outer = loader.sampler, loader.batch_sampler
    return [*outer, *(getattr(one, "sampler", None) for one in outer)]


def _is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _is_split(loader: Any) -> bool:
    """By a distributed sampler, by accelerate, or by datasets' split_dataset_by_node."""
    dataset = getattr(loader, "dataset", loader)
    return getattr(dataset, "_distributed", None) is not None or any(
        isinstance(count := getattr(part, name, None), int) and count > 1
        for part in (*_samplers(loader), dataset)
        for name in ("num_replicas", "num_processes", "world_size")
    )


def _has_duplicates(loader: Any) -> bool:
    kinds = DistributedSampler, SequentialDistributedSampler
    return _is_indexed(loader) and type(loader.sampler) in kinds and loader.batch_size is not None


def _is_shuffled(loader: Any) -> bool:
    return _is_indexed(loader) and type(loader.sampler) is RandomSampler and bool(loader.batch_size)


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    return _rebuilt(loader, batch_size=loader.batch_size)


def _rebuilt(loader: DataLoader[Any], **sampling: Any) -> DataLoader[Any]:
    return DataLoader(
        loader.dataset, **sampling, **{k: getattr(loader, k) for k in _LOADER_OPTIONS}
    )
