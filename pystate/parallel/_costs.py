"""The cost model: seconds and bytes on one device, for one forward and backward pass."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pystate.parallel._cluster import Cluster
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import (
    COLLECTIVES,
    Layout,
    Mesh,
    Port,
    axes_of,
    devices_along,
    pieces,
    route,
    traffic,
)
from pystate.parallel._strategies import Choice, strategy_of

Table = NDArray[np.float64]

# A trained weight comes with its gradient and Adam's two moments.
COPIES_OF_A_TRAINED_WEIGHT = 4
# A backward pass finds two gradients where the forward found one result.
PASSES_WITH_BACKWARD = 3
# A batch norm or a cross-entropy that exchanges statistics runs as several plain operations.
PASSES_WITHOUT_A_FUSED_KERNEL = 4


class Collective(NamedTuple):
    phase: str  # "forward" or "backward"
    kind: str
    devices: int
    bytes: int  # of the larger of what goes in and what comes out, on one device
    tensor: str


def work_seconds(op: Op, share: float, tensor_shares: list[float], cluster: Cluster) -> float:
    """Bound by arithmetic or by memory, whichever is slower.

    The device does `share` of the work, and holds these shares of the inputs and the result.
    """
    touched = [one.bytes * own for one, own in zip((*op.inputs, op), tensor_shares, strict=True)]
    if op.rule is not None and op.rule.family == "embedding":
        touched[0] = touched[-1]  # only the rows that are looked up
    flops = op.rule.flops * share if op.rule else 0
    busy = (
        0 if op.is_view else max(flops / cluster.compute, sum(touched) / cluster.memory_bandwidth)
    )
    return (busy + cluster.overhead) * (PASSES_WITH_BACKWARD if op.has_gradient else 1)


def own_seconds(op: Op, choice: Choice, mesh: Mesh, cluster: Cluster) -> float:
    if op.role != "call":
        return 0.0
    strategy = strategy_of(op, choice)
    ports = (*strategy.inputs, strategy.output)
    shares = [1 / pieces(port.value, mesh) for port in ports]
    seconds = work_seconds(op, 1 / pieces(choice, mesh), shares, cluster)
    if any(_statistics(op, choice, mesh)):
        seconds *= PASSES_WITHOUT_A_FUSED_KERNEL
    for one in _statistics(op, choice, mesh):
        seconds += cluster.latency + one.bytes * (1 - 1 / one.devices) / cluster.bandwidth
    return seconds


def is_kept(op: Op) -> bool:
    """Every result that has a gradient counts as kept for the backward pass."""
    if op.role == "call":
        return op.has_gradient and not op.is_view
    return not op.has_gradient if op.role == "output" else op.role != "fork"


def own_bytes(op: Op, choice: Choice, mesh: Mesh) -> float:
    held = op.bytes / pieces(strategy_of(op, choice).output.value, mesh) if is_kept(op) else 0
    return held * (COPIES_OF_A_TRAINED_WEIGHT if op.role == "parameter" and op.has_gradient else 1)


def conversion_tables(
    sources: tuple[Port, ...],
    targets: tuple[Port, ...],
    size: int,
    with_gradient: bool,
    mesh: Mesh,
    cluster: Cluster,
) -> tuple[Table, Table, NDArray[np.bool_]]:
    """For each pair: the seconds, the bytes of the converted copy, and whether there is one."""

    def seconds_between(starts: list[Layout], ends: list[Layout]) -> Table:
        moved: Table = np.array([[traffic(start, end, mesh) for end in ends] for start in starts])
        sending, touching = size / cluster.bandwidth, size / cluster.memory_bandwidth
        rates = cluster.latency, sending, sending * cluster.gather_slowdown, touching
        seconds: Table = moved @ np.array(rates)
        return seconds

    had, wanted = [one.value for one in sources], [one.value for one in targets]
    seconds = seconds_between(had, wanted)
    differs = (np.array(had)[:, None] != np.array(wanted)[None]).any(axis=2)
    kept = np.zeros_like(seconds)
    if with_gradient:
        seconds += seconds_between([x.gradient for x in targets], [x.gradient for x in sources]).T
        kept += differs * np.array([size / pieces(layout, mesh) for layout in wanted])
    return seconds, kept, differs


def list_collectives(graph: OpGraph, choices: Mapping[Op, Choice], mesh: Mesh) -> list[Collective]:
    """Those of the forward pass in their order, and then those of the backward pass."""
    found = []
    devices = devices_along(range(len(mesh)), mesh)
    if graph.draws_random and devices > 1:
        size = len(torch.get_rng_state())
        found.append(Collective("forward", "broadcast", devices, size, "random state"))
    for op in graph.ops:
        for one, target in zip(op.inputs, strategy_of(op, choices[op]).inputs, strict=True):
            source = strategy_of(one, choices[one]).output
            routes = {"forward": route(source.value, target.value, mesh)}
            if one.has_gradient and op.has_gradient:
                routes["backward"] = route(target.gradient, source.gradient, mesh)
            name = one.source if one.role == "parameter" else one.name.removesuffix(":fork")
            found += [
                Collective(phase, kind, devices_along(axes, mesh), round(share * one.bytes), name)
                for phase, steps in routes.items()
                for kind, axes, _, share in steps
                if kind in COLLECTIVES
            ]
        found += _statistics(op, choices[op], mesh)
    return sorted(found, key=lambda one: one.phase == "backward")


def _statistics(op: Op, choice: Choice, mesh: Mesh) -> Iterator[Collective]:
    if op.rule is None or not op.rule.statistics_bytes:
        return
    if (parts := devices_along(axes_of(choice, op.rule.statistics_label), mesh)) > 1:
        own = op.rule.statistics_bytes * max(1, op.itemsize // 4) * parts // pieces(choice, mesh)
        size = own * parts
        yield Collective("forward", "all_gather", parts, size, op.name)
        if op.has_gradient and op.inputs[0].has_gradient:
            yield Collective("backward", "reduce_scatter", parts, size, op.name)
