"""Where an optimizer keeps its gradients, weights and state, when it steps, and how it skips.

This is how torch's own do it. The adapters in `_stacks` say what differs for others.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import chain, compress, repeat
from operator import attrgetter, eq, is_not, itemgetter, methodcaller, not_
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from pystate._common import torch_internals
from pystate._common.model_index import ModelIndex
from pystate._common.nested import tensors_in
from pystate._common.subclasses import plain_parts
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.bounds import ORDINARY_GRADIENT, Groups, UpdateProof

_PARAMETERS, _GRADIENT = itemgetter("params"), attrgetter("grad")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class StepListener(Protocol):
    def before_update(self, watched: "WatchedOptimizer", args: Any, kwargs: Any) -> Any: ...
    def after_update(self, watched: "WatchedOptimizer", args: Any, kwargs: Any) -> None: ...
    def after_load(self, loaded: Any, *_: object) -> None: ...
    def before_own_backward(self, loss: Tensor) -> None: ...


class LossScale(NamedTuple):
    """Of an optimizer that scales the loss itself, and skips a step whose gradients overflow."""

    value: float
    is_lowest: bool


class WatchedOptimizer:
    splits_state = False
    """Each rank updates only a part, so no other sees a fault there."""
    splits_gradients = False
    """Its gradients are flat partitions, of which each rank holds others."""
    sees_loss = False
    """It runs backward itself, and tells the listener of each loss."""
    can_stop_update = shows_gradients = shows_state = True
    replay_obstacle: str | None = None
    wrapper: nn.Module | None = None
    """The module that it has put around the model."""

    def __init__(self, optimizer: Any, model_index: ModelIndex) -> None:
        self.optimizer, self._model_index = optimizer, model_index
        self.proof = UpdateProof(type(self.inner))
        self.wants_scan = True
        """A sample has been taken since its weights and state were last scanned."""
        self.update_is_proven = False
        self._hook_ids = -1, -1
        self._has_gradient: Tensor | None = None
        steps = {
            inspect.unwrap(kind.step) for kind in type(optimizer).__mro__ if hasattr(kind, "step")
        }
        self._steps_may_nest = len(steps - {Optimizer.step}) > 1

    @property
    def inner(self) -> Any:
        """The torch optimizer that holds the state and does the arithmetic."""
        return self.optimizer

    @property
    def has_gradient_norm(self) -> bool:
        """Whether all of a step's gradients are still there when it updates."""
        return self.shows_gradients and self.can_stop_update

    @property
    def has_gradients_by_parameter(self) -> bool:
        return self.has_gradient_norm and not self.splits_gradients

    def parts(self) -> list[Any]:
        """Every optimizer that it covers."""
        return [self.optimizer, self.inner]

    def blind_spots(self) -> list[str]:
        """A sentence for each thing that cannot be seen or stopped, with what to do."""
        return []

    def hook(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        """The listener is called until these are left, and is never compiled."""
        hooks = listener.before_update, listener.after_update
        pre, post = (torch_internals.disable_dynamo(self._outermost(hook)) for hook in hooks)
        handles = [
            self.optimizer.register_step_pre_hook(pre),
            self.optimizer.register_step_post_hook(post),
            self.optimizer.register_load_state_dict_post_hook(listener.after_load),
        ]
        self._hook_ids = handles[0].id, handles[1].id
        return handles

    def drop_update(self) -> None:
        """Have the step that is under way change nothing."""
        for parameter in self.parameters():
            parameter.grad = None  # Zeros would still move the weights, by momentum and decay.

    def abandon_step(self) -> None:
        """Call it before raising. That skips a GradScaler's cleanup of these attributes."""
        for name in ("grad_scale", "found_inf"):
            vars(self.optimizer).pop(name, None)

    def loss_scale(self) -> LossScale | None:
        return None

    def gradients(self) -> list[Tensor | None]:
        return list(map(_GRADIENT, self.parameters()))

    def gradient_names(self, places: list[int]) -> list[str]:
        parameters = self.parameters()
        return self.names_of(parameters[place] for place in places)

    def spent_gradients(self) -> list[str]:
        """The names of those that were not finite, and have been applied already."""
        return []

    def updated(self, gradients: list[Tensor | None]) -> list[Tensor]:
        """The weights that these gradients change."""
        return list(compress(self.parameters(), map(is_not, gradients, repeat(None))))

    def groups(self) -> Groups:
        return filter(_PARAMETERS, self.optimizer.param_groups)

    def try_to_prove_update(self, gradients: list[Tensor | None], largest_gradient: float) -> None:
        """Sets `update_is_proven`. If that is false, the update's results have to be scanned."""
        is_covered = self.proof.advance(self.updated(gradients), self.groups(), largest_gradient)
        self.update_is_proven = is_covered and self._is_undisturbed() and not self.wants_scan

    def expects_proof(self, gradients: list[Tensor | None]) -> bool:
        """Whether the update will be proven, if these gradients turn out to be ordinary."""
        if self.wants_scan or not self._is_undisturbed():
            return False
        return bool(
            self.proof.bounds_after(self.updated(gradients), self.groups(), ORDINARY_GRADIENT)
        )

    def parameters(self) -> list[Tensor]:
        """Those of the model, and any others that a replay gives gradients to."""
        return list(chain.from_iterable(map(_PARAMETERS, self.optimizer.param_groups)))

    def trained(self) -> list[Tensor]:
        """The weights that it updates, which may be master copies of the model's."""
        return [one for one in self.parameters() if one.requires_grad or one.grad is not None]

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """One that is not the model's is named by its place."""
        places = {
            id(one): f"param_groups[{number}]['params'][{index}]"
            for number, group in enumerate(self.optimizer.param_groups)
            for index, one in enumerate(group["params"])
        }
        own = {id(parameter): name for name, parameter in self._model_index.parameters().items()}
        return [own.get(id(one)) or places.get(id(one), "a parameter") for one in parameters]

    def state_of(self, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors in the state of these parameters, and apart from them the step counters."""
        states = self.states_of(parameters)
        values = list(chain.from_iterable(map(methodcaller("values"), states)))
        is_counter = list(map(eq, chain.from_iterable(states), repeat("step")))
        moments, counters = compress(values, map(not_, is_counter)), compress(values, is_counter)
        return _tensors_among(list(moments)), _tensors_among(list(counters))

    def states_of(self, parameters: list[Tensor]) -> list[Any]:
        # By id, because hashing a tensor runs Python.
        state = self.inner.state
        by_id = dict(zip(map(id, state), state.values(), strict=True))
        return list(map(by_id.get, map(id, parameters), repeat({})))

    def state_names(self, parameters: list[Tensor]) -> dict[int, tuple[str, Any]]:
        """For the id of each tensor in their state, its parameter's name and its key."""
        return {
            id(tensor): (name, key)
            for name, state in zip(
                self.names_of(parameters), self.states_of(parameters), strict=True
            )
            for key, value in state.items()
            for tensor in _tensors_among([value])
        }

    def has_any_gradient(self) -> bool:
        with unobserved():
            # The one that had a gradient last time usually still has, so the search is rare.
            if self._has_gradient is None or self._has_gradient.grad is None:
                parameters = self.parameters()
                present = map(is_not, map(_GRADIENT, parameters), repeat(None))
                self._has_gradient = next(compress(parameters, present), None)
        return self._has_gradient is not None

    def _is_undisturbed(self) -> bool:
        """A hook between ours could change the gradients that we have read, or the weights."""
        last_before = next(reversed(self.optimizer._optimizer_step_pre_hooks), None)
        first_after = next(iter(self.optimizer._optimizer_step_post_hooks), None)
        return (last_before, first_after) == self._hook_ids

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
    """Quantised state stands for its codes and scales."""
    if set(map(type, values)) <= {Tensor}:
        return values
    return [part for one in tensors_in(values) for part in plain_parts("", one).values()]
