"""Detects fp16 and bf16 weights whose updates are lost to rounding."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common import stall_words as words
from pystate._common.alert_kinds import UPDATE_LOST
from pystate._common.distributed import local
from pystate.kernels._unwrap import unobserved
from pystate.monitor._checks.check import Check, View, are_weights_due, limits_for_weights
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.measures import Limits
from pystate.monitor._records.options import Options
from pystate.monitor._records.outputs import excerpt_of
from pystate.monitor._stacks.optimizers import WatchedOptimizer

# Another library's optimizer may use Kahan summation or stochastic rounding.
_ROUND_TO_NEAREST_PACKAGES = "torch", "transformers", "bitsandbytes"


class _StuckWeight(NamedTuple):
    """A weight whose updates round away. `update` and `magnitude` are medians over an excerpt."""

    unchanged_fraction: float
    parameter: Tensor
    update: float | None
    magnitude: float


class LostUpdates(Check):
    """Finds the fp16 and bf16 weights whose updates are lost to rounding.

    A weight that has been seen to move is not checked again, because it may later stop by
    converging.
    """

    kinds = (UPDATE_LOST,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._excerpts: dict[int, tuple[Tensor, float]] = {}
        self._settled: set[int] = set()

    def limits(self, view: View) -> Limits:
        return limits_for_weights(view)

    def look(self, view: View) -> Iterator[Alert]:
        if not are_weights_due(view):
            return
        watched = view.watched
        package = inspect.unwrap(type(watched.inner).step).__module__.partition(".")[0]
        if package not in _ROUND_TO_NEAREST_PACKAGES or watched.inner is not watched.optimizer:
            return
        own = self._excerpts.keys() & map(id, watched.parameters())
        previous_excerpts = {key: self._excerpts.pop(key) for key in own}
        highest_rates: dict[int, float] = view.track.memories.setdefault(self, {})
        stuck: list[_StuckWeight] = []
        with unobserved():
            for group_index, group in enumerate(watched.groups()):
                rate = view.measures.rates[group_index] or 0
                highest = highest_rates[group_index] = max(rate, highest_rates.get(group_index, 0))
                # Early in a warm-up and late in a decay, updates are meant to be small.
                if rate > 0 and 2 * rate >= highest:
                    for parameter in group["params"]:
                        if parameter.dtype not in words.HALF_DTYPES:
                            continue
                        if weight := self._check_parameter(
                            watched, parameter, group, rate, previous_excerpts
                        ):
                            stuck.append(weight)
        names = watched.names_of(weight.parameter for weight in stuck) if stuck else []
        wanted = set(view.unignored(UPDATE_LOST, names))
        if stuck := [one for one, name in zip(stuck, names, strict=True) if name in wanted]:
            stuck.sort(key=lambda weight: (-weight.unchanged_fraction, -weight.parameter.numel()))
            names = watched.names_of(weight.parameter for weight in stuck)
            worst = stuck[0]
            cause = words.update_lost(worst.update, worst.magnitude, worst.parameter.dtype)
            message = (
                f"{worst.unchanged_fraction:.0%} of the sampled elements of {words.subject(names)} "
                f"have not moved. {cause}"
            )
            yield Alert(
                UPDATE_LOST,
                view.step_number,
                names,
                message,
                severity=sum(weight.parameter.numel() for weight in stuck),
            )

    def _check_parameter(
        self,
        watched: WatchedOptimizer,
        parameter: Tensor,
        group: Any,
        rate: float,
        previous_excerpts: Any,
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
        (state,) = watched.states_of([parameter])
        direction = _direction_of(watched.inner, state, group, gradient)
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
