"""Detects optimizer state and running variances that no healthy run has, as after a bad load."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pystate._common import stall_words as words
from pystate._common.alert_kinds import BAD_STATE
from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._checks.check import Check, Event, View
from pystate.monitor._records.alert import Alert
from pystate.monitor._records.options import Options
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._step.inventory import Inventory

_SECOND_MOMENT = re.compile(r"(max_)?exp_avg_sq(_row|_col)?|square_avg|sum|exp_inf|(row|col)_var")
_USE_FP32 = "Save and load it in fp32: a checkpoint that is cast to fp16 does this."
_NEGATIVE = "is negative or NaN, so the next update will be NaN. Load another state, or reset it."
_UNDERFLOWED = (
    "has underflowed to 0 where the first moment has not, so the next updates will be far too "
    f"large. {_USE_FP32}"
)
_INFINITE = f"holds inf, so those weights will never move again. {_USE_FP32}"
_INFINITE_VARIANCE = (
    f"is not finite, so in eval mode those channels no longer follow their input. {_USE_FP32}"
)
_CAUSES = _NEGATIVE, _UNDERFLOWED, _INFINITE, _INFINITE_VARIANCE  # The most severe comes first.


class BadState(Check):
    """Checks loaded state. Each bad tensor is reported once, however often it is loaded."""

    kinds = (BAD_STATE,)
    events = (Event.LOAD,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._reported: set[str] = set()

    def applies(self, inventory: Inventory) -> bool:
        return all(watched.shows_state for watched in inventory.optimizers)

    def look(self, view: View) -> Iterator[Alert]:
        """Yield at most one alert about the loaded optimizer's state, or the model's buffers."""
        counts: dict[str, dict[str, int]] = defaultdict(dict)
        with unobserved():
            is_model = view.watched is None
            problems = list(
                _bad_variances(view.inventory.model_index)
                if is_model
                else _bad_moments(view.watched)
            )
        for cause, name, count in problems:
            if count and name not in self._reported and view.unignored(BAD_STATE, [name]):
                self._reported.add(name)
                counts[cause][name] = count
        names, sentences = [], []
        for cause in _CAUSES:
            if cause not in counts:
                continue
            by_name = counts[cause]
            worst_first = sorted(by_name, key=by_name.__getitem__, reverse=True)
            names += worst_first
            count = by_name[worst_first[0]]
            sentences.append(f"In {count:,} of its elements, {words.subject(worst_first)} {cause}")
        if names:
            yield Alert(
                BAD_STATE,
                view.step_number,
                names,
                " ".join(sentences),
                severity=sum(sum(by_name.values()) for by_name in counts.values()),
            )


def _bad_moments(watched: WatchedOptimizer) -> Iterator[tuple[str, str, int]]:
    """Yield the cause, the tensor's name and the number of bad elements for each problem."""
    trained = watched.trained()
    epsilons = [
        float(eps) for group in watched.groups() if isinstance(eps := group.get("eps"), float)
    ]
    for name, state in zip(watched.names_of(trained), watched.states_of(trained), strict=True):
        for key in filter(_SECOND_MOMENT.fullmatch, map(str, state)):
            if (second_moment := _checkable_tensor(state[key])) is None:
                continue
            low, high = map(float, second_moment.aminmax())
            label = f"{key} of {name}"
            if not low >= 0:
                yield _NEGATIVE, label, second_moment.numel() - int((second_moment >= 0).sum())
            if high == math.inf:
                yield _INFINITE, label, int(second_moment.isinf().sum())
            first_moment = _checkable_tensor(state.get("exp_avg"))
            if low == 0 and first_moment is not None and first_moment.shape == second_moment.shape:
                # A first moment below eps cannot give an update larger than the learning rate.
                is_large = first_moment.abs() > max(epsilons, default=1e-8)
                yield _UNDERFLOWED, label, int((is_large & (second_moment == 0)).sum())


def _bad_variances(model_index: ModelIndex) -> Iterator[tuple[str, str, int]]:
    for name, buffer in model_index.buffers().items():
        if name.endswith("running_var") and (variance := _checkable_tensor(buffer)) is not None:
            yield _INFINITE_VARIANCE, name, variance.numel() - int(variance.isfinite().sum())


def _checkable_tensor(value: Any) -> Tensor | None:
    """Return the local floating-point tensor behind `value`, or None if there is none to check.

    Quantised state gives None, because its codes mean nothing without their scales.
    """
    values = local(value) if isinstance(value, Tensor) else None
    if values is None or not (has_storage(values) and values.is_floating_point()):
        return None
    return values if values.numel() and values.element_size() > 1 else None
