"""Runs a step again under `Blame`, and leaves the model as it was."""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pystate._common.anatomy import Anatomy
from pystate._common.distributed import local
from pystate._common.nested import batch_tensors
from pystate.kernels import scan
from pystate.kernels._unwrap import plain_torch
from pystate.monitor._blame.shadow import Nature, Origin, spoilt_values, values_of, widened
from pystate.monitor._blame.tracer import Blame
from pystate.monitor._live.compiled import scanning_outputs
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._live.outputs import (
    float_outputs,
    losses_in,
    matching_anchors,
    returned_losses,
)
from pystate.monitor._live.recording import RecordedModel, Recording, autocast_as
from pystate.monitor._live.step_scans import Readings, StepScans
from pystate.monitor._replay.isolation import (
    StepReached,
    isolated,
    with_scratch_scaler,
    without_reducer,
)

# The order in which the damage is asked where it came from. Gradients come last, since a fault in
# forward can also make a derivative fail.
TARGETS = "buffer", "loss", "output", "gradient"


@dataclass
class Finding:
    """What a replay came to. With neither an origin nor a failure, it was clean."""

    origin: Origin | None = None
    failure: str | None = None
    target: str | None = None  # the kind of damage that the origin explains
    readings: Readings | None = None  # of the modules' outputs during the replay


def replay_step(
    anatomy: Anatomy,
    recordings: Sequence[Recording],
    damage: Iterable[tuple[str, str]],
    extra_parameters: Iterable[Tensor] = (),
    scaler: Any = None,
    wrappers: Iterable[nn.Module] = (),
) -> Finding:
    """Find the origin of `damage`, whose entries are a target and a name."""
    replay = _Replay(anatomy, list(damage), list(extra_parameters))
    failure, scans = None, StepScans()
    try:
        with isolated(replay.blame, anatomy, replay.parameters), ExitStack() as stack:
            stack.enter_context(with_scratch_scaler(scaler))
            stack.enter_context(scanning_outputs(anatomy, scans))
            for module in {*anatomy.names, *wrappers}:
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(without_reducer(module))
            stack.enter_context(replay.model.restored_afterwards())
            stack.callback(replay.examine_gradients, replay.parameters)
            # All of them, also after a find: the other ranks expect the same collectives.
            for recording in recordings:
                replay.run(recording)
    except Exception as error:
        failure = describe_failure(error)
    return replace(replay.best() or Finding(failure=failure), readings=scans.peek())


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


class _Replay:
    def __init__(
        self, anatomy: Anatomy, damage: list[tuple[str, str]], extra: list[Tensor]
    ) -> None:
        self.blame = Blame(anatomy.names)
        self.parameters = list(dict.fromkeys([*anatomy.parameters().values(), *extra]))
        self._anatomy = anatomy
        self._damage = damage
        self._targets = {target for target, _ in damage}
        self._findings: list[Finding] = []
        self.model = RecordedModel(anatomy)

    def best(self) -> Finding | None:
        def order(finding: Finding) -> tuple[int, int, int]:
            assert finding.origin is not None
            nature: int = finding.origin.nature
            if nature == Nature.WRITTEN and finding.target in ("loss", "output"):
                nature = Nature.FAULT  # it counts there, wherever it came from
            return nature, TARGETS.index(finding.target), finding.origin.number

        return min(self._findings, key=order, default=None)

    def run(self, recording: Recording) -> None:
        assert recording.function is not None
        blame = self.blame
        with self.model.as_recorded(recording) as buffers:
            other = (lambda leaf: leaf) if recording.module is None else _copy_object
            args, kwargs = copy_batch((recording.args, recording.kwargs), other=other)
            batch = batch_tensors(args, kwargs)
            blame.ledger.batch_size = next((leaf.size(0) for _, leaf in batch if leaf.ndim), None)
            blame.ledger.introduce("batch", [(f"the batch's {name}", leaf) for name, leaf in batch])
            blame.ledger.introduce("buffer", buffers.items())
            for _, leaf in batch if recording.module else ():
                if leaf.requires_grad:  # no data: code between the calls of the parts has made it
                    blame.ledger.mark_as_outside(leaf, spare_masks=True)
            result = None
            try:
                with suppress(StepReached), blame:
                    result = blame.call(recording.caller, recording.function, *args, **kwargs)
                    if recording.module is not None:
                        self._examine_output(recording, result)
                        self._run_backward(recording, result)
            finally:
                self._examine(recording, result, [leaf for _, leaf in batch if leaf.is_leaf])

    def _examine_output(self, recording: Recording, output: Any) -> None:
        if "output" in self._targets:
            self._ask("output", float_outputs(output), spare_masks=True)
        self._ask("loss", losses_in(output))
        # The loss is outside, and may have been spoilt by what the model gave it.
        with plain_torch():
            fed_back = any(map(_is_spoilt, recording.seeds.values()))
        if fed_back or "loss" in self._targets:
            self._ask("output", float_outputs(output), only=Nature.FAULT, spare_masks=not fed_back)
        # A loss such as a mean has a finite gradient all the same. It is 0 for what is not used.
        for index, anchor in matching_anchors(output, recording.seeds).items():
            seed = recording.seeds.get(index, 0.0)
            if not isinstance(seed, Tensor):
                self._ask("output", [anchor], only=Nature.FAULT, spare_masks=True, among=seed != 0)
                continue
            with plain_torch():
                values, gradient = values_of(anchor), values_of(seed)
                if values is not None and gradient is not None and values.shape == gradient.shape:
                    used = widened(gradient).to(values.device) != 0
                    self._ask("output", [anchor], only=Nature.FAULT, among=used)

    def _run_backward(self, recording: Recording, output: Any) -> None:
        """With the gradients that the outputs got from a loss that we cannot run."""
        anchors = matching_anchors(output, recording.seeds)
        roots = [anchors[index] for index in recording.seeds if index in anchors]
        with plain_torch():
            zeros = [torch.zeros_like(root) for root in roots]
        for index, seed in recording.seeds.items():
            if index in anchors:
                anchors[index].register_hook(partial(self._seed, seed))
        if roots:
            with autocast_as(set(recording.autocast), {}):
                self.blame.call(recording.caller, torch.autograd.backward, roots, zeros)

    def _seed(self, seed: Tensor | float, inner: Tensor) -> Tensor:
        """`inner` is what has reached this output through the model's other outputs."""
        with plain_torch():
            if spoilt_values(inner) is not None:
                return inner
            if isinstance(seed, Tensor) and seed.numel() == inner.numel():
                gradient = seed.to(inner.device, copy=True).reshape(inner.shape)
            else:  # of a large one only the magnitude is known
                seed = scan(seed).abs_max if isinstance(seed, Tensor) else seed
                if values_of(inner) is not None and scan(local(inner)).abs_max >= seed / 2:
                    return inner  # The model's own loss accounts for it.
                generator = torch.Generator().manual_seed(0)
                gradient = ((torch.rand(inner.shape, generator=generator) * 2 - 1) * seed).to(inner)
        self.blame.ledger.mark_as_outside(gradient)
        return gradient

    def _examine(self, recording: Recording, result: Any, inputs: list[Tensor]) -> None:
        buffers = self._anatomy.buffers() if "buffer" in self._targets else {}
        for target, name in self._damage if buffers else ():
            if target == "buffer":
                self._ask("buffer", [buffers.get(name)])
        if recording.module is None:
            losses = returned_losses(result)
            self._ask("loss", losses)
            if "output" in self._targets:
                self._ask("output", float_outputs(result), spare_masks=True)
            spoilt_number = any(isinstance(x, float) and not math.isfinite(x) for x in losses)
            if spoilt_number and self.blame.last_number is not None:
                self._findings.append(Finding(self.blame.last_number, target="loss"))
        # Those of other parts wait until the end, or many parts would take quadratic time.
        part = recording.function if recording.module else None
        own = part.parameters() if isinstance(part, nn.Module) else self.parameters
        self.examine_gradients([*own, *inputs])

    def examine_gradients(self, tensors: list[Tensor]) -> None:
        if "output" not in self._targets:
            self._ask("gradient", [tensor.grad for tensor in tensors])

    def _ask(
        self,
        target: str,
        tensors: Iterable[Any],
        *,
        only: Nature | None = None,
        spare_masks: bool = False,
        among: Tensor | bool = True,
    ) -> None:
        ledger = self.blame.ledger
        for tensor in tensors:
            for origin in ledger.origins_of(tensor, spare_masks=spare_masks, among=among):
                if only in (None, origin.nature):
                    # A copy, as a written inf's site moves on.
                    kept = copy.copy(origin) if origin.nature is Nature.WRITTEN else origin
                    self._findings.append(Finding(kept, target=target))


def _is_spoilt(seed: Tensor | float) -> bool:
    return spoilt_values(seed) is not None if isinstance(seed, Tensor) else not math.isfinite(seed)


def _copy_object(leaf: Any) -> Any:
    """A model may write to an object that it is given, such as a cache of keys and values."""
    if not isinstance(leaf, Tensor) and not callable(leaf):
        with suppress(Exception):
            return copy.deepcopy(leaf)
    return leaf
