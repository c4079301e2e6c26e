"""Keeps a replay from changing the training run."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pystate._common.model_index import ModelIndex
from pystate._common.replicas import tracing_replicas
from pystate._common.tracing import without_tracers
from pystate._common.wrappers import identity_of
from pystate._instrument.python_state import PythonState
from pystate._instrument.sandbox import sandbox
from pystate.kernels._unwrap import plain_torch
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._stacks.base import Stack, StepReached
from pystate.monitor._tape.boundaries import without_tape


@contextmanager
def isolated(
    blame: BlameTracer,
    model_index: ModelIndex,
    parameters: Iterable[Tensor] = (),
    stacks: Collection[Stack] = (),
    *,
    may_step: Any = None,
    is_guarded: bool = True,
) -> Iterator[PythonState]:
    """A sandbox that also keeps a replay from the stacks, other modules, optimizers and the tape.

    The step of any optimizer other than `may_step` ends the body early, without an error.
    """

    def stop_at_step(optimizer: Any, *_: Any) -> None:
        if optimizer is not may_step and blame.is_active_here():
            raise StepReached

    is_sharded = any(adapter.shards_weights for adapter in stacks)
    with ExitStack() as stack:
        stack.enter_context(without_tape())
        # The debugger's recorder must not take the replay for an iteration.
        stack.enter_context(without_tracers())
        state = stack.enter_context(
            sandbox(model_index.names, parameters, is_guarded=is_guarded, is_sharded=is_sharded)
        )
        # Backward then runs in one order, and in the frames of its caller, on any device.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(tracing_replicas())
        stack.enter_context(register_optimizer_step_pre_hook(stop_at_step))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # The original step has already given them.
        known = {*model_index.parameters().values(), *parameters}
        stack.enter_context(_protecting_other_modules(blame, model_index, known))
        stack.callback(blame.restore_weights)
        blame.origin_tracker.introduce("weight", model_index.parameters().items())
        for adapter in stacks:
            stack.enter_context(adapter.replaying())
        with suppress(StepReached):
            yield state


@contextmanager
def _protecting_other_modules(
    blame: BlameTracer, model_index: ModelIndex, known: set[Tensor]
) -> Iterator[None]:
    """Protects the modules outside the model that the step calls, such as a discriminator.

    Their buffers are replaced with copies. Their weights' gradients are set aside, except those of
    the `known` weights, which the sandbox has.
    """
    # A module that is a dataclass cannot be hashed, so this avoids `modules()`.
    seen = {identity_of(module): module for module in model_index.names}
    gradients: dict[Tensor, Any] = {}
    buffers: list[tuple[nn.Module, str, Tensor | None]] = []

    def protect(module: nn.Module | None, *_: Any) -> None:
        if module is None or identity_of(module) in seen or not blame.is_active_here():
            return
        seen[identity_of(module)] = module
        blame.other_modules.append(module)
        owner = f"a {type(module).__name__} outside the model"
        new_weights = {
            f"the {key} of {owner}": weight
            for key, weight in module._parameters.items()
            if weight is not None and weight not in known and weight not in gradients
        }
        blame.origin_tracker.introduce("other weight", new_weights.items())
        with plain_torch():
            for key, buffer in list(module._buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    buffers.append((module, key, buffer))
                    module._buffers[key] = buffer.detach().clone()
            for parameter in new_weights.values():
                if parameter.is_leaf and parameter not in gradients:
                    gradients[parameter] = parameter.grad
                    parameter.grad = None
        for child in module._modules.values():
            protect(child)

    try:
        with register_module_forward_pre_hook(protect):
            yield
    finally:
        for module, key, original in buffers:
            module._buffers[key] = original
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


@contextmanager
def with_scratch_scaler(scaler: Any) -> Iterator[None]:
    """Lets the replay use the GradScaler, but on copies of its state."""
    if scaler is None:
        yield
        return
    state = dict(vars(scaler))
    vars(scaler).update(
        {name: value.clone() for name, value in state.items() if isinstance(value, Tensor)}
    )
    scaler._per_optimizer_states = defaultdict(scaler._per_optimizer_states.default_factory)
    try:
        yield
    finally:
        vars(scaler).update(state)
