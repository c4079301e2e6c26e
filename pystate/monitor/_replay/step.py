"""Runs a step again under `BlameTracer`, and leaves the model as it was."""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate._common.nested import batch_tensors, tensors_in
from pystate._common.patching import replaced
from pystate._common.wrappers import unwrapped
from pystate.kernels import scan
from pystate.kernels._unwrap import plain_torch, unobserved
from pystate.monitor._blame.shadow import OriginKind, nonfinite_values, values_of, widened
from pystate.monitor._blame.tracer import BlameTracer, CollectiveReached
from pystate.monitor._live.compiled import scanning_outputs
from pystate.monitor._live.copies import copy_batch, copy_object
from pystate.monitor._live.outputs import (
    float_outputs,
    matching_anchors,
    returned_losses,
    used_losses,
)
from pystate.monitor._live.raised import frames_of, nonfinite_variables
from pystate.monitor._live.recording import RecordedCall, RecordedModel, autocast_as
from pystate.monitor._live.step_scans import StepScans
from pystate.monitor._replay.isolation import isolated, with_scratch_scaler
from pystate.monitor._replay.lockstep import Lockstep
from pystate.monitor._replay.methods import module_at
from pystate.monitor._replay.playback import TapePlayer
from pystate.monitor._replay.result import ReplayResult, describe_failure
from pystate.monitor._replay.transcript import Transcriber
from pystate.monitor._stacks.adapters import stacks_of
from pystate.monitor._stacks.base import StepReached
from pystate.monitor._tape.entries import Tape

# The order in which the damage is asked where it came from. Gradients come last, since a fault in
# forward can also make a derivative fail.
TARGETS = "value", "buffer", "loss", "output", "gradient"


def replay_step(
    model_index: ModelIndex,
    recordings: Sequence[RecordedCall],
    damage: Iterable[tuple[str, str]],
    extra_parameters: Iterable[Tensor] = (),
    scaler: Any = None,
    wrappers: Iterable[nn.Module] = (),
    *,
    lockstep: Lockstep | None = None,
    transcript_bytes: float | None = None,
) -> ReplayResult:
    """Find the origin of `damage`, whose entries are a target and a name.

    With `transcript_bytes`, code that another process will lack is written down as a tape, which
    may hold so many bytes.
    """
    blame = BlameTracer(model_index.names, None if lockstep is None else lockstep.before_collective)
    replay = _Replay(model_index, blame, list(damage), list(extra_parameters), transcript_bytes)
    failure, scans = None, StepScans()
    try:
        with isolated(blame, model_index, replay.parameters), ExitStack() as stack:
            stack.enter_context(with_scratch_scaler(scaler))
            stack.enter_context(scanning_outputs(model_index, scans))
            stack.enter_context(replay.asking_of_each_backward())
            for own in stacks_of(model_index, wrappers):
                stack.enter_context(own.replaying())
            stack.enter_context(replay.model.restored_afterwards())
            stack.callback(replay.examine_gradients, replay.parameters)
            # All of them, also after a find: the other ranks expect the same collectives.
            for recording in recordings:
                replay.run(recording)
    except CollectiveReached as reason:
        failure = str(reason)
    except (Exception, SystemExit) as error:
        failure = describe_failure(error)
    if lockstep is not None and failure is not None:
        lockstep.has_failed = True
    finding = replay.best() or ReplayResult(failure=failure)
    lacks_backward = any(one.saw_backward for one in recordings) and not blame.saw_backward
    if finding.origin is None and failure is None and lacks_backward:
        finding.origin = blame.origin_tracker.shadow.new_origin(OriginKind.OUTSIDE)
    if finding.origin is not None and (site := finding.origin.site) and site.module is None:
        finding.origin.site = site._replace(
            module=module_at(site.line, model_index, blame.other_modules)
        )
    saved = [replace(one, tape=replay.transcripts.get(id(one))) for one in recordings]
    return replace(finding, readings=scans.peek(), recordings=saved, batch=replay.batch_of(finding))


class _Replay:
    def __init__(
        self,
        model_index: ModelIndex,
        blame: BlameTracer,
        damage: list[tuple[str, str]],
        extra: list[Tensor],
        transcript_bytes: float | None,
    ) -> None:
        self.blame, self.model = blame, RecordedModel(model_index)
        self.parameters = list(dict.fromkeys([*model_index.parameters().values(), *extra]))
        self.transcripts: dict[int, Any] = {}
        self._model_index, self._transcript_bytes = model_index, transcript_bytes
        self._damage = damage
        self._targets = {target for target, _ in damage}
        self._findings: list[ReplayResult] = []
        self._batches: list[tuple[int, Any]] = []  # Each follows the number of its first origin.

    def best(self) -> ReplayResult | None:
        def order(finding: ReplayResult) -> tuple[int, int, int]:
            assert finding.origin is not None
            origin_kind: int = finding.origin.origin_kind
            if origin_kind == OriginKind.INTENDED_INF and finding.target in ("loss", "output"):
                origin_kind = OriginKind.FAULT  # it counts there, wherever it came from
            return origin_kind, TARGETS.index(finding.target), finding.origin.number

        return min(self._findings, key=order, default=None)

    def batch_of(self, finding: ReplayResult) -> Any:
        number = math.inf if finding.origin is None else finding.origin.number
        return next((batch for first, batch in reversed(self._batches) if first <= number), None)

    def asking_of_each_backward(self) -> AbstractContextManager[None]:
        """What a backward starts from is a loss, whether or not the step function returns it."""
        run = torch_internals.engine_run_backward

        def ask_and_run(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("accumulate_grad") and self.blame.is_active_here():
                with unobserved():
                    only = None if "loss" in self._targets else OriginKind.FAULT
                    self._ask("loss", [x for x in tensors_in(roots) if x.numel() == 1], only=only)
            return run(roots, *args, **kwargs)

        return replaced(torch.autograd, "_engine_run_backward", ask_and_run)

    def run(self, recording: RecordedCall) -> None:
        blame, function, player = self.blame, recording.function, None
        blame.origin_tracker.has_no_targets, blame.own_caller = False, recording.own_caller
        with self.model.as_recorded(recording) as buffers:
            blame.origin_tracker.introduce("buffer", buffers.items())
            batch = self._copy_batch(recording)
            inputs = [one for one in tensors_in(batch) if one.is_leaf]
            if isinstance(function, Tape):
                player = TapePlayer(
                    function, blame, self._model_index, self.parameters, self._on_batch
                )
                function, inputs = player.play, player.inputs
            transcriber = self._transcriber_for(recording, batch)
            result, suspects = None, []
            try:
                with suppress(StepReached), blame:
                    with nullcontext() if transcriber is None else transcriber.writing():
                        result = blame.call(recording.caller, function, *batch[0], **batch[1])
                    if recording.module is not None or recording.output_grads:
                        self._examine_output(recording, result)
                        self._run_backward(recording, result)
            except (Exception, SystemExit) as error:
                if "value" in self._targets:
                    found = nonfinite_variables(error, frames_of(error), self._is_computed)
                    suspects = list(found.values())
                raise
            finally:
                losses = [] if player is None else player.losses
                suspects += [] if player is None else player.suspects()
                self._ask("value", suspects, only=OriginKind.FAULT)
                self._ask("loss", losses)
                self._examine(recording, result, inputs)
                if transcriber is not None:
                    self.transcripts[id(recording)] = transcriber.finish(result, suspects, losses)

    def _copy_batch(self, recording: RecordedCall) -> tuple[Any, Any]:
        origin_tracker, original = self.blame.origin_tracker, (recording.args, recording.kwargs)
        if any(original) or not isinstance(recording.function, Tape):
            self._on_batch(len(origin_tracker.shadow.origins), original)
        if isinstance(recording.function, Tape):
            return (), {}  # The tape holds what it reads.
        other = (lambda leaf: leaf) if recording.module is None else copy_object
        args, kwargs = copy_batch(original, other=other)
        batch = batch_tensors(args, kwargs)
        # Without gradients, nothing shows whether a part's input is data or an earlier result.
        is_unknown = recording.module and not recording.grad_enabled
        label = f"the input {{}} of {recording.module}" if is_unknown else "the batch's {}"
        role = "input" if recording.module else "batch"
        origin_tracker.introduce(
            role, [(label.replace("{}", name, 1), leaf) for name, leaf in batch]
        )
        for _, leaf in batch if recording.module else ():
            if leaf.requires_grad:  # no data: code between the calls of the parts has made it
                origin_tracker.mark_as_outside(leaf, spare_masks=True)
        return args, kwargs

    def _on_batch(self, first_origin: int, batch: Any) -> None:
        self._batches.append((first_origin, batch))
        with plain_torch():
            sizes = (one.size(0) for one in tensors_in(batch) if one.ndim)
            self.blame.origin_tracker.batch_size = next(sizes, None)

    def _transcriber_for(self, recording: RecordedCall, copies: Any) -> Transcriber | None:
        function = recording.function
        is_plain = isinstance(function, nn.Module) and "forward" not in vars(unwrapped(function))
        if self._transcript_bytes is None or (is_plain and recording.module is not None):
            return None
        pairs = zip(
            tensors_in(copies), tensors_in((recording.args, recording.kwargs)), strict=False
        )
        originals = {id(copy): original for copy, original in pairs}
        return Transcriber(self.blame, self._model_index, self._transcript_bytes, originals)

    def _is_computed(self, tensor: Tensor) -> bool:
        return self.blame.origin_tracker.source_of(tensor)[0] == "other"

    def _examine_output(self, recording: RecordedCall, output: Any) -> None:
        if "output" in self._targets:
            self._ask("output", float_outputs(output), spare_masks=True)
        elif "value" in self._targets:
            self._ask("output", float_outputs(output), only=OriginKind.FAULT, spare_masks=True)
        self._ask("loss", used_losses(output, recording.output_grads))
        # The loss is outside, and may have been spoilt by what the model gave it.
        with plain_torch():
            fed_back = any(map(_is_spoilt, recording.output_grads.values()))
        if fed_back or "loss" in self._targets:
            self._ask(
                "output", float_outputs(output), only=OriginKind.FAULT, spare_masks=not fed_back
            )
        # A loss such as a mean has a finite gradient all the same. It is 0 for what is not used.
        for index, anchor in matching_anchors(output, recording.output_grads).items():
            seed = recording.output_grads.get(index, 0.0)
            if not isinstance(seed, Tensor):
                self._ask(
                    "output", [anchor], only=OriginKind.FAULT, spare_masks=True, among=seed != 0
                )
                continue
            with plain_torch():
                values, gradient = values_of(anchor), values_of(seed)
                if values is not None and gradient is not None and values.shape == gradient.shape:
                    used = widened(gradient).to(values.device) != 0
                    self._ask("output", [anchor], only=OriginKind.FAULT, among=used)

    def _run_backward(self, recording: RecordedCall, output: Any) -> None:
        """With the gradients that the outputs got from a loss that we cannot run."""
        anchors = matching_anchors(output, recording.output_grads)
        roots = [anchors[index] for index in recording.output_grads if index in anchors]
        with plain_torch():
            zeros = [torch.zeros_like(root) for root in roots]
        for index, seed in recording.output_grads.items():
            if index in anchors:
                anchors[index].register_hook(partial(self._seed, seed))
        if roots:
            with autocast_as(set(recording.autocast), {}):
                self.blame.call(recording.caller, torch.autograd.backward, roots, zeros)

    def _seed(self, seed: Tensor | float, inner: Tensor) -> Tensor:
        """`inner` is what has reached this output through the model's other outputs."""
        with plain_torch():
            if nonfinite_values(inner) is not None:
                return inner
            if isinstance(seed, Tensor) and seed.numel() == inner.numel():
                gradient = seed.to(inner.device, copy=True).reshape(inner.shape)
            else:  # of a large one only the magnitude is known
                seed = scan(seed).abs_max if isinstance(seed, Tensor) else seed
                if values_of(inner) is not None and scan(local(inner)).abs_max >= seed / 2:
                    return inner  # The model's own loss accounts for it.
                generator = torch.Generator().manual_seed(0)
                gradient = ((torch.rand(inner.shape, generator=generator) * 2 - 1) * seed).to(inner)
        self.blame.origin_tracker.mark_as_outside(gradient)
        return gradient

    def _examine(self, recording: RecordedCall, result: Any, inputs: list[Tensor]) -> None:
        buffers = self._model_index.buffers() if "buffer" in self._targets else {}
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
                self._findings.append(ReplayResult(self.blame.last_number, target="loss"))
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
        only: OriginKind | None = None,
        spare_masks: bool = False,
        among: Tensor | bool = True,
    ) -> None:
        origin_tracker = self.blame.origin_tracker
        for tensor in tensors:
            for origin in origin_tracker.origins_of(tensor, spare_masks=spare_masks, among=among):
                if only in (None, origin.origin_kind):
                    # A copy, as a written inf's site moves on.
                    kept = (
                        copy.copy(origin)
                        if origin.origin_kind is OriginKind.INTENDED_INF
                        else origin
                    )
                    self._findings.append(ReplayResult(kept, target=target))


def _is_spoilt(seed: Tensor | float) -> bool:
    return (
        nonfinite_values(seed) is not None if isinstance(seed, Tensor) else not math.isfinite(seed)
    )
