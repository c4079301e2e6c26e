"""Runs the model's calls or the tape again, to measure a step that may well be healthy."""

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
from pystate.monitor._replay.undo import UndoTracer, with_stand_in_weights
from pystate.monitor._stacks.adapters import stacks_of
from pystate.monitor._tape.entries import Tape


@dataclass
class Rerun:
    """What `rerun` has measured."""

    failure: str | None = None
    """Why the step could not be run to its end."""
    excerpts: list[Tensor | None] = field(default_factory=list)
    """A sample of the output of each recorded call."""
    norms: dict[str, float] = field(default_factory=dict)
    """The gradient norm of each parameter that got a gradient, including any loss scale."""
    batches: list[BatchRows] = field(default_factory=list)
    flow_ends: dict[str, FlowEnd] = field(default_factory=dict)
    has_own_state: bool = False
    """Whether the step changes state whose earlier value is unknown, so that its result differs."""

    def norm_of(self, names: Iterable[str]) -> float:
        return math.hypot(*(self.norms.get(name, 0) for name in names))


def rerun(
    model_index: ModelIndex,
    recordings: Sequence[RecordedCall],
    wrappers: Collection[nn.Module] = (),
    traced_names: Collection[str] = (),
    *,
    is_time_first: bool = False,
) -> Rerun:
    """Runs the recorded calls and their backward again, and undoes all side effects.

    An error is returned as the result's `failure`. For each parameter named in `traced_names`, the
    result says where its values leave the autograd graph.
    """
    result = Rerun()
    tracer = UndoTracer(model_index.names)
    state = PythonState(model_index.names)
    run = None
    try:
        with ExitStack() as stack:
            real = model_index.parameters()
            for adapter in stacks_of(model_index, wrappers):
                stack.enter_context(adapter.replaying())
            stack.enter_context(state)
            stack.enter_context(with_stand_in_weights(model_index.names))
            run = _RerunPass(model_index, tracer, real, traced_names)
            run.rows.is_time_first = is_time_first
            stack.enter_context(isolated(tracer, model_index, run.parameters))
            stack.enter_context(run.model.restored_afterwards())
            stack.enter_context(register_module_forward_hook(run.after_module))
            result.excerpts = list(map(run.play, recordings))
            result.norms = run.gradient_norms()
            result.batches = run.rows.batches
            result.flow_ends = {} if run.flow is None else dict(run.flow.ends())
    except CollectiveReached as reason:
        result.failure = str(reason)
    except (Exception, SystemExit) as error:
        result.failure = describe_failure(error)
    result.has_own_state = tracer.has_own_generator or state.had_drawn or state.had_new_tensors
    if run is not None and run.rows.saw_time_first and not is_time_first:
        return rerun(model_index, recordings, wrappers, traced_names, is_time_first=True)
    return result


class _RerunPass:
    """The state of one rerun. Create it once stand-ins have replaced the `real` parameters."""

    def __init__(
        self,
        model_index: ModelIndex,
        tracer: UndoTracer,
        real: dict[str, Tensor],
        traced_names: Collection[str],
    ) -> None:
        self._model_index = model_index
        self._tracer = tracer
        self._real = real
        self._stand_ins = model_index.parameters()
        self.parameters = list(dict.fromkeys([*self._stand_ins.values(), *real.values()]))
        self.model = RecordedModel(model_index)
        self.rows = RowMeter(model_index.names)
        traced = {name: self._stand_ins[name] for name in traced_names if name in real}
        self.flow = FlowTracer(tracer, traced) if traced else None

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._tracer.is_active_here():
            self.rows.after_module(module, args, output)

    def play(self, recording: RecordedCall) -> Tensor | None:
        """Runs one recorded call and its backward, and returns a sample of its output."""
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
        """Adds up the gradients of each stand-in and its real parameter, and takes their norm.

        The real one gets a gradient if the tape uses the weight directly, as a penalty does.
        """
        gradients = {}
        with unobserved():
            for name, real in self._real.items():
                both = dict.fromkeys([self._stand_ins.get(name, real), real])
                if parts := [weight.grad for weight in both if weight.grad is not None]:
                    gradients[name] = sum(parts[1:], parts[0])
            squares = StepScans().take(tuple(gradients.values()))[1].sum_squares
        return dict(zip(gradients, map(math.sqrt, squares), strict=True))

    def _on_batch(self, _: int, batch: Any) -> None:
        self.rows.begin_batch(batch)


def _run_backward(recording: RecordedCall, output: Any) -> None:
    """Runs backward from the recorded output gradients.

    Each is the total that its output got, so it replaces what arrives through the other outputs.
    """
    anchors = matching_anchors(output, recording.output_grads)
    roots, output_grads = [], []
    for index, output_grad in recording.output_grads.items():
        if isinstance(output_grad, Tensor) and (root := anchors.get(index)) is not None:
            with unobserved():
                output_grads.append(output_grad.to(root.device, copy=True).reshape(root.shape))
            roots.append(root)
            root.register_hook(partial(_replace_gradient, output_grads[-1]))
    if roots:
        with autocast_as({}):
            torch.autograd.backward(roots, output_grads)


def _replace_gradient(output_grad: Tensor, _: Tensor) -> Tensor:
    return output_grad
