"""The stacks that one model runs under, and so the ranks that must agree."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pystate._common.distributed import collective_device, has_group
from pystate._common.model_index import ModelIndex
from pystate._common.wrappers import running_wrapper_of, spreads_over_devices
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._live.totals import Shares
from pystate.monitor._stacks.adapters import stacks_of
from pystate.monitor._stacks.base import FullWeight, Shard, Span, Stack


@dataclass(frozen=True)
class StackLayout:
    stacks: list[Stack]
    ranks: RankGroup | None
    """None if no other rank is known to train this model. They may be doing something else."""
    is_given: bool = False
    """The user has named the ranks."""
    _shares: dict[Any, Shares] = field(default_factory=dict)

    @property
    def lacks_ranks(self) -> bool:
        """There are other ranks, and nothing says whether they train this model."""
        return not (self.stacks or self.is_given) and has_group() and dist.get_world_size() > 1

    @property
    def shards_weights(self) -> bool:
        return any(one.shards_weights for one in self.stacks)

    @property
    def splits_updates(self) -> bool:
        """Of a stack that we do not know, we have to assume it."""
        return any(one.splits_updates for one in self.stacks) or (self.is_given and not self.stacks)

    def is_called_by_all(self, module: nn.Module | None) -> bool:
        """One rank may call the model inside a DDP by itself. None stands for a step function."""
        if module is None or self.shards_weights or not self.stacks:
            return True
        return any(
            map(spreads_over_devices, [running_wrapper_of(module) or module, *module.modules()])
        )

    @cached_property
    def pieces(self) -> dict[int, Shard]:
        """By the ids of the parameters that some stack holds. One may shard what another copies."""
        pairs = (pair for one in self.stacks for pair in one.pieces().items())
        return dict(sorted(pairs, key=lambda pair: pair[1].out_of))

    def gradient_shares(self, watched: WatchedOptimizer) -> Shares:
        if self.ranks is None or self.ranks.may_join or watched.splits_gradients:
            return 1.0
        parameters, size = watched.parameters(), len(self.ranks.members)
        if (key := (watched, len(parameters))) not in self._shares:
            shares = [self.pieces.get(id(one), Shard()).out_of / size for one in parameters]
            self._shares[key] = next(iter(shares), 1.0)
            if len(set(shares)) > 1:
                self._shares[key] = torch.tensor(shares, device=self.ranks.device)
        return self._shares[key]

    def full_weights(self, model_index: ModelIndex) -> dict[str, FullWeight | None]:
        return {n: x for one in self.stacks for n, x in one.full_weights(model_index).items()}


class LayoutFinder:
    """The search looks at every parameter, so its result serves until a wrapper is added.

    `group` is a process group, "world", "alone", or None to go by the stacks.
    """

    def __init__(
        self, model_index: ModelIndex, wrappers: Collection[nn.Module], group: Any
    ) -> None:
        self._model_index, self._wrappers, self._group = model_index, wrappers, group
        self._layout = StackLayout([], None)
        self._seen: tuple[int, Any] | None = None

    def find(self, renew: bool = False) -> StackLayout:
        now = len(self._wrappers), id(dist.group.WORLD) if has_group() else None
        if renew or now != self._seen:
            stacks = stacks_of(self._model_index, self._wrappers)
            self._layout = StackLayout(stacks, self._ranks_of(stacks), self._group is not None)
            self._seen = now
        return self._layout

    def _ranks_of(self, stacks: list[Stack]) -> RankGroup | None:
        if not has_group() or self._group == "alone":
            return None
        if self._group is None:
            spans = [span for one in stacks for span in one.spans()]
        else:
            spans = [Span.of(None if self._group == "world" else self._group)]
        members = frozenset().union(*(one.members for one in spans))
        if len(members) < 2:
            return None
        groups = _fewest_groups(spans, members)
        parameters = list(self._model_index.model.parameters())
        device = collective_device(parameters, any(not one.is_cpu for one in parameters), groups[0])
        return RankGroup(groups, tuple(sorted(members)), device, any(x.may_join for x in stacks))


def _fewest_groups(spans: list[Span], members: frozenset[int]) -> tuple[Any, ...]:
    """A group of our own would need the ranks outside these to make it too."""
    widest = [one for one in spans if one.members == members]
    if widest and len(groups := min((one.groups for one in widest), key=len)) == 1:
        return groups
    if len(members) == dist.get_world_size():
        return (dist.group.WORLD,)
    groups = groups if widest else tuple(group for one in spans for group in one.groups)
    by_members = {tuple(dist.get_process_group_ranks(one)): one for one in groups}
    return tuple(by_members[ranks] for ranks in sorted(by_members, key=_stride) if len(ranks) > 1)


def _stride(ranks: tuple[int, ...]) -> tuple[int, int]:
    """Every rank of a mesh puts its own groups in the same order by this."""
    return abs(ranks[-1] - ranks[0]), len(ranks)
