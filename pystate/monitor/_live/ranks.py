"""Brings the ranks that train one model to the same verdict."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pystate._common.anatomy import unwrapped
from pystate._common.distributed import carrier, has_group, is_dtensor, reduce_number, share_objects

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    group: Any
    device: torch.device
    sharded: bool

    def flag(self, own: bool) -> bool:
        """Whether it is true on any rank. A healthy step needs no other kind of collective."""
        return bool(reduce_number(own, dist.ReduceOp.MAX, self.device, self.group))

    def share(self, value: T) -> list[T]:
        return share_objects(value, self.device, self.group)


class RankFinder:
    """The search looks at every parameter, so its result serves until a wrapper is added."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ranks: Ranks | None = None
        self._wrapper_count = -1

    def find(self, wrappers: Collection[nn.Module], renew: bool) -> Ranks | None:
        model = self._model
        if renew or self._wrapper_count != len(wrappers):
            around = [one for one in wrappers if unwrapped(one) is unwrapped(model)]
            self._ranks = _find_ranks([*around, model, *model.children()], model.parameters())
            self._wrapper_count = len(wrappers)
        return self._ranks if self._ranks and has_group() else None


def _find_ranks(modules: Iterable[nn.Module], parameters: Iterable[Tensor]) -> Ranks | None:
    """None unless the model is under DDP or sharded: other ranks may be doing something else."""
    if not has_group() or dist.get_world_size() == 1:
        return None
    parameters = list(parameters)
    wrapper = next((one for one in modules if isinstance(one, DistributedDataParallel)), None)
    shard: Any = next(filter(is_dtensor, parameters), None)
    if wrapper is None and shard is None:
        return None
    group = None if wrapper is None else wrapper.process_group
    if wrapper is None and shard.device_mesh.ndim == 1:
        group = shard.device_mesh.get_group()
    return Ranks(group, carrier(parameters, group=group), shard is not None)
