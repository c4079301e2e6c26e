"""Proves that an update leaves the weights and the optimizer's state finite, without reading them.

A scan measures upper bounds on their magnitudes, and the update's own formula then carries the
bounds from step to step. Small gradients alone would prove nothing: AdamW with a learning rate of
10 and a weight decay of 0.5 overflows on gradients of zero.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from pystate._common.distributed import is_dtensor

# Every result and intermediate must stay below this, which is well inside fp32 and bf16.
_LIMIT = 1e36
# Each step widens the bounds by this factor, which covers the rounding of one step in bf16.
_SLACK = 1.02
# Below this, eps would no longer outweigh a second moment that has underflowed.
_SMALLEST_EPS = 1e-16
_WIDE_DTYPES = {torch.float32, torch.bfloat16, torch.float64}
_DTYPE = attrgetter("dtype")
ORDINARY_GRADIENT = 1e9
"""The largest gradient that ranks assume, to agree on the proof before reading their gradients."""
Groups = Iterable[Mapping[str, Any]]


class Bounds(NamedTuple):
    """Upper bounds on the magnitude of any weight, and of any value in the optimizer's state."""

    weight: float
    state: float
    ratio: float | None = None
    """A bound on Adam's |m| / (sqrt(v) + eps), or None if only `state` is known."""


class UpdateProof:
    """Carries the bounds of one optimizer forward. It supports torch's own Adam, AdamW and SGD.

    If other code writes to the weights or the state, only the next scan notices.
    """

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._bounds: Bounds | None = None
        self._checked: dict[int, Tensor] = {}  # The parameters that the bounds cover, by id.

    def forget(self) -> None:
        """Drop the bounds, so that nothing is proven until `restart`."""
        self._bounds, self._checked = None, {}

    def restart(
        self, bounds: Bounds, weights: list[Tensor], state: list[Tensor], updated: list[Tensor]
    ) -> None:
        """Take over the bounds that a scan has measured just after an update.

        A negative second moment would have made its weight NaN. So a parameter is covered only
        once it has been seen finite after an update of its own.
        """
        if not (self._kind in (SGD, Adam, AdamW) and _are_plain_and_wide(weights + state)):
            return self.forget()
        known = self._checked.keys() | map(id, updated)
        self._checked = {id(weight): weight for weight in weights if id(weight) in known}
        self._bounds = bounds

    def advance(self, updated: Sequence[Tensor], groups: Groups, largest_gradient: float) -> bool:
        """Move the bounds past the coming update, and return whether they prove it finite.

        Call this once before each update. After it returns False, there is no proof until
        `restart`.
        """
        self._bounds = self.bounds_after(updated, groups, largest_gradient)
        return self._bounds is not None

    def bounds_after(
        self, updated: Sequence[Tensor], groups: Groups, largest_gradient: float
    ) -> Bounds | None:
        """The bounds after the coming update, or None if the update cannot be proven finite."""
        if self._bounds is None or not all(map(self._checked.__contains__, map(id, updated))):
            return None
        # One parameter is enough to show that the model has been cast since the scan.
        if updated and updated[0].dtype not in _WIDE_DTYPES:
            return None
        rule = after_sgd if self._kind is SGD else after_adam
        per_group = []
        for group in groups:
            if (group_bounds := rule(self._bounds, group, largest_gradient)) is None:
                return None
            per_group.append(group_bounds)
        return Bounds(*map(max, zip(*per_group, strict=True))) if per_group else self._bounds


def after_sgd(bounds: Bounds, group: Mapping[str, Any], gradient: float) -> Bounds | None:
    """The bounds after one update of a parameter group, or None if they prove nothing."""
    settings = _settings(group, "lr", "weight_decay", "momentum", "dampening")
    if settings is None:
        return None
    rate, decay, momentum, dampening = settings
    gradient += decay * bounds.weight
    state = momentum * bounds.state + max(1, abs(1 - dampening)) * gradient
    change = gradient + momentum * state if group.get("nesterov") else state
    return _rounded_up(bounds, bounds.weight + rate * change, state, 0, change)


def after_adam(bounds: Bounds, group: Mapping[str, Any], gradient: float) -> Bounds | None:
    """The bounds after one update of a parameter group, or None if they prove nothing."""
    betas = dict(enumerate(group.get("betas") or ()))
    settings = _settings({**group, **betas}, "lr", "weight_decay", "eps", 0, 1)
    # The capturable implementation divides by the learning rate, which may be 0.
    if settings is None or group.get("capturable"):
        return None
    rate, decay, eps, beta1, beta2 = settings
    if not (beta1 < 1 and 0 < beta2 < 1 and eps >= _SMALLEST_EPS):
        return None
    weight = bounds.weight
    if group.get("decoupled_weight_decay"):
        weight *= max(1, abs(1 - rate * decay))
    else:
        gradient += decay * weight
    # The new m is beta1 * m + (1 - beta1) * g. The new sqrt(v) is at least sqrt(beta2 * v), and at
    # least sqrt(1 - beta2) * |g|. Divide the first term of m by the first of these lower bounds,
    # and the second term by the second.
    ratio = bounds.state / eps if bounds.ratio is None else bounds.ratio
    ratio = max(ratio, beta1 / math.sqrt(beta2) * ratio + (1 - beta1) / math.sqrt(1 - beta2))
    step_size = rate / (1 - beta1)  # The bias correction is largest in the first step.
    state = max(bounds.state, gradient, gradient * gradient)
    products = step_size, step_size * state, rate * decay
    return _rounded_up(bounds, weight + step_size * ratio, state, ratio, *products)


def _rounded_up(
    before: Bounds, weight: float, state: float, ratio: float, *others: float
) -> Bounds | None:
    """The new bounds with slack for rounding, or None if any value is over the limit."""
    if not all(x <= _LIMIT for x in (weight, state, ratio, *others)):  # A NaN fails this too.
        return None
    # A parameter without a gradient keeps its state, so the state's bound must not shrink.
    return Bounds(weight * _SLACK, max(state, before.state) * _SLACK, ratio * _SLACK)


def _settings(group: Mapping[Any, Any], *keys: Any) -> list[float] | None:
    """A parameter group's hyperparameters as floats, or None if the proof cannot use them."""
    values: list[Any] = [group.get(key) for key in keys]
    if not all(isinstance(value, (Real, Tensor)) for value in values):
        return None
    # Reading a hyperparameter from a GPU would synchronize with the device.
    if group.get("differentiable") or any(
        isinstance(value, Tensor) and not value.is_cpu for value in values
    ):
        return None
    numbers = list(map(float, values))
    return numbers if all(0 <= value <= _LIMIT for value in numbers) else None


def _computes_as_a_parameter(kind: Any) -> bool:
    """Whether a tensor class leaves torch's operations unchanged, as nn.Parameter does."""
    methods = "__torch_function__", "__torch_dispatch__"
    return all(getattr(kind, name) is getattr(nn.Parameter, name) for name in methods)


def _are_plain_and_wide(tensors: list[Tensor]) -> bool:
    """Whether the tensors all use torch's own arithmetic, in fp32, bf16 or fp64."""
    one_of_each_class = dict(zip(map(type, tensors), tensors, strict=True))
    plain = all(
        is_dtensor(tensor) or kind is Tensor or _computes_as_a_parameter(kind)
        for kind, tensor in one_of_each_class.items()
    )
    return plain and set(map(_DTYPE, tensors)) <= _WIDE_DTYPES
