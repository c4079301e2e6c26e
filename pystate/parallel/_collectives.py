"""Runs the collectives that convert a tensor from one layout to another."""

import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import init_device_mesh

from pystate.parallel._layouts import (
    REPLICATED,
    Layout,
    Mesh,
    Port,
    RouteStep,
    devices_along,
    route,
)

# Process groups are expensive to create, so plans on the same mesh share them.
_grids: "weakref.WeakKeyDictionary[Any, dict[Any, Grid]]" = weakref.WeakKeyDictionary()


def grid_for(mesh: Mesh, device: torch.device) -> "Grid":
    grids = _grids.setdefault(dist.group.WORLD, {})
    if (mesh, device) not in grids:
        grids[mesh, device] = Grid(mesh, device)
    return grids[mesh, device]


class Grid:
    """This rank's view of the device mesh: its coordinate, and its process groups."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.mesh = mesh
        self.device = device
        self.device_mesh = init_device_mesh(device.type, mesh)
        self._coordinate = list(self.device_mesh.get_coordinate() or ())
        # With a group for each set of axes, one collective does what DTensor does axis by axis.
        all_axes = range(len(mesh))
        self._groups: dict[tuple[int, ...], Any] = {
            (axis,): self.device_mesh.get_group(axis) for axis in all_axes
        }
        for count in range(2, len(mesh)):
            for axes in itertools.combinations(all_axes, count):
                order = [axis for axis in all_axes if axis not in axes] + list(axes)
                ranks = self.device_mesh.mesh.permute(order).reshape(-1, devices_along(axes, mesh))
                self._groups[axes] = dist.new_subgroups_by_enumeration(ranks.tolist())[0]
        self._groups[tuple(all_axes)] = None  # the default group

    def position(self, axes: tuple[int, ...]) -> int:
        """The index of this rank's shard, for a dimension that is sharded along `axes`."""
        position = 0
        for axis in axes:
            position = position * self.mesh[axis] + self._coordinate[axis]
        return position

    def local_shard(self, full: Tensor, layout: Layout) -> Tensor:
        """This rank's shard of a replicated tensor. No communication is needed."""
        return self.run_route(route((REPLICATED,) * len(layout), layout, self.mesh), full)

    def convert(self, tensor: Any, source: Port, target: Port) -> Any:
        """Redistribute `tensor` from `source` to `target`, and its gradient the other way."""
        if source == target:
            return tensor
        forward = route(source.value, target.value, self.mesh)
        backward = route(target.gradient, source.gradient, self.mesh)
        return _Conversion.apply(tensor, self, forward, backward)

    def run_route(self, steps: tuple[RouteStep, ...], tensor: Tensor) -> Tensor:
        for step in steps:
            tensor = self._run_step(step, tensor)
        return tensor

    def _run_step(self, step: RouteStep, tensor: Tensor) -> Tensor:
        count = devices_along(step.axes, self.mesh)
        position = self.position(step.axes)
        group = self._groups[step.axes]
        dense = torch.contiguous_format
        if step.kind == "keep_once":
            return torch.zeros_like(tensor) if position else tensor.clone()
        if step.kind == "slice":  # The shard is copied, so that the full tensor can be freed.
            return tensor.chunk(count, step.dim)[position].clone(memory_format=dense)
        if step.kind == "all_reduce":
            total = tensor.clone(memory_format=dense)
            dist.all_reduce(total, group=group)
            return total
        if step.kind == "all_gather":
            shards = [torch.empty_like(tensor, memory_format=dense) for _ in range(count)]
            dist.all_gather(shards, tensor.contiguous(), group=group)
            return torch.cat(shards, step.dim)
        shards = [shard.contiguous() for shard in tensor.chunk(count, step.dim)]
        total = torch.empty_like(shards[0], memory_format=dense)
        dist.reduce_scatter(total, shards, group=group)
        return total


class _Conversion(torch.autograd.Function):
    """Runs one route in the forward pass, and another on the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        grid: Grid,
        forward: tuple[RouteStep, ...],
        backward: tuple[RouteStep, ...],
    ) -> Tensor:
        ctx.grid = grid
        ctx.steps = backward
        return grid.run_route(forward, tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.grid.run_route(ctx.steps, gradient), None, None, None
