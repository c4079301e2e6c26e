"""FSDP in both its forms, and tensor parallelism."""

from functools import partial
from typing import Any

from torch import Tensor

from pystate._common.distributed import is_dtensor, own_rank
from pystate._common.model_index import ModelIndex, qualified
from pystate.monitor._stacks.base import FullWeight, Shard, Span, Stack


class MeshStack(Stack):
    """Parameters that are DTensors, as `fully_shard` and `parallelize_module` make them."""

    name = "FSDP2 or tensor parallel"
    shards_weights = True

    def __init__(self, shards: list[Any]) -> None:
        self._shards = shards
        self._meshes = list({id(one.device_mesh): one.device_mesh for one in shards}.values())

    def spans(self) -> list[Span]:
        return [
            Span(frozenset(mesh.mesh.flatten().tolist()), tuple(mesh.get_all_groups()))
            for mesh in self._meshes
        ]

    def pieces(self) -> dict[int, Shard]:
        return {id(one): _piece_of(one) for one in self._shards}

    def full_weights(self, model_index: ModelIndex) -> dict[str, FullWeight | None]:
        shards = {name: one for name, one in model_index.parameters().items() if is_dtensor(one)}
        return {
            name: FullWeight(x.numel() * x.element_size(), x.requires_grad, partial(_gather, x))
            for name, x in shards.items()
        }


class FlatStack(Stack):
    """One FullyShardedDataParallel, which holds its modules' weights in one flat parameter."""

    name = "FSDP1"
    shards_weights = True

    def __init__(self, unit: Any) -> None:
        self._unit = unit

    def spans(self) -> list[Span]:
        shards = Span.of(self._unit.process_group)
        if (across_nodes := getattr(self._unit, "_inter_node_pg", None)) is None:
            return [shards]
        # Hybrid sharding has a grid of ranks, of which this one knows its row and its column.
        replicas, own = Span.of(across_nodes), own_rank()
        grid = frozenset(
            row + column - own for row in replicas.members for column in shards.members
        )
        return [Span(grid, (*shards.groups, *replicas.groups))]

    def pieces(self) -> dict[int, Shard]:
        if (flat := self._unit._flat_param) is None:
            return {}
        is_sharded = self._unit._handle.uses_sharded_strategy
        piece = Shard.in_group(self._unit.process_group) if is_sharded else Shard()
        return {id(one): piece for one in (flat, *(flat._params or ()))}

    def full_weights(self, model_index: ModelIndex) -> dict[str, FullWeight | None]:
        if (flat := self._unit._flat_param) is None:
            return {}
        weights: dict[str, FullWeight | None] = {
            name: None for name, one in model_index.parameters().items() if one is flat
        }
        originals = flat._params or [flat] * len(flat._shapes)
        for (key, module, _), shape, original in zip(
            flat._param_infos, flat._shapes, originals, strict=True
        ):
            weights[qualified(model_index.names[module], key)] = FullWeight(
                shape.numel() * flat.element_size(),
                original.requires_grad,
                partial(self._summon, module, key),
            )
        return weights

    def _summon(self, module: Any, key: str) -> Tensor:
        with self._unit.summon_full_params(self._unit, recurse=False, writeback=False):
            whole: Tensor = getattr(module, key).detach().to("cpu", copy=True)
        return whole


def _piece_of(shard: Any) -> Shard:
    mesh, number, out_of = shard.device_mesh, 0, 1
    for placement, place, size in zip(
        shard.placements, mesh.get_coordinate() or (), mesh.shape, strict=False
    ):
        if not placement.is_replicate():
            number, out_of = number * size + place, out_of * size
    return Shard(number, out_of)


def _gather(shard: Any) -> Tensor:
    whole: Tensor = shard.detach().full_tensor().cpu()
    return whole
