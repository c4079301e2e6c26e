"""Decides which of a step's non-finite values are fatal.

Those are the ones in a result or a gradient, and new ones in a weight, buffer or optimizer state.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.text import listing
from pystate.kernels import Scan
from pystate.kernels._norms import Norms
from pystate.monitor._live.step_scans import Readings, StepScans, nonfinite_count


class Damage(NamedTuple):
    """One place that holds a fatal non-finite value."""

    target: str
    """One of buffer, loss, output, gradient, weight, optimizer state and value (a variable)."""
    name: str


class GroupScan(NamedTuple):
    """A summary of several tensors. Finding their names is slow, so `names` does it on demand."""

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
        self._intended = {
            name: scan for name, scan in weights.nonfinite.items() if not scan.nan_count
        }
        self.latest_weights = weights
        self._weights = weights.nonfinite
        self.buffers = buffers.nonfinite
        self._state: dict[Any, Scan] = {}

    def judge_buffers(self, now: Mapping[str, Scan], earlier: Mapping[str, Scan]) -> list[Damage]:
        """The buffers that have got worse, given scans from `now` and from the start of the step.

        A value that was set between two steps is taken to be intended, so `earlier` overrides the
        remembered scans.
        """
        damage = _worsened("buffer", now, {**self.buffers, **earlier})
        self.buffers = {
            name: scan for name, scan in {**self.buffers, **now}.items() if not scan.finite
        }
        return damage

    def judge_weights(self, now: GroupScan, *, only_new: bool) -> list[Damage]:
        """The damaged weights. With `only_new`, those that were as bad last time are left out."""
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
    """Summarize tensors from their norms. `scans` is an empty log, to rescan non-finite ones."""
    largest = norms.largest
    nonfinite: dict[Any, Scan] = {}
    if indices := norms.nonfinite():
        largest = largest.copy()
        tensor_names = names()
        largest[indices] = 0
        scans.add_each("rescan", [(index, tensors[index]) for index in indices])
        for index, scan in scans.take()[0].of("rescan").items():
            largest[index] = scan.max_finite
            nonfinite.setdefault(tensor_names[index], scan)
    index = int(largest.argmax()) if tensors else 0
    return GroupScan(nonfinite, float(largest[index]) if tensors else 0, index, names)


def _updated(known: dict[Any, Scan], now: GroupScan) -> dict[Any, Scan]:
    """`known`, with the entries of the tensors in `now` replaced, or dropped if now finite."""
    others = known.keys() - set(now.names()) if known else ()
    return {name: known[name] for name in others} | now.nonfinite


def _worsened(target: str, now: Mapping[Any, Scan], before: Mapping[Any, Scan]) -> list[Damage]:
    """The damage in each tensor that has more non-finite values than it had before."""
    return [
        Damage(target, name)
        for name, scan in now.items()
        if not scan.finite and _is_worse(scan, before.get(name))
    ]


def damaged_results(readings: Readings) -> list[Damage]:
    """The damage in the loss and the output. A -inf in the output is taken to be a mask."""
    damage = []
    if not all(scan.finite for scan in readings.losses()):
        damage.append(Damage("loss", ""))
    if any(scan.nan_count or scan.posinf_count for scan in readings.of("output").values()):
        damage.append(Damage("output", ""))
    return damage


def describe_damage(damage: list[Damage]) -> str:
    """A phrase that lists the damage, such as "the loss; the gradient of fc.weight"."""
    names = defaultdict(list)
    for target, name in damage:
        names[target].append(name)
    # A variable from an exception's frames is mentioned only if there is no other damage.
    variables = names.pop("value", None)
    if variables and not names:
        return f"the variable {variables[0]}" if variables[0] else "a result of the model"
    parts = []
    for target, target_names in names.items():
        noun = f"{target}s" if len(target_names) > 1 and target != "optimizer state" else target
        link = "of " if target == "gradient" else ""
        parts.append(f"the {noun} {link}{listing(target_names, 2)}".rstrip())
    return "; ".join(parts)


def _is_worse(now: Scan, before: Scan | None) -> bool:
    if before is None:
        return True
    if now.nan_count > before.nan_count:
        return True
    # A tensor that was already non-finite and has been resized is a mask that has grown.
    resized = now.numel != before.numel and not before.finite
    return nonfinite_count(now) > nonfinite_count(before) and not resized
