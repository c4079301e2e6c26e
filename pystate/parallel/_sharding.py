"""Builds the sharded copy of a model, for `Plan.apply`."""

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
from pystate.parallel._layouts import REPLICATED, Layout, local_shape
from pystate.parallel._plan_data import PlanData
from pystate.parallel._refusals import add_refusals
from pystate.state import PartialState


def shard(model: nn.Module, plan: PlanData) -> nn.Module:
    _check_model(model, plan)
    grid = _set_up_grid(model, plan)
    layouts = {
        id(parameter): plan.parameters[name].layout for name, parameter in model.named_parameters()
    }

    def place(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) in layouts:
            return _shard_parameter(tensor, layouts[id(tensor)], grid)
        if tensor.is_meta:
            return _materialize_buffer(model, name, tensor, grid)
        return _broadcast_copy(tensor, grid)

    sharded = copy_with(model, place)
    sharded.forward = ShardedForward(sharded, plan, grid)
    add_refusals(sharded, math.prod(plan.mesh))
    if asks_for_checkpointing(model):
        warn_of_lost_checkpointing(model)
    return sharded


def _check_model(model: nn.Module, plan: PlanData) -> None:
    check_model(model, "apply")
    if has_dtensors(model):
        raise ValueError("apply: the model is sharded already. Pass the unsharded model.")
    given = {
        name: f"of shape {tuple(parameter.shape)}" for name, parameter in model.named_parameters()
    }
    planned = {name: f"of shape {parameter.shape}" for name, parameter in plan.parameters.items()}
    for name in planned | given:
        if given.get(name) != planned.get(name):
            raise ValueError(
                f"apply: {name} is {given.get(name, 'absent')} in this model, but "
                f"{planned.get(name, 'absent')} in the plan. Make a plan for this model."
            )


def _set_up_grid(model: nn.Module, plan: PlanData) -> Grid:
    """Check that the process group fits the plan and that all ranks agree, and pick a device."""
    devices = math.prod(plan.mesh)
    if not has_group():
        PartialState()  # Under a launcher, this starts the process group.
    if not has_group() or dist.get_world_size() != devices:
        actual = f"{dist.get_world_size()} ranks" if has_group() else "no process group"
        raise RuntimeError(
            f"apply: the plan is for {devices} devices, but this run has {actual}. "
            f"Start it with torchrun --nproc-per-node {devices}, or plan again."
        )
    decisions = plan.mesh, plan.cluster, plan.parameters, plan.choices
    on_meta = [tensor.is_meta for tensor in (*model.parameters(), *model.buffers())]
    digest = hashlib.sha256(repr((decisions, on_meta)).encode()).digest()
    if others := ranks_that_differ(digest):
        raise ValueError(
            f"apply: the ranks {others} have another plan than rank 0, or other tensors on the "
            "meta device. Build the model alike on all, and plan alike or load one saved plan."
        )
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_types = {parameter.device.type for parameter in model.parameters()}
    if accelerator is not None and accelerator.type in device_types | {
        collective_device(accelerated=True).type
    }:
        index = torch.accelerator.current_device_index()
        return grid_for(plan.mesh, torch.device(accelerator.type, index))
    return grid_for(plan.mesh, torch.device("cpu"))


def _shard_parameter(parameter: Tensor, layout: Layout, grid: Grid) -> nn.Parameter:
    if parameter.is_meta:
        shape = local_shape(tuple(parameter.shape), layout, grid.mesh)
        local = _unfilled(shape, parameter.dtype, grid.device)
    else:
        local = grid.local_shard(_broadcast_copy(parameter, grid), layout)
    placements = [Replicate() if dim == REPLICATED else Shard(dim) for dim in layout]
    dtensor = DTensor.from_local(local, grid.device_mesh, placements, run_check=False)
    return nn.Parameter(dtensor, parameter.requires_grad)


def _broadcast_copy(tensor: Tensor, grid: Grid) -> Tensor:
    """A copy of `tensor` on this rank's device, with rank 0's values."""
    result = tensor.detach().to(grid.device, copy=True, memory_format=torch.contiguous_format)
    dist.broadcast(result, 0)
    return result


def _unfilled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of NaN (or of zeros, if it is not floating point) for a checkpoint to fill.

    The NaN makes it obvious at once if no checkpoint was loaded.
    """
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def _materialize_buffer(model: nn.Module, name: str, tensor: Tensor, grid: Grid) -> Tensor:
    """Give a meta buffer memory, if a checkpoint or transformers can fill it.

    Otherwise it stays on the meta device, and the first call that needs it raises.
    """
    owner, key = owner_and_key(model, name)
    if key in owner._buffers and key not in owner._non_persistent_buffers_set:
        return _unfilled(tuple(tensor.shape), tensor.dtype, grid.device)
    # transformers keeps rotary frequencies and the like out of checkpoints, and recomputes them
    # in the `_init_weights` of the nearest enclosing model.
    path = name.split(".")[:-1]
    ancestors = [model.get_submodule(".".join(path[:end])) for end in range(len(path), -1, -1)]
    initialisers = (getattr(module, "_init_weights", None) for module in ancestors)
    initialise = next(filter(None, initialisers), None)
    if initialise is None or key not in owner._buffers:
        return tensor
    if not hasattr(model, "config") or not all(weight.is_meta for weight in owner.parameters()):
        return tensor
    stand_in = copy.copy(owner)
    stand_in._buffers = {
        buffer_name: None if old is None else _unfilled(tuple(old.shape), old.dtype, grid.device)
        for buffer_name, old in owner._buffers.items()
    }
    blank = getattr(stand_in, key)
    version = blank._version
    with torch.no_grad():
        initialise(stand_in)
    filled: Tensor = getattr(stand_in, key)
    is_untouched = filled is blank and filled._version == version
    return tensor if is_untouched else filled
