"""The `forward` of a sharded model: finds the program for a call, and runs it."""

import copy
import hashlib
import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from pystate._common.distributed import share_objects
from pystate.parallel._collectives import Grid
from pystate.parallel._copies import named_tensors
from pystate.parallel._graph import Op, OpGraph, build_graph
from pystate.parallel._layouts import REPLICATED
from pystate.parallel._plan_data import PlanData
from pystate.parallel._program import Program
from pystate.parallel._refusals import remove_refusals
from pystate.parallel._search import all_candidates, search_with_fixed_parameters
from pystate.parallel._settings import SearchSettings
from pystate.parallel._strategies import Choice
from pystate.parallel._tracing import Call, trace

_MAX_PROGRAMS = 64


class ShardedForward:
    """Replaces a model's `forward`. It traces each new kind of call, and caches the program."""

    # This flag tells pystate's trainer to give every rank the same batches.
    takes_full_batch = True

    def __init__(self, model: nn.Module, plan: PlanData, grid: Grid) -> None:
        self._model = model
        self._plan = plan
        self._grid = grid
        self._original = model.forward
        self._programs: dict[Hashable, Program] = {}
        self.__signature__ = inspect.signature(model.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        device = self._grid.device
        key = (
            call.signature(),
            tuple(module.training for module in self._model.modules()),
            tuple(
                (tensor.shape, tensor.dtype, tensor.requires_grad)
                for _, tensor in named_tensors(self._model)
            ),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
        program = self._programs.pop(key, None) or self._prepare(call)
        self._programs[key] = program  # The dict stays in least-recently-used order.
        if len(self._programs) > _MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program.run(self._model, list(call.tensors.values()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        clone = copy.copy(self)
        clone._model, clone._original = copy.deepcopy((self._model, self._original), memo)
        clone._programs = {}
        return clone

    def _prepare(self, call: Call) -> Program:
        self._require_same_batch(call)
        traced = trace(self._model, call, self._grid.device, restore_forward)
        graph = build_graph(traced)
        return Program(traced, graph, self._choose(graph), self._grid)

    def _choose(self, graph: OpGraph) -> dict[Op, Choice]:
        """The plan's choices if they fit `graph`, or else those of a new search."""
        plan = self._plan
        layouts = {name: stored.layout for name, stored in plan.parameters.items()}
        if graph.fingerprint() == plan.fingerprint:
            replicated = (REPLICATED,) * len(plan.mesh)
            choices = {op: plan.choices.get(op.name, replicated) for op in graph.ops}
            legal = all_candidates(graph, plan.mesh, SearchSettings(fully_use_devices=False))
            legal |= {op: (layouts[op.source],) for op in graph.ops if op.role == "parameter"}
            if all(choices[op] in legal[op] for op in graph.ops):
                return choices
        return search_with_fixed_parameters(
            graph, plan.mesh, plan.cluster, layouts, plan.memory_price
        )

    def _require_same_batch(self, call: Call) -> None:
        """Raise unless all ranks passed the same tensors, or their batches would mix silently.

        Only a newly traced call is checked, because the check makes the ranks synchronize.
        """
        digest = hashlib.sha256()
        for tensor in call.tensors.values():
            digest.update(repr((tensor.shape, tensor.dtype)).encode())
            values = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            digest.update(values.reshape(-1).view(torch.uint8).numpy().tobytes())
        if others := ranks_that_differ(digest.hexdigest()):
            raise ValueError(
                f"The ranks {others} called the sharded model with another batch than rank 0. "
                "The model shards the batch itself, so give every rank the full batch: seed the "
                "loaders alike, and use no DistributedSampler."
            )


def ranks_that_differ(value: object) -> list[int]:
    """The ranks whose `value` differs from rank 0's. Every rank must call this."""
    values = share_objects(value)
    return [rank for rank, other in enumerate(values) if other != values[0]]


def restore_forward(clone: nn.Module) -> Any:
    """Turn the copy of a sharded model back into an ordinary model, and return its `forward`."""
    remove_refusals(clone)
    original = vars(clone).pop("forward")._original
    if original != clone.forward:  # The instance had its own `forward` attribute.
        clone.forward = original
    return original
