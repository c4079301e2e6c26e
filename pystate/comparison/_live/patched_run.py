"""Runs a model with its activations patched: each is measured, then replaced by the reference's.

The reference's value is written into the model's own tensor, so that every alias of that tensor,
and what autograd has saved of it, is correct from then on. That is why no error can propagate.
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

from pystate._common.model_index import owner_of
from pystate._common.nested import Path, describe_path
from pystate._instrument.copies import is_inexact
from pystate.comparison._live.compared_model import ComparedModel
from pystate.comparison._live.leaves import are_comparable, pair_up, results_of
from pystate.comparison._live.masks import relative_error
from pystate.comparison._live.reference_run import ReferenceRun
from pystate.comparison._live.runs import (
    BoundaryValue,
    CallKey,
    Edge,
    ModelRun,
    ModuleCall,
    edges_of,
    version_of,
)

_get_tensor = attrgetter("tensor")


@dataclass(frozen=True)
class TensorLocation:
    """Identifies an input or an output of a module's call, a parameter or a buffer."""

    call: CallKey
    role: str
    """Either "input" or "output", or the name of the parameter or the buffer."""
    path: Path = ()
    """Where the tensor lies in the nested arguments or results."""

    def describe(self, names: dict[str, str], owner: CallKey) -> str:
        """Names the tensor in a sentence about `owner`: "its output", or "the input of fc1"."""
        if self.role not in ("input", "output"):
            return self.role
        what = describe_path(self.role, () if self.path == (0,) else self.path)
        name = names.get(self.call[0]) or "the model"
        return f"its {what}" if owner == self.call else f"the {what} of {name}"


@dataclass
class Measurement:
    """The error of one tensor, or of one gradient, against the reference's."""

    owner: CallKey
    """The call whose own code has made the error."""
    phase: str
    location: TensorLocation
    relative: float
    eps: float
    is_integer: bool = False
    description: str | None = None
    """What differs, if a number cannot express it. `relative` is then inf."""

    @property
    def is_of_a_buffer(self) -> bool:
        return self.phase == "forward" and self.location.role not in ("input", "output")


@dataclass
class PairedTensor:
    """An input or an output in a patched run that has a partner in the reference."""

    location: TensorLocation
    producer: CallKey | None
    """The call whose own code has produced the tensor. It is None for the model's inputs."""
    reference: BoundaryValue
    edges: tuple[Edge | None, Edge | None]


class PatchedRun(ModelRun):
    """A run whose tensors are measured and replaced at the boundary of each paired module.

    `paired_modules` limits that to the modules with those names. With `add_noise`, the model is the
    reference itself, and simulated rounding errors are added at each boundary.
    """

    def __init__(
        self,
        model: ComparedModel,
        recording: ReferenceRun,
        paired_modules: Collection[str] | None = None,
        add_noise: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        other_model = recording.other_model if add_noise else recording.model
        super().__init__(model, other_model, recording.settings)
        self.recording = recording
        self.add_noise = add_noise
        self.measurements: list[Measurement] = []
        self.paired_tensors: list[PairedTensor] = []
        self.shape_mismatches: list[CallKey] = []
        """The calls whose first input had another shape than in the reference."""
        self.after_forward: Callable[[PatchedRun, dict[Path, Tensor]], None] | None = None
        self.rename: Callable[[str], str] = str
        """Maps a name in the reference to that in this run's model."""
        self._paired_modules = paired_modules
        self._patched = WeakIdKeyDictionary()
        """Maps a tensor to its version when it was patched, and to the value that it got."""
        self._overwritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Maps a storage to its earlier values, each with its offset, shape and strides."""

    def before_forward(self, cleanup: ExitStack) -> None:
        cleanup.callback(self._undo_overwrites)
        if self.add_noise is not None:
            for buffer in filter(is_inexact, self.model.root.buffers()):
                self._overwrite(buffer, self.add_noise(buffer))

    def enter(self, call: ModuleCall, module: nn.Module, inputs: dict[Path, Tensor]) -> bool:
        recorded = self.recording.calls.get(call.key)
        is_paired = self._paired_modules is None or call.key[0] in self._paired_modules
        if recorded is None or not is_paired:
            return False
        pairs = pair_up(recorded.inputs, inputs, _get_tensor)
        if call.parent is not None and _first_is_unpaired(recorded.inputs, inputs, pairs):
            self.shape_mismatches.append(call.key)
            return False
        self._measure_and_patch(call.parent, call.key, "input", recorded.inputs, pairs)
        for generator, state in zip(self.generators(), recorded.random_state, strict=False):
            generator.set_state(state)
        return True

    def leave(self, call: ModuleCall, outputs: dict[Path, Tensor]) -> None:
        recorded = self.recording.calls[call.key]
        pairs = pair_up(recorded.outputs, outputs, _get_tensor)
        if call.dropouts != recorded.dropouts and self.model.is_eager:
            self._report(
                call,
                f"its dropout differs: {_describe_dropouts(call)}, where the reference has "
                f"{_describe_dropouts(recorded)}.",
            )
        # The callers see the reference's probabilities, so they do not report the difference again.
        self.dropouts[call.first_dropout :] = recorded.dropouts
        self._check_output_shapes(call, recorded, outputs, pairs)
        self._measure_and_patch(call, call.key, "output", recorded.outputs, pairs)

    def leave_untracked(self, outputs: dict[Path, Tensor]) -> None:
        if self.add_noise is not None:
            for output in filter(is_inexact, outputs.values()):
                self._overwrite(output, self.add_noise(output.detach()))

    def after_buffers(self, buffers: dict[str, Tensor], written: set[str]) -> None:
        """Measures each buffer that either model has changed, as the work of its module."""
        last_calls = {call.key[0]: call for call in self.calls.values()}
        for reference_name, expected in self.recording.buffers.items():
            actual = buffers.get(name := self.rename(reference_name))
            is_written = name in written or reference_name in self.recording.written_buffers
            if actual is None or not (is_written and are_comparable(expected, actual)):
                continue
            owner = owner_of(reference_name)
            while owner not in last_calls:
                owner = owner_of(owner)
            if (call := last_calls[owner]).is_measured:
                location = TensorLocation(call.key, name)
                relative = relative_error(expected, actual.detach(), None)
                eps, is_integer = self.eps_of(call.key), not is_inexact(actual)
                self.measurements.append(
                    Measurement(call.key, "forward", location, relative, eps, is_integer)
                )

    def run_backward(self, output: Any) -> None:
        if self.after_forward is not None:
            self.after_forward(self, results_of(output))

    def eps_of(self, owner: CallKey) -> float:
        """The eps of the coarsest dtype that this call has met in either model."""
        return max(self.calls[owner].eps, self.recording.calls[owner].eps)

    def _check_output_shapes(
        self,
        call: ModuleCall,
        recorded: ModuleCall,
        outputs: dict[Path, Tensor],
        pairs: dict[Path, Tensor],
    ) -> None:
        """Reports an output that cannot be patched, and stops measuring the calls that get it."""
        unpaired = [path for path in recorded.outputs if path not in pairs]
        if call.parent is None:
            unpaired = [path for path in unpaired if path in outputs or not pairs]
        elif not _first_is_unpaired(recorded.outputs, outputs, pairs):
            return
        if not unpaired:
            return
        actual = _describe(outputs.get(unpaired[0], next(iter(outputs.values()), None)))
        expected = _describe(recorded.outputs[unpaired[0]].tensor)
        self._report(call, f"its output is {actual}, where the reference's is {expected}.")
        for caller in self.stack:
            caller.is_measured = False

    def _report(self, call: ModuleCall, description: str) -> None:
        """Records a difference in the call's output that a number cannot express."""
        if call.is_measured:
            location = TensorLocation(call.key, "output")
            self.measurements.append(
                Measurement(
                    call.key, "forward", location, math.inf, call.eps, description=description
                )
            )

    def _measure_and_patch(
        self,
        producer: ModuleCall | None,
        key: CallKey,
        role: str,
        recorded: dict[Path, BoundaryValue],
        pairs: dict[Path, Tensor],
    ) -> None:
        for path, tensor in pairs.items():
            reference = recorded[path]
            location = TensorLocation(key, role, path)
            if self.settings.backward:
                producer_key = None if producer is None else producer.key
                self.paired_tensors.append(
                    PairedTensor(location, producer_key, reference, edges_of(tensor))
                )
            if self._patched.get(tensor) == (version_of(tensor), reference):
                continue
            self._patched[tensor] = version_of(tensor), reference
            actual = tensor.detach().resolve_conj().resolve_neg()
            relative = relative_error(reference.tensor, actual, self.settings.padding)
            if producer is not None and producer.is_measured:
                eps = self.eps_of(producer.key)
                is_integer = not is_inexact(tensor)
                self.measurements.append(
                    Measurement(producer.key, "forward", location, relative, eps, is_integer)
                )
            if self.add_noise is not None and is_inexact(tensor):
                self._overwrite(tensor, self.add_noise(reference.tensor))
            elif relative or self.settings.padding is not None:
                self._overwrite(tensor, reference.tensor)

    def _overwrite(self, tensor: Tensor, values: Tensor) -> None:
        """Writes `values` into `tensor`, unseen by autograd.

        The tensor may be a table that the model caches. So its old values are kept for as long as
        its memory lives, and are restored after the run.
        """
        if tensor.dtype != values.dtype and tensor.is_floating_point():
            limits = torch.finfo(tensor.dtype)  # A finite mask must not become an infinite one.
            if limits.max < torch.finfo(values.dtype).max:
                values = values.where(values.isinf(), values.clamp(limits.min, limits.max))
        unexpanded = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
        target = tensor.data[unexpanded]
        geometry = target.storage_offset(), target.shape, target.stride()
        earlier = target.clone()
        # copy_ raises for a tensor whose elements overlap, and for an inference tensor.
        with suppress(RuntimeError):
            target.copy_(values[unexpanded])
            self._overwritten.setdefault(target.untyped_storage(), []).append((earlier, geometry))

    def _undo_overwrites(self) -> None:
        for storage, entries in list(self._overwritten.items()):
            for earlier, geometry in reversed(entries):
                earlier.new_empty(0).set_(storage, *geometry).copy_(earlier)
        self._overwritten.clear()


def _first_is_unpaired(
    recorded: dict[Path, BoundaryValue], tensors: dict[Path, Tensor], pairs: dict[Path, Tensor]
) -> bool:
    """Whether both calls have tensors, but the first tensor of neither has found a partner.

    Later tensors, such as masks and attention weights, differ between correct implementations.
    """
    first = next(iter(tensors.values()), None)
    if not recorded or first is None:
        return False
    return next(iter(recorded)) not in pairs and all(
        tensor is not first for tensor in pairs.values()
    )


def _describe_dropouts(call: ModuleCall) -> str:
    return f"{len(call.dropouts)} with p of {sorted(set(call.dropouts)) or 'none'}"


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "no tensor"
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
