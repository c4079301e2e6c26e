"""Follows what is computed from some parameters, to find where it leaves the autograd graph."""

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
_EXPORTS = "item", "tolist", "numpy", "__float__"


class Ending(Enum):
    CUT = auto()
    NO_GRAD = auto()
    CHECKPOINT = auto()
    RETURNED = auto()
    """It leaves the calls that were replayed, and no gradient comes back."""
    DROPPED = auto()
    """Nothing uses it."""


class FlowEnd(NamedTuple):
    ending: Ending
    function: str
    module: str | None
    line: Line


class FlowTracer(TorchFunctionMode):
    """Each tensor has a bit for each of the parameters that it comes from."""

    def __init__(self, tracer: Tracer, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tracer, self._names = tracer, list(parameters)
        self._bits = WeakIdKeyDictionary({x: 1 << n for n, x in enumerate(parameters.values())})
        self._uses: list[tuple[int, FlowEnd]] = []
        self._cuts: list[tuple[int, FlowEnd]] = []
        self._returns: list[tuple[int, FlowEnd]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (bits := self._bits_in((args, kwargs))):
            return result
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        outputs = tensors_in(args[0] if name == "__setitem__" else result)
        place = name, *self._tracer.position()[:2]
        if attached := [one for one in outputs if one.requires_grad]:
            self._uses.append((bits, FlowEnd(Ending.DROPPED, *place)))
            for one in attached:
                self._bits[one] = bits | self._bits.get(one, 0)
        elif name.startswith("new_") or name.endswith("_like"):
            pass  # These take only the shape of their operand.
        elif name in _EXPORTS or "arg" in name or any(map(is_inexact, outputs)):
            self._cuts.append((bits, FlowEnd(_reason_for_a_cut(), *place)))
        return result

    def after_call(self, result: Any, module: str | None, caller: Line) -> None:
        self._returns.append((self._bits_in(result), FlowEnd(Ending.RETURNED, "", module, caller)))

    def ends(self) -> Iterator[tuple[str, FlowEnd]]:
        """Of those that were used. A cut counts only if the result was not passed on whole too."""
        for number, name in enumerate(self._names):
            entries = reversed([*self._uses, *self._cuts, *self._returns])
            if found := next((end for bits, end in entries if bits >> number & 1), None):
                yield name, found

    def _bits_in(self, value: Any) -> int:
        bits = 0
        for tensor in tensors_in(value):
            bits |= self._bits.get(tensor, 0)
        return bits


def _reason_for_a_cut() -> Ending:
    if torch.is_grad_enabled():
        return Ending.CUT
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    is_reentrant = any(
        x.co_name == "forward" and x.co_filename.endswith(_CHECKPOINT) for x in frames
    )
    return Ending.CHECKPOINT if is_reentrant else Ending.NO_GRAD
