"""The norm of a step's gradients, wherever they lie, and clipping by it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.distributed import is_dtensor
from pystate.trainer._core.context import Context


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def gradients_of(optimizer: Any) -> list[Tensor]:
    return [one.grad for one in parameters_of(optimizer) if one.grad is not None]


def has_gradients(ctx: Context) -> bool:
    """The ranks agree on it. Under FSDP1, one may hold nothing but frozen weights."""
    found, run_state = bool(gradients_of(ctx.run.optimizer)), ctx._run_state
    return bool(run_state.ranks.largest(found)) if run_state.fsdp1_units else found


def gradient_norm(ctx: Context) -> float:
    """That of the whole model. Every rank calls this."""
    units = ctx._run_state.fsdp1_units
    norms = [unit.clip_grad_norm_(math.inf) for unit in units]
    in_units = {one for unit in units for one in unit.parameters()}
    for group in _by_mesh(x for x in parameters_of(ctx.run.optimizer) if x not in in_units):
        gradients = [one.grad for one in group if one.grad is not None]
        values = [one.coalesce().values() if one.is_sparse else one for one in gradients]
        norms.append(nn.utils.get_total_norm(values))
    return math.hypot(*map(as_float, norms))


def clip(ctx: Context, max_norm: float) -> Tensor:
    """Returns the norm from before."""
    parameters, run_state = parameters_of(ctx.run.optimizer), ctx._run_state
    if not (run_state.fsdp1_units or run_state.has_several_meshes):
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    norm = torch.tensor(gradient_norm(ctx))
    for group in _by_mesh(parameters):
        nn.utils.clip_grads_with_norm_(group, max_norm, norm)
    return norm


def _by_mesh(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """One operation of torch cannot take DTensors of two meshes, or plain tensors beside them."""
    groups = defaultdict(list)
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(groups.values())


def as_float(norm: Any) -> float:
    return float(norm.full_tensor() if is_dtensor(norm) else norm)
