"""An optimizer's parameters, gradients and state."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pystate._common.nested import tensor_leaves
from pystate.monitor._live.bounds import UpdateProof

_PARAMETERS, _GRADIENT = itemgetter("params"), attrgetter("grad")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class WatchedOptimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.proof = UpdateProof(optimizer)
        self.wants_scan = True
        """A sample has been taken since its weights and state were last scanned."""
        self.update_is_proven = False
        self._hook_ids = -1, -1
        self._has_gradient: Tensor | None = None
        self._steps_may_nest = sum("step" in vars(kind) for kind in type(optimizer).__mro__) > 2

    def hook(self, before: Callable[..., Any], after: Callable[..., Any]) -> list[RemovableHandle]:
        """Each is called with this object and the step's arguments, and never compiled."""
        pre, post = (torch._disable_dynamo(self._outermost(hook)) for hook in (before, after))
        handles = [
            self.optimizer.register_step_pre_hook(pre),
            self.optimizer.register_step_post_hook(post),
        ]
        self._hook_ids = handles[0].id, handles[1].id
        return handles

    def has_hooks_in_between(self) -> bool:
        """Such a hook could change the gradients that we have read, or the weights."""
        last = next(reversed(self.optimizer._optimizer_step_pre_hooks), None)
        return (last, next(iter(self.optimizer._optimizer_step_post_hooks), None)) != self._hook_ids

    def parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(map(_PARAMETERS, self.optimizer.param_groups)))

    def has_any_gradient(self) -> bool:
        # The one that had a gradient last time usually still has, so the search is rare.
        if self._has_gradient is None or self._has_gradient.grad is None:
            parameters = self.parameters()
            present = map(is_not, gradients_of(parameters), repeat(None))
            self._has_gradient = next(compress(parameters, present), None)
        return self._has_gradient is not None

    def _outermost(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """A subclass that calls `super().step()` fires the hooks a second time."""

        def outermost(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if optimizer is not self.optimizer or (self._steps_may_nest and self._depth() > 1):
                return None
            return hook(self, args, kwargs)

        return outermost

    def _depth(self) -> int:
        """The stack tells it, where a counter would be left wrong by an exception."""
        return sum(
            frame.f_code.co_name == _STEP_WRAPPER.co_name
            and frame.f_code.co_filename == _STEP_WRAPPER.co_filename
            and frame.f_locals.get("self") is self.optimizer
            for frame, _ in traceback.walk_stack(sys._getframe())
        )


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    return list(map(_GRADIENT, parameters))


def unwrap_optimizers(given: Any, scaler: Any) -> tuple[list[Optimizer], Any]:
    """The optimizers that really step, inside accelerate's or Lightning's; and the scaler."""
    optimizers = []
    for optimizer in given if isinstance(given, (list, tuple)) else [given] * (given is not None):
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            scaler = scaler or getattr(optimizer, "scaler", None)
            if not isinstance(optimizer, Optimizer) and hasattr(optimizer, "get_last_lr"):
                break  # a schedule
            optimizer = inner
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"watch: optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer."
            )
        optimizers.append(optimizer)
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"watch: scaler is a {type(scaler).__name__}, not a torch.amp.GradScaler.")
    return optimizers, scaler if scaler is not None and scaler.is_enabled() else None


def named_parameters(optimizer: Optimizer, model: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that are trained. One that is not the model's is named by its place."""
    names = {parameter: name for name, parameter in model.items()}
    return {
        names.get(parameter) or f"param_groups[{number}]['params'][{index}]": parameter
        for number, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
        if parameter.requires_grad or parameter.grad is not None
    }


def named_state(
    optimizer: Optimizer, parameters: Mapping[str, Tensor]
) -> Iterator[tuple[tuple[str, Any], Tensor]]:
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                yield (name, key), value
            else:
                yield from (((name, key), leaf) for _, leaf in tensor_leaves(value))
