"""Interprets one traced call on this rank, converting layouts between the operations."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, fx, nn

from pystate.parallel._collectives import Grid
from pystate.parallel._copies import owner_and_key
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._local_ops import LocalOp
from pystate.parallel._randomness import drawing_as_rank_zero
from pystate.parallel._strategies import Choice, strategy_of
from pystate.parallel._tracing import Trace


class Program:
    """A traced call together with its sharding choices, ready to run on this rank."""

    def __init__(
        self, trace: Trace, graph: OpGraph, choices: Mapping[Op, Choice], grid: Grid
    ) -> None:
        self._build_output = trace.build_output
        self._ops = graph.ops
        self._grid = grid
        self._reassigned_buffers = trace.reassigned_buffers
        self._shares_generator = graph.draws_random and grid.mesh != (1,)
        self._strategies = {op: strategy_of(op, choices[op]) for op in graph.ops}
        self._last_user = {source: op for op in graph.ops for source in op.inputs}
        self._local_ops = {
            op: LocalOp(op, op.node, choices[op], self._strategies[op].output.value, grid)
            for op in graph.ops
            if op.role == "call"
        }

    def run(self, model: nn.Module, inputs: list[Tensor]) -> Any:
        values: dict[Op, Any] = {}
        outputs = []
        grid, strategies = self._grid, self._strategies
        with drawing_as_rank_zero(grid.device) if self._shares_generator else nullcontext():
            for op in self._ops:
                operands = [
                    grid.convert(values[source], strategies[source].output, port)
                    for source, port in zip(op.inputs, strategies[op].inputs, strict=True)
                ]
                for source in op.inputs:
                    if self._last_user[source] is op:
                        values.pop(source, None)
                if op.role == "output":
                    outputs += operands
                elif op.role == "call":
                    values[op] = self._call(self._local_ops[op], operands)
                elif op.role == "fork":
                    values[op] = operands[0]
                elif op in self._last_user:
                    values[op] = self._fetch(op, model, inputs)
        for name in reversed(self._reassigned_buffers):
            setattr(*owner_and_key(model, name), outputs.pop())
        return self._build_output(outputs)

    def _call(self, local_op: LocalOp, operands: list[Any]) -> Any:
        remaining = iter(operands)
        return local_op.run(
            *fx.map_arg((local_op.node.args, local_op.node.kwargs), lambda _: next(remaining))
        )

    def _fetch(self, op: Op, model: nn.Module, inputs: list[Tensor]) -> Any:
        """The local tensor of a constant, an input, a parameter or a buffer."""
        if op.role == "constant":
            return op.source
        if op.role == "input":
            return inputs[op.source].to(self._grid.device)
        tensor = getattr(*owner_and_key(model, op.source))
        if tensor.is_meta:
            raise RuntimeError(
                f"{op.source} is still on the meta device, as no checkpoint holds it. Assign it "
                "on the sharded model, or register it as a persistent buffer."
            )
        return tensor.to_local() if op.role == "parameter" else tensor
