"""One traced call with its cuts, ready to run on this rank."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, fx, nn

from pystate.parallel._collectives import Grid
from pystate.parallel._copies import owner_and_key
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._local_ops import Part
from pystate.parallel._randomness import drawing_as_rank_zero
from pystate.parallel._strategies import Choice, strategy_of
from pystate.parallel._tracing import Trace


class Program:
    def __init__(
        self, trace: Trace, graph: OpGraph, choices: Mapping[Op, Choice], grid: Grid
    ) -> None:
        self._build_output, self._ops, self._grid = trace.build_output, graph.ops, grid
        self._replaced = trace.replaced
        self._shares_generator = graph.draws_random and grid.mesh != (1,)
        self._strategies = {op: strategy_of(op, choices[op]) for op in graph.ops}
        self._last_user = {one: op for op in graph.ops for one in op.inputs}
        self._parts = {
            op: Part(op, op.node, choices[op], self._strategies[op].output.value, grid)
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
                    grid.convert(values[one], strategies[one].output, port)
                    for one, port in zip(op.inputs, strategies[op].inputs, strict=True)
                ]
                for one in op.inputs:
                    if self._last_user[one] is op:
                        values.pop(one, None)
                if op.role == "output":
                    outputs += operands
                elif op.role == "call":
                    values[op] = self._call(self._parts[op], operands)
                elif op.role == "fork":
                    values[op] = operands[0]
                elif op in self._last_user:
                    values[op] = self._fetch(op, model, inputs)
        for name in reversed(self._replaced):
            setattr(*owner_and_key(model, name), outputs.pop())
        return self._build_output(outputs)

    def _call(self, part: Part, operands: list[Any]) -> Any:
        waiting = iter(operands)
        return part.run(*fx.map_arg((part.node.args, part.node.kwargs), lambda _: next(waiting)))

    def _fetch(self, op: Op, model: nn.Module, inputs: list[Tensor]) -> Any:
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
