"""Which of a step's non-finite values are fatal: those in something that counts or lasts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pystate._common.text import listing
from pystate.kernels import Scan
from pystate.monitor._live.step_scans import Readings, nonfinite_count

_DIVERGED = 100  # times the largest weight at the start


class Damage(NamedTuple):
    target: str  # "buffer", "loss", "output", "gradient", "weight" or "optimizer state"
    name: str


class Survey(NamedTuple):
    """Of some named tensors."""

    nonfinite: dict[Any, Scan]
    largest: float
    """The largest finite magnitude among them all."""
    name_of_largest: Any


class Baseline:
    """Remembers existing non-finite values, so that only new ones count.

    A NaN in a weight always counts. An inf that a weight held from the start never does.
    """

    def __init__(self, weights: Survey, buffers: Survey, state: Survey) -> None:
        self._intended = {name: one for name, one in weights.nonfinite.items() if not one.nan_count}
        self._first_largest = weights.largest
        self.latest_weights = weights
        self._weights, self._state = dict(weights.nonfinite), dict(state.nonfinite)
        self.buffers = dict(buffers.nonfinite)

    def judge_buffers(self, now: Mapping[str, Scan], earlier: Mapping[str, Scan]) -> list[Damage]:
        """`earlier` is from the step's start. What was set between two steps was meant."""
        damage = _worsened("buffer", now, {**self.buffers, **earlier})
        self.buffers = {
            name: one for name, one in {**self.buffers, **now}.items() if not one.finite
        }
        return damage

    def judge_weights(self, names: Iterable[str], now: Survey, *, only_new: bool) -> list[Damage]:
        """Without `only_new`, a weight counts each time, for as long as it stays damaged."""
        damage = _worsened("weight", now.nonfinite, self._weights if only_new else self._intended)
        self._weights = _updated(self._weights, names, now)
        return damage

    def judge_state(self, names: Iterable[Any], now: Survey) -> list[Any]:
        """The parameter's name and the key of each entry that is damaged."""
        damage = _worsened("optimizer state", now.nonfinite, self._state)
        self._state = _updated(self._state, names, now)
        return [name for _, name in damage]

    def describe_growth(self) -> str | None:
        """Of the weights, if they look like those of a run that has diverged."""
        _, largest, name = self.latest_weights
        if largest <= _DIVERGED * max(self._first_largest, 1):
            return None
        return (
            f"The largest weight has grown from {self._first_largest:.3g} to {largest:.3g}, in "
            f"{name}. The learning rate may be too high."
        )


def _updated(known: dict[Any, Scan], names: Iterable[Any], now: Survey) -> dict[Any, Scan]:
    return {name: known[name] for name in known.keys() - set(names)} | now.nonfinite


def _worsened(target: str, now: Mapping[Any, Scan], before: Mapping[Any, Scan]) -> list[Damage]:
    """Those with more non-finite values than they had."""
    return [
        Damage(target, name)
        for name, found in now.items()
        if not found.finite and _is_worse(found, before.get(name))
    ]


def damaged_results(readings: Readings) -> list[Damage]:
    """The loss and the output. A -inf in the output is a mask."""
    damage = []
    if not all(found.finite for found in readings.of("loss").values()):
        damage.append(Damage("loss", ""))
    if any(found.nan_count or found.posinf_count for found in readings.of("output").values()):
        damage.append(Damage("output", ""))
    return damage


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
