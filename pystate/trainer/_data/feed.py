"""One rank's batches for one pass over a loader.

Every rank gets equally many, since each forward may hold collectives. A rank that has run out
repeats a batch, which is marked as a filler.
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

Item = tuple[Any, bool]  # a batch, and whether it is a filler
_END: Any = object()


class Feed:
    """Iterate over it once. `total` is exact when the last batch has been handed out.

    Given a `remainder`, it holds only that part of the epoch. It passes over its first `skip`.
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
        self._ranks, self._epoch, self._skip = ranks, epoch, skip
        split_already = ranks.split_already
        if phase == "TRAIN":
            for part in (loader, *loaders.samplers_of(loader), getattr(loader, "dataset", None)):
                if callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(epoch)  # type: ignore[union-attr]
        elif loaders.has_duplicates(loader) or (phase == "PREDICT" and loaders.is_shuffled(loader)):
            split_already &= not loaders.has_duplicates(loader)  # Without its sampler it is whole.
            loader = loaders.rebuilt(loader, batch_size=loader.batch_size)
        if remainder is not None and remainder.source != "stream":
            loader, remainder, split_already = remaining_loader(loader, remainder), None, False
        self.total = length_of(loader)
        indexed = loaders.is_indexed(loader) and self.total is not NOTHING

        if remainder is not None:
            self._items = self._own_turns(self._rest_of_stream(loader, remainder, indexed))
        elif ranks.shares > 1 and (split_already or loaders.is_split(loader, ranks)):
            self._items = self._evened(loader if indexed else self._stream(loader, False))
        elif ranks.shares > 1 and not ranks.may_take_turns:
            raise ValueError(
                "The model is tensor parallel over some of the ranks, which must get the same "
                "batches. Train on a loader whose sampler splits the data over the data-parallel "
                "ranks alone, and evaluate with split_data=False."
            )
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
        batches = self._whole(loaders.with_index_sampler(loader, own))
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

        if loaders.is_indexed(own) and len(set(self._ranks.each(self.total))) == 1:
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
        seed = self._seed_from(torch.get_rng_state())
        seed = self._ranks.of_main(seed) if same_on_all_ranks else seed
        return _read_aside(loader, seeded_random_state(seed))

    def _rest_of_stream(self, loader: Any, remainder: Remainder, indexed: bool) -> Iterator[Any]:
        state = remainder.random
        if not (indexed and remainder.began_alone):  # That one drew from the global generators.
            state = seeded_random_state(self._seed_from(state["torch"]))
        loaders.set_generator_states(loader, remainder.generators)
        self.total = self.total and max(self.total - remainder.passed, 0)
        return islice(_read_aside(loader, state), remainder.passed, None)

    def _seed_from(self, state: torch.Tensor) -> int:
        return zlib.crc32(state.numpy().tobytes(), self._epoch)


def _read_aside(loader: Any, state: dict[str, Any]) -> Iterator[Any]:
    """With random generators of its own, so that it is the same whatever the model draws."""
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


class _OwnIndices:
    """This rank's turns at a loader's batches, in the order that the main rank draws."""

    def __init__(self, loader: DataLoader[Any], ranks: TrainerRanks, count: int) -> None:
        self._loader, self._ranks, self._count = loader, ranks, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        loader, ranks = self._loader, self._ranks
        own_state = get_random_state(())
        state, generators = ranks.of_main((own_state, loaders.generator_states(loader)))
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
