"""Detects a live step whose results differ from two replays that agree with each other."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from pystate.kernels._unwrap import unobserved
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._replay.rerun import Rerun

# The live result must be this many times further from a replay than the replays are apart.
_MIN_ERROR_RATIO = 10
# A replay may use a different kernel than the live call, so rounding alone gives errors this large.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 0.01, 0.1
_ADVICE = (
    "Suspect a kernel or the device, unless your code has changed the weights or the model's "
    "attributes since that call. Run the saved step elsewhere, and test this device."
)


def describe_output_mismatch(
    calls: Sequence[RecordedCall], first: Rerun, again: Callable[[], Rerun]
) -> tuple[str, str] | None:
    """Return a module's name and a message if its live output differs from two agreeing replays.

    `first` is the first replay. `again` makes a second, if the first differs from the live step.
    """
    if first.failure or first.has_own_state:
        return None
    for index, (call, excerpt) in enumerate(zip(calls, first.excerpts, strict=True)):
        if not call.saw_backward:
            continue
        live_error = _relative_error(call.excerpt, excerpt)
        if live_error <= _tolerance_of(call):
            continue
        second = again()
        if second.failure:
            return None
        replay_error = _relative_error(second.excerpts[index], excerpt)
        if not live_error > _MIN_ERROR_RATIO * replay_error:
            return None
        assert call.excerpt is not None
        assert excerpt is not None
        return call.module or "", (
            f"{call.module or 'The model'} returned {_describe(call.excerpt)} in the live step, "
            f"but {_describe(excerpt)} in two replays on the same batch, weights and random state. "
            f"{_ADVICE}"
        )
    return None


def differs_from_live(calls: Sequence[RecordedCall], again: Rerun) -> bool:
    pairs = zip(calls, again.excerpts, strict=True)
    return any(_relative_error(call.excerpt, one) > _tolerance_of(call) for call, one in pairs)


def repeatable_norm(first: Rerun, again: Callable[[], Rerun], names: Collection[str]) -> float:
    """Return the gradient norm on which `first` and a second replay agree, or inf if they don't."""
    if first.failure or first.has_own_state:
        return math.inf
    norms = first.norm_of(names), again().norm_of(names)
    return max(norms) if math.isclose(*norms, rel_tol=_HALF_PRECISION_TOLERANCE) else math.inf


def describe_gradient_mismatch(live: float, replayed: float) -> str:
    return (
        f"The gradient norm was {live:.3g} in the live step, but {replayed:.3g} in two replays of "
        f"its backward. {_ADVICE} Code outside the model that adds to the gradients also causes "
        "this."
    )


def _tolerance_of(call: RecordedCall) -> float:
    is_half = call.autocast or any(weight.element_size() < 4 for weight in _weights_of(call))
    return _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE


def _weights_of(call: RecordedCall) -> list[Tensor]:
    return list(call.function.parameters()) if isinstance(call.function, torch.nn.Module) else []


def _relative_error(other: Tensor | None, replayed: Tensor | None) -> float:
    """Return the L2 distance between two outputs, relative to the norm of `replayed`.

    It is 0 if they cannot be compared, as when a wrapper casts the output.
    """
    if other is None or replayed is None or other.numel() != replayed.numel() or other.is_complex():
        return 0.0
    with unobserved():
        other, replayed = (one.cpu().double().flatten() for one in (other, replayed))
        is_finite = replayed.isfinite()  # A mask's infs are in both, and do not count.
        distance = float((other - replayed)[is_finite].norm())
        size = float(replayed[is_finite].norm())
    return math.inf if math.isnan(distance) else distance / max(size, 1e-30)


def _describe(excerpt: Tensor) -> str:
    with unobserved():
        if excerpt.numel() == 1:
            return f"{excerpt.item():.4g}"
        return f"values with a mean magnitude of {excerpt.cpu().double().abs().mean():.4g}"
