"""Computes the total gradient norm and clips by it, for plain, FSDP1 and DTensor parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.distributed import is_dtensor
from pystate.trainer._core.context import Context


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(optimizer: Any) -> list[Tensor]:
    return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]


def has_gradients(ctx: Context) -> bool:
    """Whether any gradient exists. Under FSDP1 all ranks decide together.

    One rank's shards may hold nothing but frozen weights.
    """
    has_any = bool(gradients_of(ctx.run.optimizer))
    run_state = ctx._run_state
    return bool(run_state.ranks.largest(has_any)) if run_state.fsdp1_units else has_any


def gradient_norm(ctx: Context) -> float:
    """The gradient norm of the full model. Every rank must call this."""
    units = ctx._run_state.fsdp1_units
    norms = [unit.clip_grad_norm_(math.inf) for unit in units]
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    parameters = parameters_of(ctx.run.optimizer)
    for group in _by_mesh(parameter for parameter in parameters if parameter not in in_units):
        gradients = [parameter.grad for parameter in group if parameter.grad is not None]
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
        values = [_norms_of_shards(x) if _is_offloaded(x) else x for x in values]
        norms.append(nn.utils.get_total_norm(values))
    return math.hypot(*map(as_float, norms))


def clip(ctx: Context, max_norm: float) -> Tensor:
    """Clip the gradients to `max_norm`, and return their norm before clipping."""
    parameters = parameters_of(ctx.run.optimizer)
    run_state = ctx._run_state
    if run_state.can_torch_clip and not run_state.fsdp1_units:
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    norm = torch.tensor(gradient_norm(ctx))
    for group in _by_mesh(parameters):
        nn.utils.clip_grads_with_norm_(group, max_norm, norm)
    return norm


def can_torch_clip(parameters: list[Tensor]) -> bool:
    """Whether `clip_grad_norm_` works on these parameters together."""
    return len(_by_mesh(parameters)) <= 1 and not any(map(_is_offloaded, parameters))


def _is_offloaded(tensor: Any) -> bool:
    return is_dtensor(tensor) and tensor.device.type != tensor.device_mesh.device_type


def _norms_of_shards(offloaded: Any) -> Any:
    """A DTensor of the same norm, on the GPUs. NCCL cannot add up what lies on the CPU."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = offloaded.device_mesh
    norm = offloaded.to_local().norm().view(1).to(mesh.device_type)
    placements = [one if one.is_replicate() else Shard(0) for one in offloaded.placements]
    return DTensor.from_local(norm, mesh, placements)


def _by_mesh(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group parameters by device mesh, with plain tensors in a group of their own.

    One torch operation cannot mix DTensors of two meshes, or DTensors and plain tensors.
    """
    groups = defaultdict(list)
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(groups.values())


def as_float(norm: Any) -> float:
    return float(norm.full_tensor() if is_dtensor(norm) else norm)
