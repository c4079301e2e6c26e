"""Looks at the autograd graph of one live step, to find why some parameters get no gradient.

Nothing runs twice, and no mode changes how an operation runs: a profile function only hears of the
calls that take a tensor out of the graph.
"""

import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import reduce
from operator import and_, or_
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pystate._common.lines import Line, user_frames
from pystate._instrument.intercept import never_compiled
from pystate.kernels._backend import start_norms_of
from pystate.kernels._frames import FILE_OWNERS, calling_lines
from pystate.kernels._unwrap import unobserved
from pystate.monitor._step.run_log import Track

_CHECKPOINT = os.path.join("torch", "utils", "checkpoint.py")
_LEAVING_THE_GRAPH = {"detach", "detach_", "item", "tolist", "numpy", "argmax", "argmin"}
_REWRAPPING = {"data", "tensor", "from_numpy", "Variable"}


class Cut(Enum):
    """Why no gradient flows back to a parameter from the values that were computed from it."""

    DETACHED = auto()
    """A method such as `detach`, `item` or `argmax` took a value out of the graph."""
    NO_GRAD = auto()
    CHECKPOINT = auto()
    """Its module ran in a reentrant checkpoint, whose forward runs under no_grad."""
    RETURNED = auto()
    """A module returned a value, and no gradient came back."""
    LEFT_OVER = auto()
    """The same, but that was one of several results, and others did not depend on the parameter."""
    REWRAPPED = auto()
    """Like RETURNED, in code that uses `.data` or makes new tensors, which no profile can see."""


RETURNS = Cut.RETURNED, Cut.LEFT_OVER, Cut.REWRAPPED


class FlowEnd(NamedTuple):
    """The last place that a parameter's values reached. `name` is a method's or a module's."""

    cut: Cut
    name: str
    line: Line


class Inspection:
    """Follows `traced`, some parameters by name, and measures the gradients as backward ends."""

    def __init__(self, track: Track, traced: Mapping[str, Tensor]) -> None:
        self.ends: dict[str, FlowEnd] = {}
        self.called: set[str] = set()
        """The names of the modules that were called."""
        self.has_gradient: list[bool] = []
        """Whether each of the optimizer's parameters had a gradient at the end of backward."""
        self.norms: list[Tensor] = []
        """The tables of those gradients' norms."""
        self._track, self._names = track, list(traced)
        self._bits = {id(weight): 1 << index for index, weight in enumerate(traced.values())}
        self._key = object()

    def start(self) -> None:
        if self._names and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def after_module(
        self, module: nn.Module, name: str, outputs: list[Tensor], is_outermost: bool
    ) -> None:
        self.called.add(name)
        if not self._names:
            return
        line = calling_lines()[0]
        if not torch.is_grad_enabled():
            codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
            is_reentrant = any(
                code.co_name == "forward" and code.co_filename.endswith(_CHECKPOINT)
                for code in codes
            )
            cut = Cut.CHECKPOINT if is_reentrant else Cut.NO_GRAD
            self._record(list(module.parameters()), FlowEnd(cut, name, line), overrides=False)
        caller = next(user_frames(sys._getframe()), None)
        may_rewrap = (
            caller and not is_outermost and not _REWRAPPING.isdisjoint(caller.f_code.co_names)
        )
        end = FlowEnd(Cut.REWRAPPED if may_rewrap else Cut.RETURNED, name, line)
        bits = [self._bits_of([output]) for output in outputs if output.requires_grad]
        in_any, in_all = reduce(or_, bits, 0), reduce(and_, bits, -1)
        self._record_bits(in_any & in_all, end, is_outermost)
        self._record_bits(in_any & ~in_all, end._replace(cut=Cut.LEFT_OVER), is_outermost)

    def after_backward(self) -> None:
        gradients = self._track.watched.gradients()
        self.has_gradient = [gradient is not None for gradient in gradients]
        self.norms = start_norms_of(tuple(gradients))

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        if (name := getattr(function, "__name__", "")) == "run_backward":
            self.stop()
        elif name in _LEAVING_THE_GRAPH and FILE_OWNERS[frame.f_code.co_filename]:
            with suppress(Exception), unobserved():  # An error here would be the user's.
                end = FlowEnd(Cut.DETACHED, name, (frame.f_code.co_filename, frame.f_lineno))
                self._record([function.__self__], end, overrides=True)

    def _record(self, tensors: list[Any], end: FlowEnd, overrides: bool) -> None:
        """Without `overrides`, `end` replaces only the return of an earlier module."""
        self._record_bits(self._bits_of(tensors), end, overrides)

    def _bits_of(self, tensors: list[Any]) -> int:
        bits = 0
        for tensor in filter(torch.is_tensor, tensors):
            bits |= self._bits.get(id(tensor), 0) | self._bits_behind(tensor.grad_fn)
        return bits

    def _record_bits(self, bits: int, end: FlowEnd, overrides: bool) -> None:
        for index, name in enumerate(self._names):
            known = self.ends.get(name)
            if bits >> index & 1 and (overrides or known is None or known.cut in RETURNS):
                self.ends[name] = end

    def _bits_behind(self, root: Any) -> int:
        """The traced parameters that a node depends on. Holding a node would keep activations."""

        def known(node: Any) -> int | None:
            if node is None or hasattr(node, "variable"):
                return self._bits.get(id(getattr(node, "variable", None)), 0)
            bits: int | None = node.metadata.get(self._key)
            return bits

        pending = [root]
        while pending:
            if known(node := pending[-1]) is not None:
                pending.pop()
                continue
            inputs = [source for source, _ in node.next_functions]
            if unknown := [source for source in inputs if known(source) is None]:
                pending += unknown
            else:
                node.metadata[self._key] = reduce(or_, map(known, inputs), 0)
        return known(root) or 0
