"""DistributedDataParallel, also under `Join`, and ZeroRedundancyOptimizer."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from pystate._common.model_index import ModelIndex
from pystate._common.nested import tensors_in
from pystate._common.patching import replaced
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.ranks import PollRequest
from pystate.monitor._stacks.base import Shard, Span, Stack


class DataParallelStack(Stack):
    name = "DDP"

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper, self.may_join = wrapper, bool(wrapper._join_config.enable)

    @property
    def splits_updates(self) -> bool:
        """A rank that has joined makes no update at all."""
        return self.may_join

    def spans(self) -> list[Span]:
        return [Span.of(self._wrapper.process_group)]

    def pieces(self) -> dict[int, Shard]:
        """Those that it is told to ignore, such as experts, are each rank's own."""
        reduced = set(map(id, self._wrapper._module_parameters))
        own = Shard.in_group(self._wrapper.process_group)
        return {id(x): Shard() if id(x) in reduced else own for x in self._wrapper.parameters()}

    def skip_obstacle(self) -> str | None:
        for _, state in self._wrapper._comm_hooks:
            with unobserved():
                names = *getattr(state, "__dict__", ()), *getattr(state, "__slots__", ())
                kept = tensors_in([state, *(getattr(state, name, None) for name in names)])
                if not all(one.isfinite().all() for one in kept):
                    return (
                        f"It has reached the {type(state).__name__} of DDP's communication hook, "
                        "which would spoil every later step. So the update cannot be skipped."
                    )
        return None

    def replaying(self) -> AbstractContextManager[Any]:
        """The reducer would spread the fault to every rank, and must not be left in mid-step."""
        return replaced(self._wrapper, "forward", self._forward_without_reducer)

    def _forward_without_reducer(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper
        if wrapper.device_ids:
            device = torch.device(wrapper.device_type, wrapper.device_ids[0])
            moved = Outline((args, kwargs), lambda x: x.to(device) if isinstance(x, Tensor) else x)
            args, kwargs = moved.rebuild(lambda leaf: leaf)
        return wrapper.module(*args, **kwargs)


class WatchedRedundancyOptimizer(WatchedOptimizer):
    """Each rank updates its own parameters with an inner optimizer, and then sends them round."""

    splits_state = True

    def __init__(self, optimizer: Any, model_index: ModelIndex) -> None:
        super().__init__(optimizer, model_index)
        self.can_stop_update = self.shows_gradients = not optimizer._overlap_with_ddp
        self.shows_state = self.can_stop_update

    @property
    def inner(self) -> Any:
        return getattr(self.optimizer, "optim", self.optimizer)

    def blind_spots(self) -> list[str]:
        overlapping = (
            "With overlap_with_ddp=True the optimizer steps inside DDP's reducer, so updates are "
            "neither seen nor stopped. Turn that off to have them watched."
        )
        return [] if self.can_stop_update else [overlapping]


class JoinedRank(Protocol):
    def follow(self, wrappers: list[nn.Module], request: PollRequest) -> None:
        """Do as the other ranks do after this poll, if one of these wraps the own model."""


_followers: weakref.WeakSet[JoinedRank] = weakref.WeakSet()


def follow_when_joined(follower: JoinedRank) -> Callable[[], None]:
    """Returns the function that ends it."""
    _patch_join()
    _followers.add(follower)
    return lambda: _followers.discard(follower)


@cache
def _patch_join() -> None:
    """A rank without inputs waits in an all-reduce of one number, which a poll also is."""
    count = Join._get_num_nonjoined_procs

    @wraps(count)
    def count_and_answer_polls(join: Any) -> Any:
        wrappers = [one for one in join._joinables if isinstance(one, nn.Module)]
        while (total := count(join)) < 0:
            for follower in list(_followers):
                follower.follow(wrappers, PollRequest.of_total(total))
        return total

    Join._get_num_nonjoined_procs = count_and_answer_polls  # type: ignore[method-assign]
