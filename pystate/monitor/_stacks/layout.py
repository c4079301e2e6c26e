"""Finds the stacks that a model runs under, and from them the ranks that must agree on a step."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pystate._common.distributed import collective_device, has_group
from pystate._common.model_index import ModelIndex
from pystate.monitor._stacks.adapters import stacks_of
from pystate.monitor._stacks.base import FullWeight, Shard, Span, Stack
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._stacks.ranks import RankGroup

Shares = Tensor | float
"""For each gradient, 1 divided by the number of ranks that hold a replica of it."""


@dataclass(frozen=True)
class StackLayout:
    """The stacks of one model, and the ranks that train it."""

    stacks: list[Stack]
    ranks: RankGroup | None
    """None if no other rank is known to train this model. Other ranks may be doing other work."""
    has_explicit_group: bool = False
    """Whether the user passed `group=` to `watch`."""
    _shares: dict[Any, Shares] = field(default_factory=dict)

    @property
    def lacks_ranks(self) -> bool:
        """Whether other ranks exist, but nothing shows whether they train this model."""
        return (
            not (self.stacks or self.has_explicit_group)
            and has_group()
            and dist.get_world_size() > 1
        )

    @property
    def shards_weights(self) -> bool:
        return any(stack.shards_weights for stack in self.stacks)

    @property
    def holds_gradients_back(self) -> bool:
        """Whether a sharded model only accumulates now. Its ranks need not meet in backward."""
        sharding = (stack for stack in self.stacks if stack.shards_weights)
        return self.shards_weights and not any(stack.reduces_gradients for stack in sharding)

    @property
    def stack_names(self) -> list[str]:
        return list(dict.fromkeys(stack.name for stack in self.stacks))

    @property
    def may_join(self) -> bool:
        return any(stack.may_join for stack in self.stacks)

    @cached_property
    def local_shards(self) -> dict[int, Shard]:
        """This rank's shard of each parameter that some stack manages, by parameter id.

        One stack may shard a parameter that another replicates. The finest sharding wins.
        """
        pairs = (pair for stack in self.stacks for pair in stack.local_shards().items())
        return dict(sorted(pairs, key=lambda pair: pair[1].out_of))

    def gradient_shares(self, watched: WatchedOptimizer) -> Shares:
        """Return the factors that make each gradient count once in a sum over the ranks."""
        if self.ranks is None or watched.splits_gradients:
            return 1.0
        parameters = watched.parameters()
        rank_count = len(self.ranks.members)
        key = watched, len(parameters)
        if key not in self._shares:
            shares = [
                self.local_shards.get(id(parameter), Shard()).out_of / rank_count
                for parameter in parameters
            ]
            self._shares[key] = next(iter(shares), 1.0)
            if len(set(shares)) > 1:
                self._shares[key] = torch.tensor(shares, device=self.ranks.device)
        return self._shares[key]

    def full_weights(self, model_index: ModelIndex) -> dict[str, FullWeight | None]:
        return {
            name: weight
            for stack in self.stacks
            for name, weight in stack.full_weights(model_index).items()
        }


def find_layout(model_index: ModelIndex, wrappers: Iterable[nn.Module], group: Any) -> StackLayout:
    """`group` is a process group, "world", "alone", or None to take the ranks from the stacks."""
    stacks = stacks_of(model_index, wrappers)
    stacks = list(filter(_has_living_groups, stacks)) if has_group() else stacks
    spans = []
    if has_group() and group is None:
        spans = [span for stack in stacks for span in stack.spans()]
    elif has_group() and group != "alone":
        spans = [Span.of(None if group == "world" else group)]
    ranks = None
    if len(members := frozenset().union(*(span.members for span in spans))) > 1:
        groups = _fewest_groups(spans, members)
        parameters = list(model_index.model.parameters())
        uses_accelerator = any(not parameter.is_cpu for parameter in parameters)
        device = collective_device(parameters, uses_accelerator, groups[0])
        ranks = RankGroup(groups, tuple(sorted(members)), device)
    return StackLayout(stacks, ranks, group is not None)


def _has_living_groups(stack: Stack) -> bool:
    """A script may destroy its process group, make another, and wrap the model anew."""
    try:
        stack.spans()
    except (KeyError, ValueError):
        return False
    return True


def _fewest_groups(spans: list[Span], members: frozenset[int]) -> tuple[Any, ...]:
    """Choose as few of the existing process groups as possible to connect `members`.

    Creating a new group is not an option, because the ranks outside `members` would have to help.
    """
    covering = [span.groups for span in spans if span.members == members]
    if covering:
        groups = min(covering, key=len)
        if len(groups) == 1:
            return groups
    else:
        groups = tuple(group for span in spans for group in span.groups)
    if len(members) == dist.get_world_size():
        return (dist.group.WORLD,)
    by_members = {tuple(dist.get_process_group_ranks(group)): group for group in groups}
    ordered = sorted(by_members, key=_group_sort_key)
    return tuple(by_members[ranks] for ranks in ordered if len(ranks) > 1)


def _group_sort_key(ranks: tuple[int, ...]) -> tuple[int, int]:
    """Return a key that sorts the groups of a mesh into the same order on every rank."""
    return abs(ranks[-1] - ranks[0]), len(ranks)
