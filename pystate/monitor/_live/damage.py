"""Which of a step's non-finite values are fatal: those in something that counts or lasts."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from pystate._common.text import listing
from pystate.kernels import Scan
from pystate.monitor._live.step_scans import Readings, nonfinite_count

_DIVERGED = 100  # times the largest weight at the start


class Damage(NamedTuple):
    target: str  # "buffer", "loss", "output", "gradient", "weight" or "optimizer state"
    name: str


class Baseline:
    """What was not finite already. From the start, that is on purpose; except a NaN in a weight."""

    def __init__(self, first: Readings) -> None:
        self._intended = {
            name: one for name, one in first.of("weight").items() if not one.nan_count
        }
        self._weights = first.of("weight")
        self._first_largest = max((one.max_finite for one in self._weights.values()), default=0)
        self._buffers = first.of("buffer")
        self._state = first.of("optimizer state")

    def before_update(self, readings: Readings) -> list[Damage]:
        before = self._buffers | readings.of("earlier buffer")
        self._buffers, self._weights = readings.of("buffer"), readings.of("weight")
        return [
            *_worsened("buffer", self._buffers, before),
            *_worsened("weight", self._weights, self._intended),
        ]

    def describe_growth(self) -> str | None:
        """Of the weights, if they look like those of a run that has diverged."""
        name = max(self._weights, key=lambda name: self._weights[name].max_finite, default=None)
        largest = 0 if name is None else self._weights[name].max_finite
        if largest <= _DIVERGED * max(self._first_largest, 1):
            return None
        return (
            f"The largest weight has grown from {self._first_largest:.3g} to {largest:.3g}, in "
            f"{name}. The learning rate may be too high."
        )

    def after_update(self, readings: Readings) -> tuple[list[Damage], str | None]:
        """Also the name of the first parameter that is concerned."""
        weights = _worsened("weight", readings.of("weight"), self._weights)
        state: list[Any] = _worsened("optimizer state", readings.of("optimizer state"), self._state)
        self._state |= readings.of("optimizer state")
        names = [name for _, name in weights] + [name for _, (name, _) in state]
        damage = weights + [Damage(target, f"{key} of {name}") for target, (name, key) in state]
        return damage, names[0] if names else None


def _worsened(target: str, now: Mapping[Any, Scan], before: Mapping[Any, Scan]) -> list[Damage]:
    """Those with more non-finite values than they had."""
    return [
        Damage(target, name)
        for name, found in now.items()
        if not found.finite and _is_worse(found, before.get(name))
    ]


def spoilt_results(readings: Readings) -> list[Damage]:
    """The loss, the output and the gradients. A -inf in the output is a mask."""
    outputs = readings.of("output").values()
    return [
        *([Damage("loss", "")] * any(not found.finite for found in readings.of("loss").values())),
        *([Damage("output", "")] * any(found.nan_count + found.posinf_count for found in outputs)),
        *_worsened("gradient", readings.of("gradient"), {}),
    ]


def describe_damage(damage: list[Damage]) -> str:
    names = defaultdict(list)
    for target, name in damage:
        names[target].append(name)
    parts = []
    for target, own in names.items():
        noun = f"{target}s" if len(own) > 1 and target != "optimizer state" else target
        link = "of " if target == "gradient" else ""
        parts.append(f"the {noun} {link}{listing(own, 2)}".rstrip())
    return "; ".join(parts)


def _is_worse(now: Scan, before: Scan | None) -> bool:
    if before is None:
        return True
    if now.nan_count > before.nan_count:
        return True
    # One that held an inf and has been resized is a mask that has grown.
    resized = now.numel != before.numel and not before.finite
    return nonfinite_count(now) > nonfinite_count(before) and not resized
