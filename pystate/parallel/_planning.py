"""`plan`: checks the arguments, traces the model, and searches for the fastest sharding."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn

from pystate._common import torch_internals
from pystate._common.checks import check_model, whole_number
from pystate._common.distributed import is_dtensor
from pystate.parallel._baselines import baselines_of
from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import list_collectives
from pystate.parallel._graph import build_graph
from pystate.parallel._layouts import REPLICATED, Mesh
from pystate.parallel._plan import Plan
from pystate.parallel._plan_data import ParameterLayout, PlanData
from pystate.parallel._search import data_parallel, search
from pystate.parallel._settings import current_settings
from pystate.parallel._tracing import Call, trace

# The number of candidates grows exponentially with the number of mesh axes.
_MAX_AXES = 3


def plan(
    model: nn.Module,
    example_inputs: tuple[Any, ...] | Mapping[str, Any],
    devices: int | Sequence[int],
    cluster: Cluster | None = None,
    memory_limit: float | None = None,
) -> Plan:
    """Find the sharding of a model that has the lowest modelled step time.

    The model is traced with `torch.export`, and each operation gets data parallelism, tensor
    parallelism or a mix. Planning needs no process group and does not read the weights. The plan
    is for a forward and a backward pass, or under `torch.no_grad()` for a forward pass alone.
    `set_algo_parameters` changes how the search works.

    Args:
        model: The model, in the mode (train or eval) that it will mostly run in. It may be on the
            meta device, and is not changed.
        example_inputs: One full batch, as a tuple of arguments or a dict of keyword arguments.
        devices: The number of devices, or the shape of their mesh with up to three axes, such as
            `(2, 4)`. A number is factored into a mesh: 8 becomes `(2, 2, 2)`.
        cluster: The speeds of the devices and links. None means `Cluster()`, with which a small
            model is best left replicated.
        memory_limit: The most bytes that the plan may need on one device. None means no limit.
            Leave some room, since temporary tensors are not modelled.

    Returns:
        The plan. Print it to compare it with DDP and FSDP2, which are often faster, and call its
        `apply` on every rank to shard the model.

    Raises:
        TypeError: An argument has the wrong type, or an input is an object that cannot be traced.
        ValueError: The model cannot be traced, is already sharded or has lazy parameters;
            `devices` or `memory_limit` is out of range; or no plan fits in `memory_limit`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from pystate.parallel import plan
        >>> with torch.device("meta"):
        ...     model = nn.Sequential(nn.Linear(4096, 16384), nn.ReLU(), nn.Linear(16384, 4096))
        ...     batch = torch.empty(64, 4096)
        >>> best = plan(model, (batch,), devices=2)
        >>> best.parameter_cuts["0.weight"], best.parameter_cuts["2.weight"]
        ((2, 1), (1, 2))
        >>> best.seconds < best.baselines["DDP"].seconds
        True
    """
    torch_internals.require(torch_internals.PLANNER)
    _check_arguments(model, cluster, memory_limit)
    mesh = _mesh_of(devices)
    call = _call_of(example_inputs)
    cluster = cluster or Cluster()
    settings = current_settings()
    graph = build_graph(trace(model, call, torch.device("cpu")), torch.is_grad_enabled())
    baseline = data_parallel(graph, mesh, cluster)
    best = search(graph, mesh, cluster, settings, baseline, memory_limit)
    layouts = {op.source: best.choices[op] for op in graph.ops if op.role == "parameter"}
    replicated = (REPLICATED,) * len(mesh)
    return Plan(
        PlanData(
            model=type(model).__name__,
            mesh=mesh,
            cluster=cluster,
            settings=settings,
            seconds=best.seconds,
            data_parallel_seconds=baseline.seconds,
            memory_bytes=math.ceil(best.bytes),
            memory_price=best.price,
            exact=best.exact,
            parameters={
                name: ParameterLayout(
                    tuple(parameter.shape), parameter.dtype.itemsize, layouts.get(name, replicated)
                )
                for name, parameter in model.named_parameters()
            },
            collectives=tuple(list_collectives(graph, best.choices, mesh)),
            unknown_operations=graph.unknown,
            fingerprint=graph.fingerprint(),
            choices={
                op.name: choice for op, choice in best.choices.items() if choice != replicated
            },
            baselines=baselines_of(model, graph, math.prod(mesh), cluster),
        )
    )


def _check_arguments(model: Any, cluster: Any, memory_limit: Any) -> None:
    check_model(model, "plan")
    for name, parameter in model.named_parameters():
        if is_dtensor(parameter):
            raise ValueError(f"plan: {name} is a DTensor already. Pass the unsharded model.")
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"plan: {name} has no shape yet. Call the model once first.")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise TypeError(f"plan: cluster is {cluster!r}, but must be a Cluster or None.")
    if memory_limit is None:
        return
    if isinstance(memory_limit, bool) or not isinstance(memory_limit, Real):
        raise TypeError(f"plan: memory_limit is {memory_limit!r}, but must be a number of bytes.")
    if not float(memory_limit) > 0:
        raise ValueError(f"plan: memory_limit is {memory_limit}, but must be above 0, or None.")


def _call_of(example_inputs: Any) -> Call:
    if isinstance(example_inputs, Mapping):
        return Call((), example_inputs)
    if isinstance(example_inputs, (tuple, list)):
        return Call(tuple(example_inputs), {})
    raise TypeError(
        f"plan: example_inputs is a {type(example_inputs).__name__}, but must be a tuple of "
        "arguments, such as (x,), or a dict of keyword arguments."
    )


def _mesh_of(devices: Any) -> Mesh:
    """The mesh shape for `devices`. A number is split into its prime factors."""
    if isinstance(devices, bool):
        raise TypeError(f"plan: devices is {devices}, but must be an integer.")
    if isinstance(devices, (tuple, list)):
        sizes = [whole_number(size, f"plan: devices[{i}]", 1) for i, size in enumerate(devices)]
        if not 1 <= len(sizes) <= _MAX_AXES:
            raise ValueError(
                f"plan: devices is {devices}, but a mesh has 1 to {_MAX_AXES} axes. "
                "Pass the number of devices to have one chosen."
            )
        return tuple(size for size in sizes if size > 1) or (1,)
    remaining = whole_number(devices, "plan: devices", 1)
    sizes = []
    factor = 2
    while remaining > 1:
        if remaining % factor:
            factor += 1
        else:
            sizes.append(factor)
            remaining //= factor
    while len(sizes) > _MAX_AXES:  # Merge the two smallest axes.
        sizes = sorted([sizes[0] * sizes[1], *sizes[2:]])
    return tuple(reversed(sizes)) or (1,)
