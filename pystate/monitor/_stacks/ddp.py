"""Adapters for DistributedDataParallel, also under `Join`, and for ZeroRedundancyOptimizer."""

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
    """A model that is wrapped in DistributedDataParallel."""

    name = "DDP"

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self.may_join = bool(wrapper._join_config.enable)

    @property
    def splits_updates(self) -> bool:
        """True under `Join`, because a rank that has joined makes no update at all."""
        return self.may_join

    def spans(self) -> list[Span]:
        return [Span.of(self._wrapper.process_group)]

    def local_shards(self) -> dict[int, Shard]:
        """Parameters are replicated, except those that DDP is told to ignore, such as experts."""
        reduced_ids = set(map(id, self._wrapper._module_parameters))
        rank_local = Shard.in_group(self._wrapper.process_group)
        return {
            id(parameter): Shard() if id(parameter) in reduced_ids else rank_local
            for parameter in self._wrapper.parameters()
        }

    def skip_obstacle(self) -> str | None:
        for _, state in self._wrapper._comm_hooks:
            with unobserved():
                names = *getattr(state, "__dict__", ()), *getattr(state, "__slots__", ())
                tensors = tensors_in([state, *(getattr(state, name, None) for name in names)])
                if not all(tensor.isfinite().all() for tensor in tensors):
                    return (
                        f"It has reached the {type(state).__name__} of DDP's communication hook, "
                        "which would corrupt every later step. So the update cannot be skipped."
                    )
        return None

    def replaying(self) -> AbstractContextManager[Any]:
        """Bypass the reducer, which would spread the fault and must not be left in mid-step."""
        return replaced(self._wrapper, "forward", self._forward_without_reducer)

    def _forward_without_reducer(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper
        if wrapper.device_ids:
            device = torch.device(wrapper.device_type, wrapper.device_ids[0])
            moved = Outline((args, kwargs), lambda x: x.to(device) if isinstance(x, Tensor) else x)
            args, kwargs = moved.rebuild(lambda leaf: leaf)
        return wrapper.module(*args, **kwargs)


class WatchedRedundancyOptimizer(WatchedOptimizer):
    """Adapts ZeroRedundancyOptimizer.

    Each rank updates its share of the parameters with an inner optimizer, and then broadcasts them.
    """

    splits_state = True

    def __init__(self, optimizer: Any, model_index: ModelIndex) -> None:
        super().__init__(optimizer, model_index)
        steps_after_backward = not optimizer._overlap_with_ddp
        self.can_stop_update = self.shows_gradients = self.shows_state = steps_after_backward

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
    """A watch on a rank that has run out of inputs under `Join`."""

    def follow(self, wrappers: list[nn.Module], request: PollRequest) -> None:
        """Take part in the collectives that follow a poll, if `wrappers` wrap the watched model."""


_followers: weakref.WeakSet[JoinedRank] = weakref.WeakSet()


def follow_when_joined(follower: JoinedRank) -> Callable[[], None]:
    """Pass the other ranks' polls to `follower` once this rank has joined.

    Return a function that unregisters the follower.
    """
    _patch_join()
    _followers.add(follower)
    return lambda: _followers.discard(follower)


@cache
def _patch_join() -> None:
    """Make a joined rank answer the other ranks' polls.

    A joined rank waits in an all-reduce of one number, which counts the active ranks. A poll
    matches that all-reduce, and is recognised by its negative sum.
    """
    count_active_ranks = Join._get_num_nonjoined_procs

    @wraps(count_active_ranks)
    def count_and_answer_polls(join: Any) -> Any:
        wrappers = [joinable for joinable in join._joinables if isinstance(joinable, nn.Module)]
        while (total := count_active_ranks(join)) < 0:
            for follower in list(_followers):
                follower.follow(wrappers, PollRequest.of_total(total))
        return total

    Join._get_num_nonjoined_procs = count_and_answer_polls  # type: ignore[method-assign]
