"""Proves that an update leaves the weights and the optimizer's state finite, without reading them.

A scan measures upper bounds on their magnitudes, and the update's own formula then carries the
bounds from step to step. Small gradients alone would prove nothing: AdamW with a learning rate of
10 and a weight decay of 0.5 overflows on gradients of zero.
"""

import math
from collections.abc import Mapping
from itertools import chain, repeat
from numbers import Real
from operator import attrgetter, is_, is_not, le
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from pystate._common.distributed import is_dtensor
from pystate.monitor._stacks.optimizers import Groups, WatchedOptimizer

# Every result and intermediate must stay below this, which is well inside fp32 and bf16.
_LIMIT = 1e36
# Each step widens the bounds by this factor, which covers the rounding of one step in bf16.
_SLACK = 1.02
# Below this, eps would no longer outweigh a second moment that has underflowed.
_SMALLEST_EPS = 1e-16
_WIDE_DTYPES = {torch.float32, torch.bfloat16, torch.float64}
_DTYPE, _GRADIENT = attrgetter("dtype"), attrgetter("grad")
_MAX_HORIZON = 128  # This many updates are proven at once.
_ROOM = 64  # They may have gradients this many times as large as the latest.
# fmt: off
_SETTINGS = (
    "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "decoupled_weight_decay",
    "capturable", "differentiable",
)
# fmt: on


class Bounds(NamedTuple):
    """Upper bounds on the magnitude of any weight, and of any value in the optimizer's state."""

    weight: float
    state: float
    ratio: float | None = None
    """A bound on Adam's |m| / (sqrt(v) + eps), or None if only `state` is known."""


class _Promise(NamedTuple):
    """The bounds after each of the next updates, as long as these stay within its terms."""

    start: Bounds
    settings: Any
    rates: list[float]
    gradient: float
    bounds: list[Bounds]


class UpdateProof:
    """Carries the bounds of one optimizer forward. It supports torch's own Adam, AdamW and SGD.

    It proves many updates at once, for a higher rate and gradient than it has seen. If other code
    writes to the weights or the state, only the next scan notices.
    """

    def __init__(self, watched: WatchedOptimizer) -> None:
        self._watched = watched
        self._promise: _Promise | None = None
        self._horizon = _MAX_HORIZON
        self.forget()

    def forget(self) -> None:
        """Drop the bounds, so that nothing is proven until `restart`."""
        self._scanned: Bounds | None = None
        self._updates = 0  # This counts the updates since the promise's start.
        self._checked: set[int] = set()
        self._unchecked: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._sizes: list[int] = []

    def restart(self, bounds: Bounds, weights: list[Tensor], state: list[Tensor]) -> None:
        """Take over the bounds that a scan has measured just after an update.

        A negative second moment would have made its weight NaN. So a parameter is covered only
        once it has been seen finite after an update of its own.
        """
        watched = self._watched
        if not (
            type(watched.inner) in (SGD, Adam, AdamW)
            and weights
            and _are_plain_and_wide(weights + state)
        ):
            return self.forget()
        known = self._checked.union(map(id, watched.updated(watched.gradients())))
        self._checked, self._weights = known.intersection(map(id, weights)), weights
        self._sizes = [len(group["params"]) for group in watched.groups()]
        members = chain.from_iterable(group["params"] for group in watched.groups())
        self._unchecked = [weight for weight in members if id(weight) not in self._checked]
        self._scanned, self._updates = bounds, 0
        start = self._promise and self._promise.start
        if not (
            start
            and start.ratio is None
            and bounds.weight <= start.weight
            and bounds.state <= start.state
        ):
            self._promise = None

    def advance(self, rates: list[Any], largest_gradient: float) -> bool:
        """Move the bounds past the coming update, and return whether they prove it finite.

        Call this once before each update, under `unobserved`. After it returns False, there is no
        proof until `restart`.
        """
        if self._scanned is None:
            return False
        groups = self._watched.groups()
        sizes = []
        settings: list[Any] = []
        for group in groups:
            sizes.append(len(group["params"]))
            settings += map(group.get, _SETTINGS)
        promise = self._promise
        is_proven = (
            sizes == self._sizes
            and self._weights[0].dtype in _WIDE_DTYPES  # One is enough to show a cast.
            and not any(map(is_not, map(_GRADIENT, self._unchecked), repeat(None)))
            and (
                (
                    promise is not None
                    and self._updates < len(promise.bounds)
                    and largest_gradient <= promise.gradient
                    and promise.settings is not None
                    and all(map(is_, settings, promise.settings))
                    and all(map(le, rates, promise.rates))
                    and min(rates) >= 0
                )
                or self._renew(groups, settings, rates, largest_gradient)
            )
        )
        self._updates += 1
        self._scanned = self._scanned if is_proven else None
        return is_proven and self._watched.is_undisturbed()

    def _renew(
        self, groups: Groups, settings: list[Any], rates: list[Any], gradient: float
    ) -> bool:
        """Make a new promise with room to spare, or failing that one for this update alone."""
        assert self._scanned is not None
        now = roomy = self._scanned
        if self._promise is not None and self._updates:
            now = roomy = self._promise.bounds[self._updates - 1]
            # A schedule may change a setting in every step.
            self._horizon = min(_MAX_HORIZON, 2 * self._updates - 1)
        else:
            roomy = Bounds(_ROOM * now.weight, _ROOM**2 * now.state)
        if not all(isinstance(rate, float) for rate in rates):
            return False
        rule = after_sgd if type(self._watched.inner) is SGD else after_adam
        # A tensor or a list could change without our seeing it.
        parts = chain(settings, *(value for value in settings if type(value) is tuple))
        is_fixed = not any(isinstance(part, (Tensor, list)) for part in parts)
        for start, terms, highest, horizon in (
            (
                roomy,
                [2 * rate for rate in rates],
                _ROOM * gradient,
                self._horizon if is_fixed else 1,
            ),
            (now, rates, gradient, 1),
        ):
            with_rates = [{**group, "lr": rate} for group, rate in zip(groups, terms, strict=True)]
            bounds = [start]
            while len(bounds) <= horizon:
                per_group = [rule(bounds[-1], group, highest) for group in with_rates]
                if None in per_group:
                    break
                bounds.append(Bounds._make(map(max, zip(*filter(None, per_group), strict=True))))
            if len(bounds) > 1:
                self._promise = _Promise(
                    start, settings if is_fixed else None, terms, highest, bounds[1:]
                )
                self._updates = 0
                return True
        return False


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
