"""Describes an optimizer: where its tensors are, when it steps, and how to skip an update.

The base class covers torch's own optimizers. The adapters in `_stacks` override what differs for
others.
"""

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import chain, compress, repeat
from operator import attrgetter, eq, is_not, itemgetter, methodcaller, not_
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from pystate._common.model_index import ModelIndex
from pystate._common.nested import tensors_in
from pystate._common.subclasses import plain_parts
from pystate._instrument.intercept import never_inlined
from pystate.kernels._backend import norms_of
from pystate.kernels._unwrap import unobserved

Groups = Iterable[Mapping[str, Any]]

_PARAMETERS, _GRADIENT = itemgetter("params"), attrgetter("grad")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class StepListener(Protocol):
    """The callbacks that a watched optimizer makes."""

    def before_update(self, watched: "WatchedOptimizer", args: Any, kwargs: Any) -> Any: ...
    def after_update(self, watched: "WatchedOptimizer", args: Any, kwargs: Any) -> None: ...
    def after_load(self, loaded: Any, *_: object) -> None: ...
    def before_own_backward(self, loss: Tensor) -> None: ...


class LossScale(NamedTuple):
    """The scale of an optimizer that scales the loss itself, and skips a step that overflows."""

    value: float
    is_lowest: bool


class WatchedOptimizer:
    """An adapter through which the watch reads, hooks and stops one optimizer."""

    splits_state = False
    """Whether each rank updates only its shard, so that no other rank sees a fault there."""
    splits_gradients = False
    """Whether the gradients are flat partitions, with different ones on each rank."""
    sees_loss = False
    """Whether the optimizer runs backward itself, and reports each loss to the listener."""
    scales_loss = False
    """Whether `loss_scale` may return one."""
    can_stop_update = shows_gradients = shows_state = True
    replay_obstacle: str | None = None
    """Why a faulty step cannot be replayed, or None if it can."""
    wrapper: nn.Module | None = None
    """The module that the optimizer's library has wrapped around the model."""

    def __init__(self, optimizer: Any, model_index: ModelIndex) -> None:
        self.optimizer = optimizer
        self._model_index = model_index
        self._dropped_gradients: list[tuple[Tensor, Tensor]] = []
        self._hook_ids = -1, -1
        self._last_with_gradient: Tensor | None = None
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
        """Whether all of a step's gradients are still available at the update."""
        return self.shows_gradients and self.can_stop_update

    @property
    def has_gradients_by_parameter(self) -> bool:
        return self.has_gradient_norm and not self.splits_gradients

    def parts(self) -> list[Any]:
        """Every optimizer object that this adapter covers."""
        return [self.optimizer, self.inner]

    def blind_spots(self) -> list[str]:
        """A sentence for each thing that cannot be seen or stopped, with what to do."""
        return []

    def hook(self, listener: StepListener) -> list[AbstractContextManager[Any]]:
        """Register the listener, never compiled. Exiting the returned contexts removes it."""
        pre, post = map(self._outermost, (listener.before_update, listener.after_update))
        handles = [
            self.optimizer.register_step_pre_hook(pre),
            self.optimizer.register_step_post_hook(post),
            self.optimizer.register_load_state_dict_post_hook(listener.after_load),
        ]
        self._hook_ids = handles[0].id, handles[1].id
        return handles

    def hook_before_update(self, function: Callable[[], None]) -> None:
        """Have `function` called before each update, for as long as the optimizer lives."""
        self.optimizer.register_step_pre_hook(self._outermost(lambda *_: function()))

    def drop_update(self) -> None:
        """Make the update that is under way change nothing."""
        for parameter in self.parameters():
            if parameter.grad is not None:
                self._dropped_gradients.append((parameter, parameter.grad))
            parameter.grad = None  # Zeros would still move the weights, by momentum and decay.

    def return_gradients(self) -> None:
        """After a dropped update, give each parameter its own gradient tensor back, cleared.

        A CUDA graph writes to those very tensors in every step, and sets no `grad`.
        """
        with unobserved():
            while self._dropped_gradients:
                parameter, gradient = self._dropped_gradients.pop()
                gradient.detach().zero_()
                parameter.grad = gradient

    def abandon_step(self) -> None:
        """Remove GradScaler's attributes before raising, which would skip its own cleanup."""
        for name in ("grad_scale", "found_inf"):
            vars(self.optimizer).pop(name, None)

    def loss_scale(self) -> LossScale | None:
        """The optimizer's own loss scale, or None if it does not scale the loss."""
        return None

    def gradients(self) -> list[Tensor | None]:
        groups = map(_PARAMETERS, self.optimizer.param_groups)
        return list(map(_GRADIENT, chain.from_iterable(groups)))

    def gradient_names(self, places: list[int]) -> list[str]:
        """The names of the gradients at these indices of `gradients()`."""
        parameters = self.parameters()
        return self.names_of(parameters[index] for index in places)

    def has_applied_nonfinite_gradients(self) -> bool:
        return False

    def applied_nonfinite_gradients(self) -> list[str]:
        """The names of the non-finite gradients that have already been applied."""
        return []

    def updated(self, gradients: list[Tensor | None]) -> list[Tensor]:
        """The weights that these gradients change."""
        return list(compress(self.parameters(), map(is_not, gradients, repeat(None))))

    def groups(self) -> Groups:
        """The parameter groups that are not empty."""
        return list(filter(_PARAMETERS, self.optimizer.param_groups))

    def parameters(self) -> list[Tensor]:
        """The parameters that a replay gives gradients to, whether or not they are the model's."""
        return list(chain.from_iterable(map(_PARAMETERS, self.optimizer.param_groups)))

    def trained(self) -> list[Tensor]:
        """The weights that the optimizer updates, which may be master copies of the model's."""
        return [
            param for param in self.parameters() if param.requires_grad or param.grad is not None
        ]

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """The parameters' names. One outside the model is named by its place in `param_groups`."""
        in_groups = {
            id(param): f"param_groups[{number}]['params'][{index}]"
            for number, group in enumerate(self.optimizer.param_groups)
            for index, param in enumerate(group["params"])
        }
        in_model = {
            id(parameter): name for name, parameter in self._model_index.parameters().items()
        }
        return [
            in_model.get(id(param)) or in_groups.get(id(param), "a parameter")
            for param in parameters
        ]

    def state_of(self, parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """These parameters' state tensors, as two lists: the moments and the step counters."""
        states = self.states_of(parameters)
        values = list(chain.from_iterable(map(methodcaller("values"), states)))
        is_counter = list(map(eq, chain.from_iterable(states), repeat("step")))
        moments, counters = compress(values, map(not_, is_counter)), compress(values, is_counter)
        return _tensors_among(list(moments)), _tensors_among(list(counters))

    def states_of(self, parameters: list[Tensor]) -> list[Any]:
        """The state dict of each parameter, which is empty if the parameter has no state."""
        # The lookup is by id, because hashing a tensor runs Python code.
        state = self.inner.state
        by_id = dict(zip(map(id, state), state.values(), strict=True))
        return list(map(by_id.get, map(id, parameters), repeat({})))

    def state_names(self, parameters: list[Tensor]) -> dict[int, tuple[str, Any]]:
        """Map the id of each state tensor to its parameter's name and its key in the state."""
        return {
            id(tensor): (name, key)
            for name, state in zip(
                self.names_of(parameters), self.states_of(parameters), strict=True
            )
            for key, value in state.items()
            for tensor in _tensors_among([value])
        }

    def steps_made(self) -> int:
        """How many updates its state has counted, also in earlier runs. SGD counts none."""
        holders = (*self.states_of(self.trained()), *self.groups()) if self.shows_state else ()
        counts = [holder.get("step") for holder in holders if isinstance(holder, Mapping)]
        with unobserved():
            tensors = (one.float() for one in counts if type(one) is Tensor and one.numel() == 1)
            in_tensors = norms_of(tuple(tensors)).overall_largest
        numbers: list[Any] = [one for one in (in_tensors, *counts) if type(one) in (int, float)]
        return int(max(filter(math.isfinite, numbers), default=0))

    def is_stepping(self) -> bool:
        return self._step_depth() > 0

    def has_any_gradient(self) -> bool:
        with unobserved():
            # The parameter that had a gradient last time usually still has one, so searches are
            # rare.
            if self._last_with_gradient is None or self._last_with_gradient.grad is None:
                parameters = self.parameters()
                present = map(is_not, map(_GRADIENT, parameters), repeat(None))
                self._last_with_gradient = next(compress(parameters, present), None)
        return self._last_with_gradient is not None

    def is_undisturbed(self) -> bool:
        """Whether no other hook runs between our pre-hook and our post-hook.

        Such a hook could change the weights, or the gradients that have been read.
        """
        last_before = next(reversed(self.optimizer._optimizer_step_pre_hooks), None)
        first_after = next(iter(self.optimizer._optimizer_step_post_hooks), None)
        return (last_before, first_after) == self._hook_ids

    def _outermost(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a hook to run once per step. A subclass's `super().step()` fires the hooks again."""

        @never_inlined
        def outermost(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if optimizer is not self.optimizer or (self._steps_may_nest and self._step_depth() > 1):
                return None
            return hook(self, args, kwargs)

        return outermost

    def _step_depth(self) -> int:
        """Count the nested `step` calls on the stack. An exception would leave a counter wrong."""
        return sum(
            frame.f_code.co_name == _STEP_WRAPPER.co_name
            and frame.f_code.co_filename == _STEP_WRAPPER.co_filename
            and frame.f_locals.get("self") is self.optimizer
            for frame, _ in traceback.walk_stack(sys._getframe())
        )


def _tensors_among(values: list[Any]) -> list[Tensor]:
    """The tensors in `values`, with a quantised tensor replaced by its codes and scales."""
    if set(map(type, values)) <= {Tensor}:
        return values
    return [part for tensor in tensors_in(values) for part in plain_parts("", tensor).values()]
