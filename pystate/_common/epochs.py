"""Records each pass of any DataLoader: its first indices, and whether training has drawn on it.

It takes no names from a module that imports torch, for the reason that `journal` gives.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from pystate._common import lines
from pystate._common.patches import patched
from pystate._common.stack_dumps import dump_file
from pystate._common.worker_noise import WorkerNoise

_MAX_EPOCHS = 64
_FIRST_INDICES = 32
_LOADERS_WITH_A_LOOK_AT_WORKERS = 4
_SHUFFLING = re.compile("Random|Shuffl")


@dataclass(eq=False)
class Epoch:
    """One pass of a loader. The steps are those of all optimizers in the process."""

    line: "lines.Line"
    dataset: tuple[int, Any]
    """Its id, and a weak reference if it allows one, since a later dataset may get the same id."""
    samples: int | None
    workers: int
    shuffler: str | None
    """The class of the sampler, if that says that it shuffles."""
    takes_epoch: bool
    """Whether the sampler has a `set_epoch`."""
    first_step: int
    last_step: int
    order: int
    """The id of the sampler's iterator. A loader with persistent workers replaces only that."""
    batches: int = 0
    batch_size: int = 0
    has_ended: bool = False
    first_indices: list[Any] = field(default_factory=list)

    @property
    def has_trained(self) -> bool:
        return self.last_step > self.first_step


class Epochs:
    def __init__(self) -> None:
        self.steps = 0
        """The steps of all optimizers so far. The monitor's hook counts them."""
        self.requests = 0
        """How many batches all loaders have asked their samplers for."""
        self.latest: Epoch | None = None
        """The pass that has asked last."""
        self.noise: dict[int, WorkerNoise] = {}
        """By the id of the dataset."""
        self._recent: deque[Epoch] = deque(maxlen=_MAX_EPOCHS)
        self._running: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()

    def of_training(self, since: int) -> list[Epoch]:
        """The passes over the dataset that training has drawn on last, from that step on."""
        trained = [one for one in list(self._recent) if one.has_trained and one.last_step >= since]
        latest = max(reversed(trained), key=lambda one: one.last_step, default=None)
        return [one for one in trained if latest and _are_of_one_dataset(one, latest)]

    def count_finished(self, since: int) -> int:
        """The training passes that have ended. A script may make a new dataset for each."""
        return sum(x.has_ended and x.has_trained and x.last_step >= since for x in [*self._recent])

    @contextmanager
    def recording(self) -> Iterator[None]:
        module = "torch.utils.data.dataloader"
        with (
            patched(f"{module}:_BaseDataLoaderIter._next_index", self._noting_indices),
            patched(f"{module}:_MultiProcessingDataLoaderIter.__init__", self._looking_at_workers),
        ):
            yield

    def _noting_indices(self, next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(next_index)
        def note_next_index(iterator: Any) -> Any:
            epoch = self._running.get(iterator)
            if epoch is None or epoch.order != id(iterator._sampler_iter):
                epoch = self._running[iterator] = self._begin(iterator)
            self.latest, self.requests = epoch, self.requests + 1
            try:
                indices = next_index(iterator)
            except StopIteration:
                epoch.has_ended = True
                raise
            epoch.batches, epoch.last_step = epoch.batches + 1, self.steps
            if epoch.batches <= _FIRST_INDICES and type(indices) is list:
                epoch.batch_size = epoch.batch_size or len(indices)
                room = _FIRST_INDICES - len(epoch.first_indices)
                epoch.first_indices += [one for one in indices[:room] if type(one) is int]
            return indices

        return note_next_index

    def _begin(self, iterator: Any) -> Epoch:
        dataset, reference, samples = iterator._dataset, None, None
        with suppress(TypeError):
            reference = weakref.ref(dataset)
        if not hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__"):
            with suppress(Exception):
                samples = len(dataset)
        samplers = list(_chain_of(iterator._index_sampler))
        epoch = Epoch(
            lines.script_line(),
            (id(dataset), reference),
            samples,
            iterator._num_workers,
            next((type(one).__name__ for one in samplers if _shuffles(one)), None),
            any(hasattr(one, "set_epoch") for one in samplers),
            self.steps,
            self.steps,
            id(iterator._sampler_iter),
        )
        # A script that draws one batch from a new iterator in every step must not crowd others out.
        if self._recent and self._recent[-1].has_ended and not self._recent[-1].has_trained:
            self._recent.pop()
        self._recent.append(epoch)
        return epoch

    def _looking_at_workers(self, start: Callable[..., None]) -> Callable[..., None]:
        @wraps(start)
        def start_and_look(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            dump_file()  # A worker that hangs can then be asked for its stack.
            key = id(loader.dataset)
            is_new = key not in self.noise and len(self.noise) < _LOADERS_WITH_A_LOOK_AT_WORKERS
            if not is_new or loader.num_workers < 2:
                return start(iterator, loader, *args, **kwargs)
            self.noise[key] = WorkerNoise(loader.dataset)
            with self.noise[key].in_forked_workers():
                return start(iterator, loader, *args, **kwargs)

        return start_and_look


epochs = Epochs()


def _are_of_one_dataset(first: Epoch, second: Epoch) -> bool:
    return first.dataset[0] == second.dataset[0] and first.dataset[1] is second.dataset[1]


def _chain_of(sampler: Any) -> Iterator[Any]:
    """A batch sampler, and the samplers inside it."""
    for _ in range(4):
        if sampler is not None:
            yield sampler
            inner = getattr(sampler, "__dict__", {})
            sampler = inner.get("batch_sampler", inner.get("sampler"))


def _shuffles(sampler: Any) -> bool:
    return getattr(sampler, "shuffle", bool(_SHUFFLING.search(type(sampler).__name__))) is True
