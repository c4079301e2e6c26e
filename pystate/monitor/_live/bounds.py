"""Proves that an update leaves the weights and the optimizer's state finite, without reading them.

Upper bounds on their magnitudes are measured by a scan, and then carried from step to step with
the update's own formula. Small gradients alone would prove nothing: AdamW with a rate of 10 and a
decay of 0.5 overflows on gradients of zero.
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
# This covers the rounding of one step in bf16.
_SLACK = 1.02
# Below this, eps would no longer outweigh a second moment that has underflowed.
_SMALLEST_EPS = 1e-16
_WIDE_DTYPES = {torch.float32, torch.bfloat16, torch.float64}
_DTYPE = attrgetter("dtype")
ORDINARY_GRADIENT = 1e9
"""Ranks agree on the proof before they have read their gradients, by assuming at most this."""
Groups = Iterable[Mapping[str, Any]]


class Bounds(NamedTuple):
    weight: float
    state: float
    ratio: float | None = None
    """Of Adam's |m| / (sqrt(v) + eps). None if only `state` is known."""


class UpdateProof:
    """For torch's own Adam, AdamW and SGD. Writes from outside wait for the next scan."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._bounds: Bounds | None = None
        self._checked: dict[int, Tensor] = {}

    def forget(self) -> None:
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
        self._checked = {id(one): one for one in weights if id(one) in known}
        self._bounds = bounds

    def advance(self, updated: Sequence[Tensor], groups: Groups, largest_gradient: float) -> bool:
        """Call it once before each update. After a False, there is no proof until `restart`."""
        self._bounds = self.bounds_after(updated, groups, largest_gradient)
        return self._bounds is not None

    def bounds_after(
        self, updated: Sequence[Tensor], groups: Groups, largest_gradient: float
    ) -> Bounds | None:
        """None if the coming update cannot be proven."""
        if self._bounds is None or not all(map(self._checked.__contains__, map(id, updated))):
            return None
        # One parameter is enough to show that the model has been cast since the scan.
        if updated and updated[0].dtype not in _WIDE_DTYPES:
            return None
        after, rule = [], after_sgd if self._kind is SGD else after_adam
        for group in groups:
            if (own := rule(self._bounds, group, largest_gradient)) is None:
                return None
            after.append(own)
        return Bounds(*map(max, zip(*after, strict=True))) if after else self._bounds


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
    # The capturable form divides by the rate, which may be 0.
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
    # least sqrt(1 - beta2) * |g|. Each term of m is divided by the one that suits it.
    ratio = bounds.state / eps if bounds.ratio is None else bounds.ratio
    ratio = max(ratio, beta1 / math.sqrt(beta2) * ratio + (1 - beta1) / math.sqrt(1 - beta2))
    step_size = rate / (1 - beta1)  # The correction of the bias is largest in the first step.
    state = max(bounds.state, gradient, gradient * gradient)
    products = step_size, step_size * state, rate * decay
    return _rounded_up(bounds, weight + step_size * ratio, state, ratio, *products)


def _rounded_up(
    before: Bounds, weight: float, state: float, ratio: float, *others: float
) -> Bounds | None:
    if not all(x <= _LIMIT for x in (weight, state, ratio, *others)):  # A NaN fails this too.
        return None
    # A parameter without a gradient keeps what it had.
    return Bounds(weight * _SLACK, max(state, before.state) * _SLACK, ratio * _SLACK)


def _settings(group: Mapping[Any, Any], *keys: Any) -> list[float] | None:
    values: list[Any] = [group.get(key) for key in keys]
    if not all(isinstance(x, (Real, Tensor)) for x in values):
        return None
    # Reading a setting that lies on a GPU would wait for it.
    if group.get("differentiable") or any(isinstance(x, Tensor) and not x.is_cpu for x in values):
        return None
    numbers = list(map(float, values))
    return numbers if all(0 <= x <= _LIMIT for x in numbers) else None


def _computes_as_a_parameter(kind: Any) -> bool:
    methods = "__torch_function__", "__torch_dispatch__"
    return all(getattr(kind, name) is getattr(nn.Parameter, name) for name in methods)


def _are_plain_and_wide(tensors: list[Tensor]) -> bool:
    one_of_each_class = dict(zip(map(type, tensors), tensors, strict=True))
    plain = all(
        is_dtensor(one) or kind is Tensor or _computes_as_a_parameter(kind)
        for kind, one in one_of_each_class.items()
    )
    return plain and set(map(_DTYPE, tensors)) <= _WIDE_DTYPES
