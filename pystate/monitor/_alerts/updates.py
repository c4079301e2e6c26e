"""Detects parameters that get gradients but do not change."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate.kernels._backend import checksums_of
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import NOT_IN_OPTIMIZER, UPDATE_LOST, Alert
from pystate.monitor._live.levels import rate_in
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.outputs import excerpt_of

# Another library's optimizer may use Kahan summation or stochastic rounding.
_ROUND_TO_NEAREST_PACKAGES = "torch", "transformers", "bitsandbytes"
_MIN_UPDATES = 2


class UnoptimizedParameters:
    """Finds parameters that get gradients but belong to no watched optimizer.

    A parameter that changes between two checks has some other optimizer, and is not reported.
    """

    def __init__(self, model_index: ModelIndex, optimizers: list[WatchedOptimizer]) -> None:
        self._model_index, self._optimizers = model_index, optimizers
        self._checksums: dict[str, int] = {}
        self._settled: set[str] = set()
        self._checked_at = 0

    def check(self, step: int, *, is_last: bool = False) -> Iterator[Alert]:
        with unobserved():
            optimized_ids = {
                id(parameter) for watched in self._optimizers for parameter in watched.parameters()
            }
            candidates = {
                name: values
                for name, parameter in self._model_index.parameters().items()
                if id(parameter) not in optimized_ids
                and parameter.requires_grad
                and name not in self._settled
                if (parameter.is_leaf and parameter.grad is not None)
                or (is_last and name in self._checksums)
                if has_storage(values := local(parameter)) and values.numel()
            }
            checksums = dict(zip(candidates, checksums_of(list(candidates.values())), strict=True))
        previous, self._checksums = self._checksums, checksums
        updates = step - self._checked_at
        self._checked_at = step
        if updates < _MIN_UPDATES * len(self._optimizers):
            return
        self._settled |= previous.keys() & checksums.keys()
        if names := [
            name for name, checksum in checksums.items() if previous.get(name) == checksum
        ]:
            names.sort(key=lambda name: -candidates[name].numel())
            message = (
                f"{words.subject(names)} gets gradients, but no watched optimizer holds it, and it "
                f"has not changed in {updates} steps. {words.NOT_HELD}"
            )
            yield Alert(NOT_IN_OPTIMIZER, step, names, message)


class _StuckWeight(NamedTuple):
    """A weight whose updates round away. `update` and `magnitude` are medians over an excerpt."""

    unchanged_fraction: float
    parameter: Tensor
    update: float | None
    magnitude: float


class LostUpdates:
    """Finds the fp16 and bf16 weights of one optimizer whose updates are lost to rounding.

    A weight that has been seen to move is not checked again, because it may later stop by
    converging.
    """

    def __init__(self, watched: WatchedOptimizer) -> None:
        self._watched = watched
        self._excerpts: dict[int, tuple[Tensor, float]] = {}
        self._settled: set[int] = set()
        self._highest_rates: dict[int, float] = {}

    def check(self, step: int) -> Iterator[Alert]:
        watched = self._watched
        package = inspect.unwrap(type(watched.inner).step).__module__.partition(".")[0]
        if package not in _ROUND_TO_NEAREST_PACKAGES or watched.inner is not watched.optimizer:
            return
        previous_excerpts, self._excerpts = self._excerpts, {}
        stuck: list[_StuckWeight] = []
        with unobserved():
            for group_index, group in enumerate(watched.groups()):
                rate = rate_in(group) or 0
                highest = max(rate, self._highest_rates.get(group_index, 0))
                self._highest_rates[group_index] = highest
                # Early in a warm-up and late in a decay, updates are meant to be small.
                if rate > 0 and 2 * rate >= highest:
                    for parameter in group["params"]:
                        if parameter.dtype not in words.HALF_DTYPES:
                            continue
                        if weight := self._check_parameter(
                            parameter, group, rate, previous_excerpts
                        ):
                            stuck.append(weight)
        if stuck:
            stuck.sort(key=lambda weight: (-weight.unchanged_fraction, -weight.parameter.numel()))
            names = watched.names_of(weight.parameter for weight in stuck)
            worst = stuck[0]
            cause = words.update_lost(worst.update, worst.magnitude, worst.parameter.dtype)
            message = (
                f"{worst.unchanged_fraction:.0%} of the sampled elements of {words.subject(names)} "
                f"have not moved. {cause}"
            )
            yield Alert(UPDATE_LOST, step, names, message)

    def _check_parameter(
        self, parameter: Tensor, group: Any, rate: float, previous_excerpts: Any
    ) -> _StuckWeight | None:
        """Compare an excerpt of the weight with the excerpt from the previous check."""
        if id(parameter) in self._settled or parameter.grad is None:
            return None
        current, gradient = excerpt_of(local(parameter)), excerpt_of(local(parameter.grad))
        if current is None or gradient is None:
            return None
        self._excerpts[id(parameter)] = current, rate
        previous, previous_rate = previous_excerpts.get(id(parameter), (None, 0))
        if previous is None or previous.shape != current.shape or rate > previous_rate:
            return None
        has_gradient = gradient != 0
        if not has_gradient.any():
            return None
        self._settled.add(id(parameter))
        unchanged_fraction = float((current == previous.to(current))[has_gradient].float().mean())
        if unchanged_fraction < words.LOST_SHARE:
            return None
        (state,) = self._watched.states_of([parameter])
        direction = _direction_of(self._watched.inner, state, group, gradient)
        update = None if direction is None else rate * float(direction[has_gradient].abs().median())
        magnitude = float(current[has_gradient].float().abs().median())
        if update is not None and not 0 < update < words.spacing_at(magnitude, parameter.dtype):
            return None
        return _StuckWeight(unchanged_fraction, parameter, update, magnitude)


def _direction_of(optimizer: Any, state: Any, group: Any, gradient: Tensor) -> Tensor | None:
    """Return the latest update of the excerpt's elements, divided by the learning rate.

    The result is None unless the optimizer is SGD or Adam.
    """

    def state_excerpt(key: str) -> Any:
        values = excerpt_of(local(state[key])) if isinstance(state.get(key), Tensor) else None
        return None if values is None else values.float()

    if isinstance(optimizer, torch.optim.SGD):
        momentum = state_excerpt("momentum_buffer")
        return gradient.float() if momentum is None else momentum
    if not isinstance(optimizer, torch.optim.Adam):
        return None
    if (exp_avg_sq := state_excerpt("exp_avg_sq")) is None:
        return None
    correction1, correction2 = (1 - math.pow(beta, float(state["step"])) for beta in group["betas"])
    denominator = (exp_avg_sq / correction2).sqrt() + group["eps"]
    direction: Tensor = state_excerpt("exp_avg") / correction1 / denominator
    return direction
