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
from pystate.parallel._layouts import WHOLE
from pystate.parallel._program import Program
from pystate.parallel._record import PlanData
from pystate.parallel._refusals import remove_refusals
from pystate.parallel._search import all_candidates, search_around
from pystate.parallel._settings import SearchSettings
from pystate.parallel._strategies import Choice
from pystate.parallel._tracing import Call, trace

_MOST_PROGRAMS = 64


class ShardedForward:
    # Tells a trainer to give every rank the same batches.
    takes_whole_batch = True

    def __init__(self, model: nn.Module, record: PlanData, grid: Grid) -> None:
        self._model, self._record, self._grid = model, record, grid
        self._original = model.forward
        self._programs: dict[Hashable, Program] = {}
        self.__signature__ = inspect.signature(model.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, device = Call(args, kwargs), self._grid.device
        key = (
            call.signature(),
            tuple(module.training for module in self._model.modules()),
            tuple((x.shape, x.dtype, x.requires_grad) for _, x in named_tensors(self._model)),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
        program = self._programs.pop(key, None) or self._prepare(call)
        self._programs[key] = program  # the last used is last
        if len(self._programs) > _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program.run(self._model, list(call.tensors.values()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        twin = copy.copy(self)
        twin._model, twin._original = copy.deepcopy((self._model, self._original), memo)
        twin._programs = {}
        return twin

    def _prepare(self, call: Call) -> Program:
        self._require_one_batch(call)
        traced = trace(self._model, call, self._grid.device, restore_forward)
        graph = build_graph(traced)
        return Program(traced, graph, self._choose(graph), self._grid)

    def _choose(self, graph: OpGraph) -> dict[Op, Choice]:
        record = self._record
        layouts = {name: stored.layout for name, stored in record.parameters.items()}
        if graph.fingerprint() == record.fingerprint:
            whole = (WHOLE,) * len(record.mesh)
            choices = {op: record.choices.get(op.name, whole) for op in graph.ops}
            legal = all_candidates(graph, record.mesh, SearchSettings(fully_use_devices=False))
            legal |= {op: (layouts[op.source],) for op in graph.ops if op.role == "parameter"}
            if all(choices[op] in legal[op] for op in graph.ops):
                return choices
        return search_around(graph, record.mesh, record.cluster, layouts, record.memory_price)

    def _require_one_batch(self, call: Call) -> None:
        """Different batches would be mixed without a sign. Checking each call would cost a wait."""
        digest = hashlib.sha256()
        for tensor in call.tensors.values():
            digest.update(repr((tensor.shape, tensor.dtype)).encode())
            values = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            digest.update(values.reshape(-1).view(torch.uint8).numpy().tobytes())
        if others := ranks_that_differ(digest.hexdigest()):
            raise ValueError(
                f"The ranks {others} called the sharded model with another batch than rank 0. "
                "It cuts the batch itself, so give every rank all of it: seed the loaders alike, "
                "and use no DistributedSampler."
            )


def ranks_that_differ(value: object) -> list[int]:
    """Those whose value is not rank 0's."""
    values = share_objects(value)
    return [rank for rank, one in enumerate(values) if one != values[0]]


def restore_forward(twin: nn.Module) -> Any:
    """Make the copy of a sharded model an ordinary one again. Returns its `forward`."""
    remove_refusals(twin)
    original = vars(twin).pop("forward")._original
    if original != twin.forward:  # The model had one of its own.
        twin.forward = original
    return original
