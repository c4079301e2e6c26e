"""Holds a step's replay against the live step, and a second replay against the first."""

import math

import torch
from torch import Tensor

from pystate.kernels._unwrap import unobserved
from pystate.monitor._alerts.reruns import Reruns, StepCalls
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._replay.rerun import Rerun

_TIMES_THE_REPLAYS_GAP = 10
# A replay may take another kernel than the live call, so rounding alone gives such differences.
_TOLERANCE, _TOLERANCE_IN_HALF = 0.01, 0.1
_ADVICE = (
    "Suspect a kernel or the device, unless your code has changed the weights or the model's "
    "attributes since that call. Run the saved step elsewhere, and test this device."
)


def describe_other_result(reruns: Reruns, calls: StepCalls, first: Rerun) -> tuple[str, str] | None:
    """The module and a message, if a call has returned something else than two replays agree on."""
    if not _is_comparable(reruns, first):
        return None
    second = None
    for number, (call, excerpt) in enumerate(zip(calls.recordings, first.excerpts, strict=True)):
        if not call.saw_backward or (gap := _gap(call.excerpt, excerpt)) <= _tolerance_of(call):
            continue
        second = second or reruns.run(calls.recordings)
        if second.failure or not gap > _TIMES_THE_REPLAYS_GAP * _gap(
            second.excerpts[number], excerpt
        ):
            return None
        assert call.excerpt is not None
        assert excerpt is not None
        return call.module or "", (
            f"{call.module or 'The model'} returned {_describe(call.excerpt)} in the live step, "
            f"but {_describe(excerpt)} in two replays on the same batch, weights and random state. "
            f"{_ADVICE}"
        )
    return None


def repeatable_norm(reruns: Reruns, calls: StepCalls, first: Rerun, names: list[str]) -> float:
    """The gradient norm that two replays agree on, or else inf."""
    if not (calls.is_whole and _is_comparable(reruns, first)):
        return math.inf
    norms = first.norm_of(names), reruns.run(calls.recordings).norm_of(names)
    return max(norms) if math.isclose(*norms, rel_tol=_TOLERANCE_IN_HALF) else math.inf


def describe_other_gradient(live: float, replayed: float) -> str:
    return (
        f"The gradient norm was {live:.3g} in the live step, but {replayed:.3g} in two replays of "
        f"its backward. {_ADVICE} So does code outside the model that adds to the gradients."
    )


def _is_comparable(reruns: Reruns, first: Rerun) -> bool:
    """Once a step is closed, another optimizer has changed the weights that its calls used."""
    is_repeatable = not (first.failure or first.has_own_state or reruns.is_compiled)
    return is_repeatable and reruns.observer.step_is_open


def _tolerance_of(call: RecordedCall) -> float:
    is_half = call.autocast or any(x.element_size() < 4 for x in _weights_of(call))
    return _TOLERANCE_IN_HALF if is_half else _TOLERANCE


def _weights_of(call: RecordedCall) -> list[Tensor]:
    return list(call.function.parameters()) if isinstance(call.function, torch.nn.Module) else []


def _gap(other: Tensor | None, replayed: Tensor | None) -> float:
    """Relative to the replay's result; 0 if they cannot be compared, as under a wrapper's cast."""
    if other is None or replayed is None or other.shape != replayed.shape or other.is_complex():
        return 0.0
    with unobserved():
        other, replayed = other.cpu().double(), replayed.cpu().double()
        counted = replayed.isfinite()  # A mask is infinite in both.
        gap = float((other - replayed)[counted].norm())
        size = float(replayed[counted].norm())
    return math.inf if math.isnan(gap) else gap and gap / max(size, 1e-30)


def _describe(excerpt: Tensor) -> str:
    with unobserved():
        if excerpt.numel() == 1:
            return f"{excerpt.item():.4g}"
        return f"values with a mean magnitude of {excerpt.cpu().double().abs().mean():.4g}"
