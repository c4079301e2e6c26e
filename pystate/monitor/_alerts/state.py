"""Finds optimizer state and running variances that no healthy run leaves, as after a bad load."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import BAD_STATE, Alert
from pystate.monitor._live.optimizers import WatchedOptimizer

_SECOND_MOMENT = re.compile(r"(max_)?exp_avg_sq(_row|_col)?|square_avg|sum|exp_inf|(row|col)_var")
_IN_FP32 = "Save and load it in fp32: a checkpoint that is cast to fp16 does this."
# The gravest comes first.
_NEGATIVE = "is negative or NaN, so the next update will be NaN. Load another state, or reset it."
_UNDERFLOWED = (
    "has underflowed to 0 where the first moment has not, so the next updates will be far too "
    f"large. {_IN_FP32}"
)
_INFINITE = f"holds inf, so those weights will never move again. {_IN_FP32}"
_INFINITE_VARIANCE = (
    f"is not finite, so in eval mode those channels no longer follow their input. {_IN_FP32}"
)
_CAUSES = _NEGATIVE, _UNDERFLOWED, _INFINITE, _INFINITE_VARIANCE


class StateCheck:
    """Each tensor is reported once, however often it is loaded."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._reported: set[str] = set()

    def look(self, step: int, optimizers: list[WatchedOptimizer], buffers: bool) -> Iterator[Alert]:
        counts: dict[str, dict[str, int]] = defaultdict(dict)
        with unobserved():
            found = [entry for one in optimizers for entry in _bad_moments(one)]
            found += _bad_variances(self._model_index) if buffers else ()
        for cause, name, count in found:
            if count and name not in self._reported:
                self._reported.add(name)
                counts[cause][name] = count
        names, sentences = [], []
        for cause in filter(counts.__contains__, _CAUSES):
            own = sorted(counts[cause], key=counts[cause].__getitem__, reverse=True)
            names += own
            sentences.append(
                f"In {counts[cause][own[0]]:,} of its elements, {words.subject(own)} {cause}"
            )
        if names:
            yield Alert(BAD_STATE, step, names, " ".join(sentences))


def _bad_moments(watched: WatchedOptimizer) -> Iterator[tuple[str, str, int]]:
    trained = watched.trained()
    epsilons = [float(x) for one in watched.groups() if isinstance(x := one.get("eps"), float)]
    for name, state in zip(watched.names_of(trained), watched.states_of(trained), strict=True):
        for key in filter(_SECOND_MOMENT.fullmatch, map(str, state)):
            if (second := _plain(state[key])) is None:
                continue
            (low, high), label = map(float, second.aminmax()), f"{key} of {name}"
            if not low >= 0:
                yield _NEGATIVE, label, second.numel() - int((second >= 0).sum())
            if high == math.inf:
                yield _INFINITE, label, int(second.isinf().sum())
            first = _plain(state.get("exp_avg"))
            if low == 0 and first is not None and first.shape == second.shape:
                # Below eps, a first moment gives no update larger than the rate.
                is_large = first.abs() > max(epsilons, default=1e-8)
                yield _UNDERFLOWED, label, int((is_large & (second == 0)).sum())


def _bad_variances(model_index: ModelIndex) -> Iterator[tuple[str, str, int]]:
    for name, buffer in model_index.buffers().items():
        if name.endswith("running_var") and (variance := _plain(buffer)) is not None:
            yield _INFINITE_VARIANCE, name, variance.numel() - int(variance.isfinite().sum())


def _plain(value: Any) -> Tensor | None:
    """Not quantised state, whose codes say nothing by themselves."""
    values = local(value) if isinstance(value, Tensor) else None
    if values is None or not (has_memory(values) and values.is_floating_point()):
        return None
    return values if values.numel() and values.element_size() > 1 else None
