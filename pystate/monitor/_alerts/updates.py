"""Finds the parameters that get gradients and still do not move."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate.kernels._backend import checksums_of
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import NOT_IN_OPTIMIZER, UPDATE_LOST, Alert
from pystate.monitor._live.levels import rate_in
from pystate.monitor._live.optimizers import WatchedOptimizer
from pystate.monitor._live.outputs import excerpt_of

# Another library's optimizer may gather what rounds away, or round at random.
_PLAINLY_ROUNDING = "torch", "transformers", "bitsandbytes"
_FEWEST_UPDATES = 2


class UnoptimizedParameters:
    """The parameters that no watched optimizer holds. Those that move have another one."""

    def __init__(self, model_index: ModelIndex, optimizers: list[WatchedOptimizer]) -> None:
        self._model_index, self._optimizers = model_index, optimizers
        self._checksums: dict[str, int] = {}
        self._settled: set[str] = set()
        self._looked_at = 0

    def look(self, step: int, *, is_last: bool = False) -> Iterator[Alert]:
        with unobserved():
            held = {id(x) for one in self._optimizers for x in one.parameters()}
            strays = {
                name: values
                for name, one in self._model_index.parameters().items()
                if id(one) not in held and one.requires_grad and name not in self._settled
                if (one.is_leaf and one.grad is not None) or (is_last and name in self._checksums)
                if has_memory(values := local(one)) and values.numel()
            }
            checksums = dict(zip(strays, checksums_of(list(strays.values())), strict=True))
        before, self._checksums = self._checksums, checksums
        updates, self._looked_at = step - self._looked_at, step
        if updates < _FEWEST_UPDATES * len(self._optimizers):
            return
        self._settled |= before.keys() & checksums.keys()
        if names := [name for name, checksum in checksums.items() if before.get(name) == checksum]:
            names.sort(key=lambda name: -strays[name].numel())
            message = (
                f"{words.subject(names)} gets gradients, but no watched optimizer holds it, and it "
                f"has not changed in {updates} steps. {words.NOT_HELD}"
            )
            yield Alert(NOT_IN_OPTIMIZER, step, names, message)


class _Loss(NamedTuple):
    share: float
    parameter: Tensor
    update: float | None
    magnitude: float


class LostUpdates:
    """For one optimizer. A weight that has been seen to move is healthy, and may converge later."""

    def __init__(self, watched: WatchedOptimizer) -> None:
        self._watched = watched
        self._excerpts: dict[int, tuple[Tensor, float]] = {}
        self._settled: set[int] = set()
        self._highest_rates: dict[int, float] = {}

    def look(self, step: int) -> Iterator[Alert]:
        watched = self._watched
        package = inspect.unwrap(type(watched.inner).step).__module__.partition(".")[0]
        if package not in _PLAINLY_ROUNDING or watched.inner is not watched.optimizer:
            return
        before, self._excerpts, lost = self._excerpts, {}, list[_Loss]()
        with unobserved():
            for number, group in enumerate(watched.groups()):
                rate = rate_in(dict(group)) or 0
                highest = self._highest_rates[number] = max(
                    rate, self._highest_rates.get(number, 0)
                )
                # Early in a warm-up and late in a decay, updates are meant to be small.
                if rate > 0 and 2 * rate >= highest:
                    halves = (x for x in group["params"] if x.dtype in words.HALF_DTYPES)
                    lost += filter(None, (self._judge(x, group, rate, before) for x in halves))
        if lost:
            lost.sort(key=lambda one: (-one.share, -one.parameter.numel()))
            names, worst = watched.names_of(one.parameter for one in lost), lost[0]
            cause = words.update_lost(worst.update, worst.magnitude, worst.parameter.dtype)
            stuck = f"{worst.share:.0%} of the sampled elements of {words.subject(names)}"
            yield Alert(UPDATE_LOST, step, names, f"{stuck} have not moved. {cause}")

    def _judge(self, parameter: Tensor, group: Any, rate: float, before: Any) -> _Loss | None:
        if id(parameter) in self._settled or parameter.grad is None:
            return None
        now, gradient = excerpt_of(local(parameter)), excerpt_of(local(parameter.grad))
        if now is None or gradient is None:
            return None
        self._excerpts[id(parameter)] = now, rate
        then, rate_then = before.get(id(parameter), (None, 0))
        if then is None or then.shape != now.shape or rate > rate_then:
            return None
        if not (used := gradient != 0).any():
            return None
        self._settled.add(id(parameter))
        share = float((now == then.to(now))[used].float().mean())
        if share < words.LOST_SHARE:
            return None
        (state,) = self._watched.states_of([parameter])
        direction = _direction_of(self._watched.inner, state, group, gradient)
        update = None if direction is None else rate * float(direction[used].abs().median())
        magnitude = float(now[used].float().abs().median())
        if update is not None and not 0 < update < words.spacing_at(magnitude, parameter.dtype):
            return None
        return _Loss(share, parameter, update, magnitude)


def _direction_of(optimizer: Any, state: Any, group: Any, gradient: Tensor) -> Tensor | None:
    """The latest update over the rate, at the glimpsed elements. None if its rule is not known."""

    def of(key: str) -> Any:
        values = excerpt_of(local(state[key])) if isinstance(state.get(key), Tensor) else None
        return None if values is None else values.float()

    if isinstance(optimizer, torch.optim.SGD):
        return gradient.float() if (momentum := of("momentum_buffer")) is None else momentum
    if not isinstance(optimizer, torch.optim.Adam) or of("exp_avg_sq") is None:
        return None
    first, second = (1 - math.pow(beta, float(state["step"])) for beta in group["betas"])
    direction: Tensor = of("exp_avg") / first / ((of("exp_avg_sq") / second).sqrt() + group["eps"])
    return direction
