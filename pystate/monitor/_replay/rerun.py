"""Runs the model's calls or the tape again, to measure a step in which nothing need be wrong."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from pystate._common.model_index import ModelIndex
from pystate._common.python_state import PythonState
from pystate.kernels._unwrap import unobserved
from pystate.monitor._blame.tracer import CollectiveReached
from pystate.monitor._live.copies import copy_batch, copy_object
from pystate.monitor._live.outputs import excerpt_of_output, matching_anchors, outputs_and_losses
from pystate.monitor._live.recording import RecordedCall, RecordedModel, autocast_as
from pystate.monitor._live.step_scans import StepScans
from pystate.monitor._replay.flow import FlowEnd, FlowTracer
from pystate.monitor._replay.isolation import isolated
from pystate.monitor._replay.playback import TapePlayer
from pystate.monitor._replay.result import describe_failure
from pystate.monitor._replay.rows import BatchRows, RowMeter
from pystate.monitor._replay.traceless import TracelessTracer, with_stand_in_weights
from pystate.monitor._stacks.adapters import stacks_of
from pystate.monitor._tape.entries import Tape


@dataclass
class Rerun:
    failure: str | None = None
    excerpts: list[Tensor | None] = field(default_factory=list)
    """One for each recording."""
    norms: dict[str, float] = field(default_factory=dict)
    """Of the parameters that got a gradient, with any loss scale in them."""
    batches: list[BatchRows] = field(default_factory=list)
    flow_ends: dict[str, FlowEnd] = field(default_factory=dict)
    has_own_state: bool = False
    """The step changes state whose earlier value is not known, so a replay gives another result."""

    def norm_of(self, names: Iterable[str]) -> float:
        return math.hypot(*(self.norms.get(name, 0) for name in names))


def rerun(
    model_index: ModelIndex,
    recordings: Sequence[RecordedCall],
    wrappers: Collection[nn.Module] = (),
    followed: Collection[str] = (),
    *,
    is_time_first: bool = False,
) -> Rerun:
    """It raises no error. The flow from the parameters that are named in `followed` is traced."""
    result, tracer = Rerun(), TracelessTracer(model_index.names)
    state, run = PythonState(model_index.names), None
    try:
        with ExitStack() as stack:
            real = model_index.parameters()
            for own in stacks_of(model_index, wrappers):
                stack.enter_context(own.replaying())
            stack.enter_context(state)
            stack.enter_context(with_stand_in_weights(model_index.names))
            run = _RerunPass(model_index, tracer, real, followed)
            run.rows.is_time_first = is_time_first
            stack.enter_context(isolated(tracer, model_index, run.parameters))
            stack.enter_context(run.model.restored_afterwards())
            stack.enter_context(register_module_forward_hook(run.after_module))
            result.excerpts = list(map(run.play, recordings))
            result.norms, result.batches = run.gradient_norms(), run.rows.batches
            result.flow_ends = {} if run.flow is None else dict(run.flow.ends())
    except CollectiveReached as reason:
        result.failure = str(reason)
    except (Exception, SystemExit) as error:
        result.failure = describe_failure(error)
    result.has_own_state = tracer.has_own_generator or state.had_drawn or state.had_new_tensors
    if run is not None and run.rows.saw_time_first and not is_time_first:
        return rerun(model_index, recordings, wrappers, followed, is_time_first=True)
    return result


class _RerunPass:
    def __init__(
        self,
        model_index: ModelIndex,
        tracer: TracelessTracer,
        real: dict[str, Tensor],
        followed: Collection[str],
    ) -> None:
        self._model_index, self._tracer, self._real = model_index, tracer, real
        self._stand_ins = model_index.parameters()
        self.parameters = list(dict.fromkeys([*self._stand_ins.values(), *real.values()]))
        self.model, self.rows = RecordedModel(model_index), RowMeter(model_index.names)
        traced = {name: self._stand_ins[name] for name in followed if name in real}
        self.flow = FlowTracer(tracer, traced) if traced else None

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._tracer.is_active_here():
            self.rows.after_module(module, args, output)

    def play(self, recording: RecordedCall) -> Tensor | None:
        tracer, function = self._tracer, recording.function
        args, kwargs = copy_batch((recording.args, recording.kwargs), other=copy_object)
        if isinstance(function, Tape):
            player = TapePlayer(
                function, tracer, self._model_index, self.parameters, self._on_batch
            )
            function = player.play
        else:
            self.rows.begin_batch((recording.args, recording.kwargs), recording.module)
        with self.model.as_recorded(recording), tracer:
            with self.flow or nullcontext():
                output = tracer.call(recording.caller, function, *args, **kwargs)
            if self.flow is not None:
                self.flow.after_call(output, recording.module, recording.caller)
            with unobserved():
                excerpt = excerpt_of_output(*outputs_and_losses(output))
            _run_backward(recording, output)
        return excerpt

    def gradient_norms(self) -> dict[str, float]:
        """The tape's own use of a weight, as in a penalty, reaches the real parameter."""
        gradients = {}
        with unobserved():
            for name, real in self._real.items():
                both = dict.fromkeys([self._stand_ins.get(name, real), real])
                if own := [one.grad for one in both if one.grad is not None]:
                    gradients[name] = sum(own[1:], own[0])
            squares = StepScans().take(tuple(gradients.values()))[1].sum_squares
        return dict(zip(gradients, map(math.sqrt, squares), strict=True))

    def _on_batch(self, _: int, batch: Any) -> None:
        self.rows.begin_batch(batch)


def _run_backward(recording: RecordedCall, output: Any) -> None:
    """A seed is all that its output got, so it replaces what comes through the other outputs."""
    anchors, roots, output_grads = matching_anchors(output, recording.output_grads), [], []
    for index, seed in recording.output_grads.items():
        if isinstance(seed, Tensor) and (root := anchors.get(index)) is not None:
            with unobserved():
                output_grads.append(seed.to(root.device, copy=True).reshape(root.shape))
            roots.append(root)
            root.register_hook(partial(_replace, output_grads[-1]))
    if roots:
        with autocast_as(set(recording.autocast), {}):
            torch.autograd.backward(roots, output_grads)


def _replace(seed: Tensor, _: Tensor) -> Tensor:
    return seed
