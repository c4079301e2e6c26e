"""Makes the sharded copy of a model."""

import copy
import hashlib
import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from pystate._common.checks import check_model
from pystate._common.distributed import collective_device, has_dtensors, has_group
from pystate.parallel._checkpointing import asks_for_checkpointing, warn_of_lost_checkpointing
from pystate.parallel._collectives import Grid, grid_for
from pystate.parallel._copies import copy_with, owner_and_key
from pystate.parallel._forward import ShardedForward, ranks_that_differ
from pystate.parallel._layouts import WHOLE, Layout, local_shape
from pystate.parallel._record import PlanData
from pystate.parallel._refusals import add_refusals
from pystate.state import PartialState


def shard(model: nn.Module, record: PlanData) -> nn.Module:
    _check_model(model, record)
    grid = _join(model, record)
    layouts = {id(one): record.parameters[name].layout for name, one in model.named_parameters()}

    def place(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) in layouts:
            return _cut(tensor, layouts[id(tensor)], grid)
        return _buffer(model, name, tensor, grid) if tensor.is_meta else _of_rank_zero(tensor, grid)

    sharded = copy_with(model, place)
    sharded.forward = ShardedForward(sharded, record, grid)
    add_refusals(sharded, math.prod(record.mesh))
    if asks_for_checkpointing(model):
        warn_of_lost_checkpointing(model)
    return sharded


def _check_model(model: nn.Module, record: PlanData) -> None:
    check_model(model, "apply")
    if has_dtensors(model):
        raise ValueError("apply: the model is sharded already. Pass the one that is not cut.")
    given = {name: f"of shape {tuple(one.shape)}" for name, one in model.named_parameters()}
    planned = {name: f"of shape {one.shape}" for name, one in record.parameters.items()}
    for name in planned | given:
        if given.get(name) != planned.get(name):
            raise ValueError(
                f"apply: {name} is {given.get(name, 'absent')} in this model, but "
                f"{planned.get(name, 'absent')} in the plan. Make a plan for this model."
            )


def _join(model: nn.Module, record: PlanData) -> Grid:
    devices = math.prod(record.mesh)
    if not has_group():
        PartialState()  # starts the group under a launcher
    if not has_group() or dist.get_world_size() != devices:
        found = f"{dist.get_world_size()} ranks" if has_group() else "no process group"
        raise RuntimeError(
            f"apply: the plan is for {devices} devices, but this run has {found}. "
            f"Start it with torchrun --nproc-per-node {devices}, or plan again."
        )
    decisions = record.mesh, record.cluster, record.parameters, record.choices
    on_meta = [one.is_meta for one in (*model.parameters(), *model.buffers())]
    if others := ranks_that_differ(hashlib.sha256(repr((decisions, on_meta)).encode()).digest()):
        raise ValueError(
            f"apply: the ranks {others} have another plan than rank 0, or other tensors on the "
            "meta device. Build the model alike on all, and plan alike or load one saved plan."
        )
    kind = torch.accelerator.current_accelerator(check_available=True)
    held = {one.device.type for one in model.parameters()}
    if kind is not None and kind.type in (*held, collective_device(accelerated=True).type):
        index = torch.accelerator.current_device_index()
        return grid_for(record.mesh, torch.device(kind.type, index))
    return grid_for(record.mesh, torch.device("cpu"))


def _cut(parameter: Tensor, layout: Layout, grid: Grid) -> nn.Parameter:
    if parameter.is_meta:
        shape = local_shape(tuple(parameter.shape), layout, grid.mesh)
        part = _unfilled(shape, parameter.dtype, grid.device)
    else:
        part = grid.own_part(_of_rank_zero(parameter, grid), layout)
    placements = [Replicate() if dim == WHOLE else Shard(dim) for dim in layout]
    spread = DTensor.from_local(part, grid.device_mesh, placements, run_check=False)
    return nn.Parameter(spread, parameter.requires_grad)


def _of_rank_zero(tensor: Tensor, grid: Grid) -> Tensor:
    own = tensor.detach().to(grid.device, copy=True, memory_format=torch.contiguous_format)
    dist.broadcast(own, 0)
    return own


def _unfilled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """NaN, so that a checkpoint that was never loaded shows at once."""
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def _buffer(model: nn.Module, name: str, tensor: Tensor, grid: Grid) -> Tensor:
    """For one on the meta device. It stays there if nothing will or can fill it."""
    owner, key = owner_and_key(model, name)
    if key in owner._buffers and key not in owner._non_persistent_buffers_set:
        return _unfilled(tuple(tensor.shape), tensor.dtype, grid.device)
    # transformers keeps rotary frequencies and the like out of checkpoints, and makes them again
    # in the `_init_weights` of the nearest model around them.
    path = name.split(".")[:-1]
    around = [model.get_submodule(".".join(path[:end])) for end in range(len(path), -1, -1)]
    initialise = next(filter(None, (getattr(one, "_init_weights", None) for one in around)), None)
    if initialise is None or key not in owner._buffers:
        return tensor
    if not hasattr(model, "config") or not all(one.is_meta for one in owner.parameters()):
        return tensor
    stand_in = copy.copy(owner)
    stand_in._buffers = {
        one: None if old is None else _unfilled(tuple(old.shape), old.dtype, grid.device)
        for one, old in owner._buffers.items()
    }
    blank = getattr(stand_in, key)
    version = blank._version
    with torch.no_grad():
        initialise(stand_in)
    made: Tensor = getattr(stand_in, key)
    return tensor if made is blank and made._version == version else made
