"""Traces what is computed from some parameters, to find where it leaves the autograd graph."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pystate._common.lines import Line
from pystate._common.nested import tensors_in
from pystate._common.tracing import Tracer
from pystate.monitor._live.outputs import is_inexact

_CHECKPOINT = os.path.join("torch", "utils", "checkpoint.py")
_TO_PYTHON = "item", "tolist", "numpy", "__float__"


class Ending(Enum):
    """Why no gradient flows back to a parameter from the values that were computed from it."""

    DETACHED = auto()
    """A function such as `detach`, `item` or `argmax` took a value out of the graph."""
    NO_GRAD = auto()
    """A value was used under no_grad."""
    CHECKPOINT = auto()
    """A value was used in a reentrant checkpoint, whose forward runs under no_grad."""
    RETURNED = auto()
    """A replayed call returned a value, and no gradient came back."""
    DROPPED = auto()
    """Nothing used the last value."""


class FlowEnd(NamedTuple):
    """The last place that a parameter's values reached in the autograd graph."""

    ending: Ending
    function: str
    module: str | None
    line: Line


class FlowTracer(TorchFunctionMode):
    """Tags each tensor with a bit mask of the traced parameters that it was computed from."""

    def __init__(self, tracer: Tracer, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tracer = tracer
        self._names = list(parameters)
        self._bits = WeakIdKeyDictionary(
            {parameter: 1 << index for index, parameter in enumerate(parameters.values())}
        )
        self._uses: list[tuple[int, FlowEnd]] = []
        self._detaches: list[tuple[int, FlowEnd]] = []
        self._returns: list[tuple[int, FlowEnd]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (bits := self._bits_in((args, kwargs))):
            return result
        name = getattr(func, "__name__", "")
        if name == "__get__":  # This reads a property, such as `data`.
            name = getattr(func.__self__, "__name__", name)
        outputs = tensors_in(args[0] if name == "__setitem__" else result)
        module, line, _ = self._tracer.position()
        if in_graph := [output for output in outputs if output.requires_grad]:
            self._uses.append((bits, FlowEnd(Ending.DROPPED, name, module, line)))
            for output in in_graph:
                self._bits[output] = bits | self._bits.get(output, 0)
        elif name.startswith("new_") or name.endswith("_like"):
            pass  # These take only the shape of their operand.
        elif name in _TO_PYTHON or "arg" in name or any(map(is_inexact, outputs)):
            self._detaches.append(
                (bits, FlowEnd(_reason_for_leaving_the_graph(), name, module, line))
            )
        return result

    def after_call(self, result: Any, module: str | None, caller: Line) -> None:
        self._returns.append((self._bits_in(result), FlowEnd(Ending.RETURNED, "", module, caller)))

    def ends(self) -> Iterator[tuple[str, FlowEnd]]:
        """Yields the name of each parameter that was used, and where its flow ends.

        A detach counts only if no call has also returned a value that is still in the graph.
        """
        for index, name in enumerate(self._names):
            for bits, end in reversed([*self._uses, *self._detaches, *self._returns]):
                if bits >> index & 1:
                    yield name, end
                    break

    def _bits_in(self, value: Any) -> int:
        bits = 0
        for tensor in tensors_in(value):
            bits |= self._bits.get(tensor, 0)
        return bits


def _reason_for_leaving_the_graph() -> Ending:
    if torch.is_grad_enabled():
        return Ending.DETACHED
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    is_reentrant = any(
        code.co_name == "forward" and code.co_filename.endswith(_CHECKPOINT) for code in callers
    )
    return Ending.CHECKPOINT if is_reentrant else Ending.NO_GRAD
