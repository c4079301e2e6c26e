"""Keeps a replay from changing the run that it looks into."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pystate._common.model_index import ModelIndex
from pystate._common.randomness import keeping_random_state
from pystate._common.tracing import without_tracers
from pystate.kernels._unwrap import plain_torch
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._live.compiled import eagerly
from pystate.monitor._stacks.base import StepReached
from pystate.monitor._tape.boundaries import without_tape


@contextmanager
def isolated(
    blame: BlameTracer, model_index: ModelIndex, parameters: Iterable[Tensor], may_step: Any = None
) -> Iterator[None]:
    """Whatever runs inside changes no weight, gradient or random state, and steps no optimizer."""

    def block(optimizer: Any, *_: Any) -> None:
        if optimizer is not may_step and blame.is_active_here():
            raise StepReached

    gradients = {parameter: parameter.grad for parameter in parameters}
    with ExitStack() as stack:
        stack.enter_context(without_tape())
        stack.enter_context(keeping_random_state(model_index.devices()))
        stack.enter_context(register_optimizer_step_pre_hook(block))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # they have all been given once
        stack.enter_context(_sparing_other_modules(blame, model_index, gradients))
        stack.enter_context(eagerly())
        stack.enter_context(without_tracers())  # A recording must not take it for an iteration.
        blame.origin_tracker.introduce("weight", model_index.parameters().items())
        try:
            for parameter in gradients:
                parameter.grad = None
            with suppress(StepReached):
                yield
        finally:
            blame.restore_weights()
            for parameter, gradient in gradients.items():
                parameter.grad = gradient


@contextmanager
def _sparing_other_modules(
    blame: BlameTracer, model_index: ModelIndex, gradients: dict[Tensor, Any]
) -> Iterator[None]:
    """Such as a discriminator or a loss. Their gradients are set aside with the model's."""
    # By id, and without `modules()`, because a module that is a dataclass cannot be hashed.
    seen = {id(module): module for module in model_index.names}
    buffers: list[tuple[nn.Module, str, Tensor | None]] = []

    def set_aside(module: nn.Module | None, *_: Any) -> None:
        if module is None or id(module) in seen or not blame.is_active_here():
            return
        seen[id(module)] = module
        blame.other_modules.append(module)
        label = f"the {{}} of a {type(module).__name__} outside the model"
        weights = dict(module._parameters.items()).items()
        unknown = [(key, x) for key, x in weights if x is not None and x not in gradients]
        blame.origin_tracker.introduce(
            "other weight", [(label.format(key), x) for key, x in unknown]
        )
        with plain_torch():
            for key, buffer in list(module._buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    buffers.append((module, key, buffer))
                    module._buffers[key] = buffer.detach().clone()
            for parameter in dict(unknown).values():
                if parameter.is_leaf and parameter not in gradients:
                    gradients[parameter], parameter.grad = parameter.grad, None
        for child in module._modules.values():
            set_aside(child)

    try:
        with register_module_forward_pre_hook(set_aside):
            yield
    finally:
        for module, key, original in buffers:
            module._buffers[key] = original


@contextmanager
def with_scratch_scaler(scaler: Any) -> Iterator[None]:
    if scaler is None:
        yield
        return
    state = dict(vars(scaler))
    vars(scaler).update({k: v.clone() for k, v in state.items() if isinstance(v, Tensor)})
    scaler._per_optimizer_states = defaultdict(scaler._per_optimizer_states.default_factory)
    try:
        yield
    finally:
        vars(scaler).update(state)
