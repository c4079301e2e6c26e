"""Describes the signs that a run was diverging before its fault."""

import math
from statistics import median
from typing import Any

from pystate._common.text import table
from pystate.monitor._blame import advice
from pystate.monitor._faults.damage import KnownNonFinite
from pystate.monitor._step.run import Run

_STEPS_KEPT = 64
_STEPS_SHOWN = 6
_CLIMB_FACTOR = 20  # A loss or a norm has climbed once it is this many times its earlier value.
# A run has diverged if its largest weight grew by either factor: within the kept steps, or in all.
_RECENT_GROWTH_FACTOR = 5
_TOTAL_GROWTH_FACTOR = 100


def details_of_divergence(run: Run, known: KnownNonFinite) -> dict[str, Any]:
    """An incident's details. Steps from before a checkpoint was loaded show no trend."""
    steps = [one[:4] for one in run.log.latest.recent][-_STEPS_KEPT:] if run.log.latest else []
    steps = [levels for levels in steps if levels[0] >= run.log.loaded_at]
    signs = list(filter(None, [_describe_climb(steps), _describe_growth(run.step_number, known)]))
    if not signs:
        return {}
    rows = [
        (str(step), *("" if value is None else f"{value:.3g}" for value in values))
        for step, *values in steps[-_STEPS_SHOWN:]
    ]
    header = "step", "rate", "loss", "gradient norm"
    details = {"divergence": signs, "progress": table([header, *rows], right=range(4))}
    # If the weights have not grown, the data made the loss climb.
    if (
        first := known.first_largest_weight
    ) is not None and known.latest_weights.largest > 1.5 * first:
        rate = steps[-1][1] if steps else None
        details["run_advice"] = known.huge_moment_advice or advice.for_divergence(rate)
    return details


def _describe_climb(steps: list[Any]) -> str | None:
    """A sentence, if the loss or the gradient norm was climbing before the last step."""
    climbs = []
    for column, label in enumerate(("loss", "gradient norm"), 2):
        values = [levels[column] for levels in steps]
        finite = _finite_magnitudes(values)
        # A spike in the faulty step alone is not a climb: a bad batch can cause that.
        before = _finite_magnitudes(values[:-1])
        if len(before) >= 2:
            usual = median(before[: (len(before) + 1) // 3])
            if usual > 0 and min(max(before[-2:]), max(finite[-2:])) >= _CLIMB_FACTOR * usual:
                climbs.append(f"the {label} from {usual:.3g} to {max(finite[-3:]):.3g}")
    return f"The run had been climbing: {', and '.join(climbs)}." if climbs else None


def _describe_growth(step: int, known: KnownNonFinite) -> str | None:
    """A sentence, if the weights look like those of a run that has diverged."""
    weights = known.latest_weights
    recent = next(
        (largest for when, largest in known.largest_weights if when >= step - _STEPS_KEPT), None
    )
    for earlier, factor in (
        (known.first_largest_weight, _TOTAL_GROWTH_FACTOR),
        (recent, _RECENT_GROWTH_FACTOR),
    ):
        if earlier is not None and weights.largest > factor * max(earlier, 1):
            return (
                f"The largest weight has grown from {earlier:.3g} to {weights.largest:.3g}, in "
                f"{weights.names()[weights.place_of_largest]}."
            )
    return None


def _finite_magnitudes(values: list[float | None]) -> list[float]:
    return [abs(value) for value in values if value is not None and math.isfinite(value)]
