"""How a model is spread over ranks. An optimizer's side of that is a `WatchedOptimizer`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from pystate._common.model_index import ModelIndex


class StepReached(BaseException):
    """Ends a replay at an optimizer's step. The user's `except Exception` must not catch it."""


class Span(NamedTuple):
    """Some ranks, and the groups that reach them all when each is used in turn."""

    members: frozenset[int]
    groups: tuple[Any, ...]

    @classmethod
    def of(cls, group: Any) -> "Span":
        group = group or dist.group.WORLD
        return cls(frozenset(dist.get_process_group_ranks(group)), (group,))


class Shard(NamedTuple):
    """The part of a weight that this rank holds. Ranks with the same piece are replicas."""

    number: int = 0
    out_of: int = 1

    @classmethod
    def in_group(cls, group: Any = None) -> "Shard":
        return cls(dist.get_rank(group), dist.get_world_size(group))


class FullWeight(NamedTuple):
    nbytes: int
    is_trainable: bool
    fetch: Callable[[], Tensor]
    """If the weight is sharded, every rank has to call it."""


class Stack:
    name: str
    shards_weights = False
    """Its forward and backward cannot run on one rank alone."""
    may_join = False

    @property
    def splits_updates(self) -> bool:
        """Whether some ranks would not see a fault in an update for themselves."""
        return self.shards_weights

    def spans(self) -> list[Span]:
        """The ranks that must agree."""
        raise NotImplementedError

    def pieces(self) -> dict[int, Shard]:
        """By the ids of the parameters that it holds."""
        raise NotImplementedError

    def replaying(self) -> AbstractContextManager[Any]:
        """While it is open, a forward and a backward leave the stack's own state as it is."""
        return nullcontext()

    def skip_obstacle(self) -> str | None:
        """A sentence, if a fault has reached state of its own that dropping the update leaves."""
        return None

    def full_weights(self, model_index: ModelIndex) -> dict[str, FullWeight | None]:
        """For those that it shards, by their names. None stands for a parameter of its own."""
        return {}
