"""From a model and an example to a plan."""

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
from pystate.parallel._layouts import WHOLE, Mesh
from pystate.parallel._plan import Plan
from pystate.parallel._record import ParameterLayout, PlanData
from pystate.parallel._search import data_parallel, search
from pystate.parallel._settings import current_settings
from pystate.parallel._tracing import Call, trace

# The candidates grow exponentially with the axes.
_MOST_AXES = 3


def plan(
    model: nn.Module,
    example_inputs: tuple[Any, ...] | Mapping[str, Any],
    devices: int | Sequence[int],
    cluster: Cluster | None = None,
    memory_limit: float | None = None,
) -> Plan:
    """Finds the cuts with the least modelled time. It needs no process group and no weights.

    The plan is for a forward and a backward pass; under `torch.no_grad()`, for a forward alone.

    Args:
        model: in the mode that it will mostly run in. It may be on the meta device.
        example_inputs: one whole batch: a tuple of arguments, or a dict of keyword arguments.
        devices: how many, or the shape of their mesh, such as `(2, 4)`.
        cluster: their speeds.
        memory_limit: the most bytes that the plan may need on one device.
    """
    torch_internals.require(torch_internals.PLANNER)
    _check_arguments(model, cluster, memory_limit)
    mesh, call = _mesh_of(devices), _call_of(example_inputs)
    cluster, settings = cluster or Cluster(), current_settings()
    graph = build_graph(trace(model, call, torch.device("cpu")), torch.is_grad_enabled())
    baseline = data_parallel(graph, mesh, cluster)
    best = search(graph, mesh, cluster, settings, baseline, memory_limit)
    layouts = {op.source: best.choices[op] for op in graph.ops if op.role == "parameter"}
    whole = (WHOLE,) * len(mesh)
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
                    tuple(one.shape), one.dtype.itemsize, layouts.get(name, whole)
                )
                for name, one in model.named_parameters()
            },
            collectives=tuple(list_collectives(graph, best.choices, mesh)),
            unknown_operations=graph.unknown,
            fingerprint=graph.fingerprint(),
            choices={op.name: choice for op, choice in best.choices.items() if choice != whole},
            baselines=baselines_of(model, graph, math.prod(mesh), cluster),
        )
    )


def _check_arguments(model: Any, cluster: Any, memory_limit: Any) -> None:
    check_model(model, "plan")
    for name, parameter in model.named_parameters():
        if is_dtensor(parameter):
            raise ValueError(f"plan: {name} is a DTensor already. Pass the model that is not cut.")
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
    if isinstance(devices, bool):
        raise TypeError(f"plan: devices is {devices}, but must be an integer.")
    if isinstance(devices, (tuple, list)):
        sizes = [whole_number(x, f"plan: devices[{i}]", 1) for i, x in enumerate(devices)]
        if not 1 <= len(sizes) <= _MOST_AXES:
            raise ValueError(
                f"plan: devices is {devices}, but a mesh has 1 to {_MOST_AXES} axes. "
                "Pass the number of devices to have one chosen."
            )
        return tuple(size for size in sizes if size > 1) or (1,)
    left, sizes, factor = whole_number(devices, "plan: devices", 1), [], 2
    while left > 1:
        if left % factor:
            factor += 1
        else:
            sizes.append(factor)
            left //= factor
    while len(sizes) > _MOST_AXES:
        sizes = sorted([sizes[0] * sizes[1], *sizes[2:]])
    return tuple(reversed(sizes)) or (1,)
