"""An optimizer's parameters, gradients and state."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, eq, is_not, itemgetter, methodcaller, not_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pystate._common.anatomy import Anatomy
from pystate._common.nested import tensors_in
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.bounds import UpdateProof

_PARAMETERS, _GRADIENT = itemgetter("params"), attrgetter("grad")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class WatchedOptimizer:
    def __init__(self, optimizer: Optimizer, anatomy: Anatomy) -> None:
        self.optimizer, self._anatomy = optimizer, anatomy
        self.proof = UpdateProof(optimizer)
        self.wants_scan = True
        """A sample has been taken since its weights and state were last scanned."""
        self.update_is_proven = False
        self._hook_ids = -1, -1
        self._has_gradient: Tensor | None = None
        steps = {
            inspect.unwrap(kind.step) for kind in type(optimizer).__mro__ if hasattr(kind, "step")
        }
        self._steps_may_nest = len(steps - {Optimizer.step}) > 1

    def hook(self, before: Callable[..., Any], after: Callable[..., Any]) -> list[RemovableHandle]:
        """Each is called with this object and the step's arguments, and never compiled."""
        pre, post = (torch._disable_dynamo(self._outermost(hook)) for hook in (before, after))
        handles = [
            self.optimizer.register_step_pre_hook(pre),
            self.optimizer.register_step_post_hook(post),
        ]
        self._hook_ids = handles[0].id, handles[1].id
        return handles

    def try_to_prove_update(
        self, parameters: list[Tensor], gradients: list[Tensor | None], largest_gradient: float
    ) -> None:
        """Sets `update_is_proven`. If that is false, the update's results have to be scanned."""
        is_covered = self.proof.covers_update(parameters, gradients, largest_gradient)
        # A hook between ours could change the gradients that we have read, or the weights.
        last_before = next(reversed(self.optimizer._optimizer_step_pre_hooks), None)
        first_after = next(iter(self.optimizer._optimizer_step_post_hooks), None)
        is_alone = (last_before, first_after) == self._hook_ids
        self.update_is_proven = is_covered and is_alone and not self.wants_scan

    def parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(map(_PARAMETERS, self.optimizer.param_groups)))

    def trained(self) -> list[Tensor]:
        return [one for one in self.parameters() if one.requires_grad or one.grad is not None]

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """One that is not the model's is named by its place."""
        places = {
            id(one): f"param_groups[{number}]['params'][{index}]"
            for number, group in enumerate(self.optimizer.param_groups)
            for index, one in enumerate(group["params"])
        }
        own = {id(parameter): name for name, parameter in self._anatomy.parameters().items()}
        return [own.get(id(one)) or places.get(id(one), "a parameter") for one in parameters]

    def state_of(self, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors in the state of these parameters, and apart from them the step counters."""
        states = self._states(parameters)
        values = list(chain.from_iterable(map(methodcaller("values"), states)))
        is_counter = list(map(eq, chain.from_iterable(states), repeat("step")))
        moments, counters = compress(values, map(not_, is_counter)), compress(values, is_counter)
        return _tensors_among(list(moments)), _tensors_among(list(counters))

    def state_names(self, parameters: list[Tensor]) -> dict[int, tuple[str, Any]]:
        """For the id of each tensor in their state, its parameter's name and its key."""
        return {
            id(tensor): (name, key)
            for name, state in zip(self.names_of(parameters), self._states(parameters), strict=True)
            for key, value in state.items()
            for tensor in tensors_in(value)
        }

    def has_any_gradient(self) -> bool:
        with unobserved():
            # The one that had a gradient last time usually still has, so the search is rare.
            if self._has_gradient is None or self._has_gradient.grad is None:
                parameters = self.parameters()
                present = map(is_not, gradients_of(parameters), repeat(None))
                self._has_gradient = next(compress(parameters, present), None)
        return self._has_gradient is not None

    def _states(self, parameters: list[Tensor]) -> list[Any]:
        # By id, because hashing a tensor runs Python.
        by_id = dict(zip(map(id, self.optimizer.state), self.optimizer.state.values(), strict=True))
        return list(map(by_id.get, map(id, parameters), repeat({})))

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


def _tensors_among(values: list[Any]) -> list[Tensor]:
    return values if set(map(type, values)) <= {Tensor} else tensors_in(values)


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
