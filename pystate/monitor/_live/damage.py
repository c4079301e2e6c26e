"""Which of a step's non-finite values are fatal: those in something that counts or lasts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.text import listing
from pystate.kernels import Scan
from pystate.kernels._norms import Norms
from pystate.monitor._live.step_scans import Readings, StepScans, nonfinite_count


class Damage(NamedTuple):
    target: str
    """One of buffer, loss, output, gradient, weight and optimizer state; or a variable's value."""
    name: str


class GroupScan(NamedTuple):
    """Of some tensors. Finding their names is slow, so `names` is called only when it must be."""

    nonfinite: dict[Any, Scan]
    largest: float
    """The largest finite magnitude among them all."""
    place_of_largest: int
    names: Callable[[], list[Any]]


class KnownNonFinite:
    """Remembers existing non-finite values, so that only new ones count.

    A NaN in a weight always counts. An inf that a weight held from the start never does.
    """

    def __init__(self, weights: GroupScan, buffers: GroupScan) -> None:
        self._intended = {name: one for name, one in weights.nonfinite.items() if not one.nan_count}
        self.latest_weights = weights
        self._weights, self.buffers = weights.nonfinite, buffers.nonfinite
        self._state: dict[Any, Scan] = {}

    def judge_buffers(self, now: Mapping[str, Scan], earlier: Mapping[str, Scan]) -> list[Damage]:
        """`earlier` is from the step's start. What was set between two steps was meant."""
        damage = _worsened("buffer", now, {**self.buffers, **earlier})
        self.buffers = {name: x for name, x in {**self.buffers, **now}.items() if not x.finite}
        return damage

    def judge_weights(self, now: GroupScan, *, only_new: bool) -> list[Damage]:
        """Without `only_new`, a weight counts each time, for as long as it stays damaged."""
        damage = _worsened("weight", now.nonfinite, self._weights if only_new else self._intended)
        self._weights = _updated(self._weights, now)
        return damage

    def judge_state(self, now: GroupScan) -> list[Any]:
        """The parameter's name and the key of each entry that is damaged."""
        damage = _worsened("optimizer state", now.nonfinite, self._state)
        self._state = _updated(self._state, now)
        return [name for _, name in damage]


def survey(
    tensors: Sequence[Tensor], norms: Norms, names: Callable[[], list[Any]], scans: StepScans
) -> GroupScan:
    """`scans` is an empty log, for a second look at those that are not finite."""
    largest = norms.largest
    nonfinite: dict[Any, Scan] = {}
    if places := norms.nonfinite():
        largest, own_names = largest.copy(), names()
        largest[places] = 0
        scans.add_each("closer", [(place, tensors[place]) for place in places])
        for place, found in scans.take()[0].of("closer").items():
            largest[place] = found.max_finite
            nonfinite.setdefault(own_names[place], found)
    place = int(largest.argmax()) if tensors else 0
    return GroupScan(nonfinite, float(largest[place]) if tensors else 0, place, names)


def _updated(known: dict[Any, Scan], now: GroupScan) -> dict[Any, Scan]:
    others = known.keys() - set(now.names()) if known else ()
    return {name: known[name] for name in others} | now.nonfinite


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
    if not all(found.finite for found in readings.losses()):
        damage.append(Damage("loss", ""))
    if any(found.nan_count or found.posinf_count for found in readings.of("output").values()):
        damage.append(Damage("output", ""))
    return damage


def describe_damage(damage: list[Damage]) -> str:
    names = defaultdict(list)
    for target, name in damage:
        names[target].append(name)
    # A variable that an exception has shown says little beside any other damage.
    variables = names.pop("value", None)
    if variables and not names:
        return f"the variable {variables[0]}" if variables[0] else "a result of the model"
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
