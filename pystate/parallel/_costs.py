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
    route,
    total_shards,
    traffic,
)
from pystate.parallel._strategies import Choice, strategy_of

Table = NDArray[np.float64]

# A trained weight comes with its gradient and Adam's two moments.
COPIES_OF_A_TRAINED_WEIGHT = 4
# For each result of the forward pass, the backward pass computes two gradients.
PASSES_WITH_BACKWARD = 3
# A batch norm or a cross-entropy that exchanges statistics runs as several plain operations.
PASSES_WITHOUT_A_FUSED_KERNEL = 4


class Collective(NamedTuple):
    """One collective that a planned step runs.

    Attributes:
        phase: "forward" or "backward".
        kind: "all_gather", "all_reduce", "reduce_scatter" or "broadcast".
        devices: How many devices take part in each group.
        bytes: The size of its input or of its output on one device, whichever is larger.
        tensor: The name of the parameter or traced operation, or "random state".
    """

    phase: str
    kind: str
    devices: int
    bytes: int
    tensor: str


def work_seconds(op: Op, share: float, tensor_shares: list[float], cluster: Cluster) -> float:
    """The time of `op` on one device: that of its arithmetic or its memory traffic, if slower.

    The device does the fraction `share` of the work. `tensor_shares` has the fraction that it
    holds of each input, and then of the result.
    """
    tensors = *op.inputs, op
    touched = [tensor.bytes * held for tensor, held in zip(tensors, tensor_shares, strict=True)]
    if op.rule is not None and op.rule.family == "embedding":
        touched[0] = touched[-1]  # Only the rows that are looked up are read.
    flops = op.rule.flops * share if op.rule else 0
    busy = 0.0
    if not op.is_view:
        busy = max(flops / cluster.compute, sum(touched) / cluster.memory_bandwidth)
    return (busy + cluster.overhead) * (PASSES_WITH_BACKWARD if op.has_gradient else 1)


def op_seconds(op: Op, choice: Choice, mesh: Mesh, cluster: Cluster) -> float:
    """The time of `op` under `choice`, without the conversions of its inputs."""
    if op.role != "call":
        return 0.0
    strategy = strategy_of(op, choice)
    ports = (*strategy.inputs, strategy.output)
    shares = [1 / total_shards(port.value, mesh) for port in ports]
    seconds = work_seconds(op, 1 / total_shards(choice, mesh), shares, cluster)
    if any(_statistics_exchanges(op, choice, mesh)):
        seconds *= PASSES_WITHOUT_A_FUSED_KERNEL
    for exchange in _statistics_exchanges(op, choice, mesh):
        seconds += cluster.latency + exchange.bytes * (1 - 1 / exchange.devices) / cluster.bandwidth
    return seconds


def is_saved_for_backward(op: Op) -> bool:
    """Whether the tensor counts towards memory.

    Every result that has a gradient counts as saved, which is more than autograd saves.
    """
    if op.role == "call":
        return op.has_gradient and not op.is_view
    if op.role == "output":
        return not op.has_gradient
    return op.role != "fork"


def op_bytes(op: Op, choice: Choice, mesh: Mesh) -> float:
    """The memory that the result of `op` takes on one device, under `choice`."""
    if not is_saved_for_backward(op):
        return 0
    size = op.bytes / total_shards(strategy_of(op, choice).output.value, mesh)
    return size * COPIES_OF_A_TRAINED_WEIGHT if op.role == "parameter" and op.has_gradient else size


def conversion_tables(
    sources: tuple[Port, ...],
    targets: tuple[Port, ...],
    size: int,
    with_gradient: bool,
    mesh: Mesh,
    cluster: Cluster,
) -> tuple[Table, Table, NDArray[np.bool_]]:
    """The cost of converting a tensor of `size` bytes from each source to each target.

    The tables hold the seconds, the bytes of the converted copy that is saved for backward, and
    whether the two layouts differ.
    """

    def seconds_between(starts: list[Layout], ends: list[Layout]) -> Table:
        moved: Table = np.array([[traffic(start, end, mesh) for end in ends] for start in starts])
        sending = size / cluster.bandwidth
        touching = size / cluster.memory_bandwidth
        rates = cluster.latency, sending, sending * cluster.gather_slowdown, touching
        seconds: Table = moved @ np.array(rates)
        return seconds

    source_layouts = [port.value for port in sources]
    target_layouts = [port.value for port in targets]
    seconds = seconds_between(source_layouts, target_layouts)
    differs = (np.array(source_layouts)[:, None] != np.array(target_layouts)[None]).any(axis=2)
    saved_bytes = np.zeros_like(seconds)
    if with_gradient:
        target_gradients = [port.gradient for port in targets]
        source_gradients = [port.gradient for port in sources]
        seconds += seconds_between(target_gradients, source_gradients).T
        saved_bytes += differs * np.array(
            [size / total_shards(layout, mesh) for layout in target_layouts]
        )
    return seconds, saved_bytes, differs


def list_collectives(graph: OpGraph, choices: Mapping[Op, Choice], mesh: Mesh) -> list[Collective]:
    """The collectives of one step: first the forward pass's in order, then the backward's."""
    collectives = []
    devices = devices_along(range(len(mesh)), mesh)
    if graph.draws_random and devices > 1:
        size = len(torch.get_rng_state())
        collectives.append(Collective("forward", "broadcast", devices, size, "random state"))
    for op in graph.ops:
        for producer, target in zip(op.inputs, strategy_of(op, choices[op]).inputs, strict=True):
            source = strategy_of(producer, choices[producer]).output
            routes = {"forward": route(source.value, target.value, mesh)}
            if producer.has_gradient and op.has_gradient:
                routes["backward"] = route(target.gradient, source.gradient, mesh)
            name = (
                producer.source
                if producer.role == "parameter"
                else producer.name.removesuffix(":fork")
            )
            collectives += [
                Collective(
                    phase, kind, devices_along(axes, mesh), round(share * producer.bytes), name
                )
                for phase, steps in routes.items()
                for kind, axes, _, share in steps
                if kind in COLLECTIVES
            ]
        collectives += _statistics_exchanges(op, choices[op], mesh)
    return sorted(collectives, key=lambda collective: collective.phase == "backward")


def _statistics_exchanges(op: Op, choice: Choice, mesh: Mesh) -> Iterator[Collective]:
    """The collectives inside a sharded batch norm or cross-entropy."""
    if op.rule is None or not op.rule.statistics_bytes:
        return
    shards = devices_along(axes_of(choice, op.rule.statistics_label), mesh)
    if shards > 1:
        # The rule counts float32 statistics. A float64 operation exchanges twice as much.
        full_bytes = op.rule.statistics_bytes * max(1, op.itemsize // 4)
        local_bytes = full_bytes * shards // total_shards(choice, mesh)
        size = local_bytes * shards
        yield Collective("forward", "all_gather", shards, size, op.name)
        if op.has_gradient and op.inputs[0].has_gradient:
            yield Collective("backward", "reduce_scatter", shards, size, op.name)
