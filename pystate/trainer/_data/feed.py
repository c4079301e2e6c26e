"""Yields one rank's batches for one pass over a loader.

Every rank gets the same number of batches, since each forward may contain collectives. A rank that
has run out repeats a batch, which is marked as a filler.
"""

import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from pystate._common.randomness import (
    get_random_state,
    keeping_random_state,
    seeded_random_state,
    set_random_state,
)
from pystate.trainer._core.ranks import TrainerRanks
from pystate.trainer._data import loaders
from pystate.trainer._data.remainder import Remainder, remaining_loader
from pystate.trainer._torch_lib.base import NOTHING
from pystate.trainer._torch_lib.util import length_of

Item = tuple[Any, bool]  # A batch, and whether it is a filler.
_END: Any = object()


class Feed:
    """A single-use iterable of this rank's batches.

    `total` is their number, which is exact by the time that the last batch is yielded. Given a
    `remainder`, the feed covers only that part of the epoch. It leaves out its first `skip`
    batches.
    """

    def __init__(
        self,
        loader: Any,
        ranks: TrainerRanks,
        phase: str,
        epoch: int,
        skip: int = 0,
        remainder: Remainder | None = None,
    ) -> None:
        self._ranks = ranks
        self._epoch = epoch
        self._skip = skip
        split_already = ranks.split_already
        if phase == "TRAIN":
            for part in (loader, *loaders.samplers_of(loader), getattr(loader, "dataset", None)):
                if callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(epoch)  # type: ignore[union-attr]
        elif loaders.has_duplicates(loader) or (phase == "PREDICT" and loaders.is_shuffled(loader)):
            if loaders.has_duplicates(loader):
                split_already = False  # Without its sampler, the loader covers the full dataset.
            loader = loaders.rebuilt(loader, batch_size=loader.batch_size)
        if remainder is not None and remainder.source != "stream":
            loader = remaining_loader(loader, remainder)
            remainder = None
            split_already = False
        self.total = length_of(loader)
        indexed = loaders.is_indexed(loader) and self.total is not NOTHING

        if remainder is not None:
            self._items = self._round_robin(self._rest_of_stream(loader, remainder, indexed))
        elif ranks.shares > 1 and (split_already or loaders.is_split(loader, ranks)):
            self._items = self._padded_with_fillers(
                loader if indexed else self._stream(loader, False)
            )
        elif ranks.shares > 1 and not ranks.allows_round_robin:
            raise ValueError(
                "The model is tensor parallel over some of the ranks, which must get the same "
                "batches. Train on a loader whose sampler splits the data over the data-parallel "
                "ranks alone, and evaluate with split_data=False."
            )
        elif indexed and ranks.size == 1:
            self._items = self._all_batches(loader)
        elif indexed and type(loader) is DataLoader:
            self._items = self._round_robin_by_index(loader)
        elif type(loader) in (list, tuple) and ranks.size == 1:
            self._items = ((batch, False) for batch in loader[skip:])
        else:
            self._items = self._round_robin(self._stream(loader, True))

    def __iter__(self) -> Iterator[Item]:
        return self._items

    def _all_batches(self, loader: Any) -> Iterator[Item]:
        """Every batch of a DataLoader over an indexed dataset."""
        batches = iter(loader)
        # Without workers, batches can be skipped by advancing the sampler, without loading them.
        index_batches = None if loader.num_workers else getattr(batches, "_sampler_iter", None)
        for _ in islice(index_batches or batches, self._skip):
            pass
        return ((batch, False) for batch in batches)

    def _round_robin_by_index(self, loader: DataLoader[Any]) -> Iterator[Item]:
        """This rank's round-robin share, chosen by index so that no other batch is loaded."""
        ranks = self._ranks
        real_count = len(range(ranks.share, self.total, ranks.shares))
        self.total = -(-self.total // ranks.shares)  # Rounded up.
        sampler = _RoundRobinSampler(loader, ranks, self.total)
        batches = self._all_batches(loaders.with_index_sampler(loader, sampler))
        return ((batch, n >= real_count) for n, (batch, _) in enumerate(batches, self._skip))

    def _round_robin(self, stream: Iterator[Any]) -> Iterator[Item]:
        """This rank's round-robin share of a stream, all of which every rank reads."""
        ranks = self._ranks
        if self.total:
            self.total = -(-self.total // ranks.shares)  # Rounded up.
        rounds = iter(lambda: list(islice(stream, ranks.shares)), [])
        items = (
            (dealt[ranks.share], False) if ranks.share < len(dealt) else (dealt[0], True)
            for dealt in rounds
        )
        return self._looking_ahead(items)

    def _padded_with_fillers(self, loader: Any) -> Iterator[Item]:
        """The batches of data that is already split, then fillers until all ranks have run out."""

        def items() -> Iterator[Item]:
            batches = iter(loader)
            latest = _END
            while True:
                batch = next(batches, _END)
                ranks_with_data = self._ranks.total(batch is not _END)
                if not ranks_with_data:
                    return
                # A rank that has no batch at all borrows its filler from another rank.
                if latest is _END and ranks_with_data < self._ranks.size:
                    offered = self._ranks.all_gather(None if batch is _END else [batch])
                    latest = next(filter(None, offered))[0]
                if batch is not _END:
                    latest = batch
                yield latest, batch is _END

        if loaders.is_indexed(loader) and len(set(self._ranks.all_gather(self.total))) == 1:
            return (
                self._all_batches(loader)
                if self.total is not NOTHING
                else self._looking_ahead(items())
            )
        return self._looking_ahead(items())

    def _looking_ahead(self, items: Iterator[Item]) -> Iterator[Item]:
        """Read one batch ahead, so that `total` is exact before the last batch is used.

        The last batch must be recognised in time, because it ends a gradient accumulation.
        """
        items = islice(items, self._skip, None)
        first = next(items, _END)
        if first is _END:
            self.total = self._skip

        def rest(item: Item, count: int) -> Iterator[Item]:
            while item is not _END:
                following = next(items, _END)
                count = count + 1
                if following is _END:
                    self.total = count
                elif self.total is not NOTHING and self.total <= count:
                    self.total = NOTHING  # The loader reported too short a length.
                yield item
                item = following

        return rest(first, self._skip)

    def _stream(self, loader: Any, same_on_all_ranks: bool) -> Iterator[Any]:
        """Read a loader with random generators of its own, seeded from the global state."""
        seed = self._seed_from(torch.get_rng_state())
        seed = self._ranks.from_main(seed) if same_on_all_ranks else seed
        return _read_with_own_rng(loader, seeded_random_state(seed))

    def _rest_of_stream(self, loader: Any, remainder: Remainder, indexed: bool) -> Iterator[Any]:
        """Read a loader in the interrupted epoch's order, and skip the batches that are done."""
        state = remainder.random
        # A single process reads an indexed loader with the global generators. In every other case,
        # `_stream` has derived a seed from them.
        if not (indexed and remainder.began_alone):
            state = seeded_random_state(self._seed_from(state["torch"]))
        loaders.set_generator_states(loader, remainder.generators)
        if self.total:
            self.total = max(self.total - remainder.passed, 0)
        return islice(_read_with_own_rng(loader, state), remainder.passed, None)

    def _seed_from(self, state: torch.Tensor) -> int:
        return zlib.crc32(state.numpy().tobytes(), self._epoch)


def _read_with_own_rng(loader: Any, state: dict[str, Any]) -> Iterator[Any]:
    """Yield batches under a separate random state, so that the model's draws do not affect them."""
    batches = None
    while True:
        with keeping_random_state(()):
            set_random_state(state, ())
            batches = iter(loader) if batches is None else batches
            batch = next(batches, _END)
            state = get_random_state(())
        if batch is _END:
            return
        yield batch


class _RoundRobinSampler:
    """Yields the indices of this rank's round-robin batches, in the order that rank 0 draws.

    A share of fewer than `count` batches is padded with the loader's first batch.
    """

    def __init__(self, loader: DataLoader[Any], ranks: TrainerRanks, count: int) -> None:
        self._loader = loader
        self._ranks = ranks
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        loader, ranks = self._loader, self._ranks
        own_state = get_random_state(())
        state, generators = ranks.from_main((own_state, loaders.generator_states(loader)))
        set_random_state(state, ())
        loaders.set_generator_states(loader, generators)
        chosen: list[Any] = []
        first: list[Any] = []
        for number, indices in enumerate(loaders.index_sampler_of(loader)):
            first = first or [indices]
            if number % ranks.shares == ranks.share:
                chosen.append(indices)
        if ranks.rank > 0 and ranks.shares > 1:
            set_random_state(own_state, ())
        yield from chosen + first * (self._count - len(chosen))
