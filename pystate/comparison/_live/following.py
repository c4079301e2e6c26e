"""Runs a model along a recording. At each boundary it is measured, and given the recorded value.

The value is written into the model's own tensor, so that every alias of it, and what autograd has
saved of it, is right from then on. That is why an error cannot travel.
"""

import math
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pystate._common.nested import Path, describe_path
from pystate.comparison._live.leaves import pair_up, results_of
from pystate.comparison._live.masks import relative_error
from pystate.comparison._live.recording import ReferenceRun
from pystate.comparison._live.runs import (
    BoundaryValue,
    Key,
    ModelRun,
    ModuleCall,
    edges_of,
    version_of,
)
from pystate.comparison._live.sides import Side
from pystate.monitor._live.outputs import is_inexact

_TENSOR = attrgetter("tensor")


@dataclass(frozen=True)
class Place:
    call: Key
    role: str
    """"input" or "output"; or for a parameter's gradient, its name."""
    path: Path = ()

    def describe(self, names: dict[str, str], owner: Key) -> str:
        if self.role not in ("input", "output"):
            return self.role
        what = describe_path(self.role, () if self.path == (0,) else self.path)
        name = names.get(self.call[0]) or "the model"
        return f"its {what}" if owner == self.call else f"the {what} of {name}"


@dataclass
class Measurement:
    owner: Key
    """The call in whose own code any error was born."""
    phase: str
    place: Place
    relative: float
    eps: float
    is_integer: bool = False
    words: str | None = None
    """What differs, if no number says it."""


@dataclass
class Crossing:
    """A tensor of this run, at a place where it has a partner."""

    place: Place
    maker: Key | None
    value: BoundaryValue
    edges: Any


class Following(ModelRun):
    """With `noise` it is a run of the reference, with rounding errors added at each boundary."""

    def __init__(
        self,
        side: Side,
        recording: ReferenceRun,
        followed: Collection[str] | None = None,
        noise: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        other = recording.other if noise else recording.side
        super().__init__(side, other, recording.settings)
        self.recording, self.noise = recording, noise
        self.measurements: list[Measurement] = []
        self.crossings: list[Crossing] = []
        self.misfits: list[Key] = []
        """The calls whose first input had another shape than in the reference."""
        self.after_forward: Callable[[Following, dict[Path, Tensor]], None] | None = None
        self._followed = followed
        self._given = WeakIdKeyDictionary()
        self._overwritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def before_forward(self, cleanup: ExitStack) -> None:
        cleanup.callback(self._write_back)
        if self.noise is not None:
            for buffer in filter(is_inexact, self.side.model.buffers()):
                self._overwrite(buffer, self.noise(buffer))

    def enter(self, call: ModuleCall, module: nn.Module, inputs: dict[Path, Tensor]) -> bool:
        theirs = self.recording.calls.get(call.key)
        if theirs is None or not (self._followed is None or call.key[0] in self._followed):
            return False
        pairs = pair_up(theirs.inputs, inputs, _TENSOR)
        if call.parent is not None and _first_misfits(theirs.inputs, inputs, pairs):
            self.misfits.append(call.key)
            return False
        self._cross(call.parent, call.key, "input", theirs.inputs, pairs)
        for generator, state in zip(self.generators(), theirs.random, strict=False):
            generator.set_state(state)
        return True

    def leave(self, call: ModuleCall, outputs: dict[Path, Tensor]) -> None:
        theirs = self.recording.calls[call.key]
        pairs = pair_up(theirs.outputs, outputs, _TENSOR)
        if call.dropouts != theirs.dropouts and self.side.is_eager:
            rates = [sorted(set(one.dropouts)) or "none" for one in (call, theirs)]
            words = f"its dropout differs: {len(call.dropouts)} with p of {rates[0]}, where the "
            self._report(call, f"{words}reference has {len(theirs.dropouts)} with {rates[1]}.")
        self.dropouts[call.first_dropout :] = theirs.dropouts
        lost = [path for path in theirs.outputs if path not in pairs]
        if call.parent is None:
            lost = [x for x in lost if x in outputs or not pairs]
        elif not _first_misfits(theirs.outputs, outputs, pairs):
            lost = []
        if lost:
            own = outputs.get(lost[0], next(iter(outputs.values()), None))
            both = _describe(own), _describe(theirs.outputs[lost[0]].tensor)
            self._report(call, "its output is {}, where the reference's is {}.".format(*both))
            for one in self.stack:
                one.is_judged = False
        self._cross(call, call.key, "output", theirs.outputs, pairs)

    def pass_over(self, outputs: dict[Path, Tensor]) -> None:
        if self.noise is not None:
            for one in filter(is_inexact, outputs.values()):
                self._overwrite(one, self.noise(one.detach()))

    def run_backward(self, output: Any) -> None:
        if self.after_forward is not None:
            self.after_forward(self, results_of(output))

    def eps_of(self, owner: Key) -> float:
        return max(self.calls[owner].eps, self.recording.calls[owner].eps)

    def _report(self, call: ModuleCall, words: str) -> None:
        if call.is_judged:
            place, eps = Place(call.key, "output"), call.eps
            self.measurements.append(
                Measurement(call.key, "forward", place, math.inf, eps, words=words)
            )

    def _cross(
        self,
        maker: ModuleCall | None,
        key: Key,
        role: str,
        values: dict[Path, BoundaryValue],
        pairs: dict[Path, Tensor],
    ) -> None:
        for path, tensor in pairs.items():
            value, place = values[path], Place(key, role, path)
            if self.settings.backward:
                self.crossings.append(
                    Crossing(place, None if maker is None else maker.key, value, edges_of(tensor))
                )
            if self._given.get(tensor) == (version_of(tensor), value):
                continue
            self._given[tensor] = version_of(tensor), value
            own = tensor.detach().resolve_conj().resolve_neg()
            relative = relative_error(value.tensor, own, self.settings.padding)
            if maker is not None and maker.is_judged:
                found = relative, self.eps_of(maker.key), not is_inexact(tensor)
                self.measurements.append(Measurement(maker.key, "forward", place, *found))
            if self.noise is not None and is_inexact(tensor):
                self._overwrite(tensor, self.noise(value.tensor))
            elif relative or self.settings.padding is not None:
                self._overwrite(tensor, value.tensor)

    def _overwrite(self, tensor: Tensor, values: Tensor) -> None:
        """It may be a cached table, so the old values are kept for as long as its memory lives."""
        if tensor.dtype != values.dtype and tensor.is_floating_point():
            limits = torch.finfo(tensor.dtype)  # A finite mask must not become an infinite one.
            if limits.max < torch.finfo(values.dtype).max:
                values = values.where(values.isinf(), values.clamp(limits.min, limits.max))
        own = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
        target = tensor.data[own]
        geometry = target.storage_offset(), target.shape, target.stride()
        earlier = target.clone()
        with suppress(RuntimeError):  # Its elements overlap, or it is an inference tensor.
            target.copy_(values[own])
            self._overwritten.setdefault(target.untyped_storage(), []).append((earlier, geometry))

    def _write_back(self) -> None:
        for storage, entries in list(self._overwritten.items()):
            for earlier, geometry in reversed(entries):
                earlier.new_empty(0).set_(storage, *geometry).copy_(earlier)
        self._overwritten.clear()


def _first_misfits(
    values: dict[Path, BoundaryValue], tensors: dict[Path, Tensor], pairs: dict[Path, Tensor]
) -> bool:
    """Later ones, such as masks and attention weights, differ between right implementations."""
    first = next(iter(tensors.values()), None)
    is_paired = next(iter(values), None) in pairs or any(x is first for x in pairs.values())
    return bool(values) and first is not None and not is_paired


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "no tensor"
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
