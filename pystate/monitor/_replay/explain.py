"""Explains a spike by running its step again, which only a run that has ended may do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.model_index import ModelIndex
from pystate._common.text import listing
from pystate.kernels._unwrap import unobserved
from pystate.monitor._records.alert import Outlier
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._replay.reproducibility import (
    describe_gradient_mismatch,
    describe_output_mismatch,
    differs_from_live,
    repeatable_norm,
)
from pystate.monitor._replay.rerun import Rerun, rerun
from pystate.monitor._replay.rows import find_spike_rows
from pystate.monitor._stacks.base import Stack

# The previous batch shows the spike too if its value rises by this fraction of the spike's rise.
_MIN_RISE_FRACTION = 0.3
_LARGE_CHANGE = 0.3  # No healthy update changes the model's output by this fraction of its norm.
_FAR_SHORT = 100  # This leaves room for other losses, and for one that is divided for accumulation.
_OUTSIDE_THE_MODEL = (
    "The model's own calls give a gradient norm of only {:.3g}, so a term of the loss that does "
    "not come from them caused the spike. Look at penalty terms and their coefficients."
)
_OWN_STATE = (
    "A replay does not give the same result. The step changes {}, so look at what depends on that."
)
_BAD_WEIGHTS = "The batch is not the cause: {} {} Lower the learning rate, or clip the gradients."
_LAST_UPDATE = "The last update did it, or something else that wrote to the weights."


@dataclass
class SpikeFacts:
    """What the live run knew of a spike. For a capture, there are no outliers."""

    outliers: Sequence[Any] = ()
    """The fields of each `Outlier`."""
    parameters: Sequence[str] = ()
    """The names of the optimizer's parameters, without wrappers' prefixes."""
    scale: float = 1
    rate_jump: str | None = None
    is_repeatable: bool = False
    """Whether a rerun should give the same results: no compiler, and the same weights."""
    is_complete: bool = False
    """Whether the calls account for the whole gradient norm, except what other code adds."""


class Explanation(NamedTuple):
    """`mismatch` has a module's name or "", and a message, if the reruns differ from the step."""

    text: str
    rows: list[int] | None = None
    do_rows_stand_out: bool = False
    mismatch: tuple[str, str] | None = None
    has_failed: bool = False


def explain(
    model_index: ModelIndex,
    calls: Sequence[RecordedCall],
    previous: Sequence[RecordedCall],
    facts: SpikeFacts,
    stacks: Collection[Stack] = (),
    *,
    healthy_row: float | None = None,
) -> Explanation:
    """Find whether rows of the batch, the weights, a penalty or the device caused a spike.

    `previous` has the calls of the step before. `healthy_row` is the largest row norm in those.
    """
    again = partial(rerun, model_index, calls, stacks)
    if (first := again()).failure is not None:
        return Explanation(f"It could not be run again: {first.failure}", has_failed=True)
    wanted = set(facts.parameters)
    names = [name for name in first.norms if not wanted or model_index.plain_name(name) in wanted]
    evidence = None
    if (
        previous
        and facts.outliers
        and (before := rerun(model_index, previous, stacks)).failure is None
    ):
        evidence = _evidence_of_bad_weights(
            previous, before, facts, before.norm_of(names) / facts.scale
        )
        healthy_row = max(
            (one.norms.max() for one in before.batches if one.norms.any()), default=None
        )
    found = find_spike_rows(first.batches, healthy_row)

    if not facts.outliers:
        text = f"The gradient norm is {first.norm_of(names):.3g}, with any loss scale in it."
        text = text if first.norms else "Forward ran, but the step holds no backward."
        return Explanation(text, found and (found.rows or None), bool(found and found.stand_out))

    mismatch = describe_output_mismatch(calls, first, again) if facts.is_repeatable else None
    outlier = Outlier(*facts.outliers[-1])
    is_far_below = (
        outlier.label != "loss" and first.norm_of(names) / facts.scale < outlier.value / 2
    )
    is_unlike = differs_from_live(calls, first) or (is_far_below and facts.is_complete)
    if first.changed and facts.is_repeatable and is_unlike:
        return Explanation(_OWN_STATE.format(listing(first.changed, 2)))
    if mismatch is None and is_far_below and facts.is_repeatable and facts.is_complete:
        norm = repeatable_norm(first, again, names) / facts.scale
        if norm <= outlier.limit and len(facts.outliers) > 1:  # No faulty backward moves the loss.
            return Explanation(_OUTSIDE_THE_MODEL.format(norm))
        if norm <= outlier.limit:
            mismatch = "", describe_gradient_mismatch(outlier.value, norm)
    if mismatch is not None:
        return Explanation(
            f"A replay does not give the same result. {mismatch[1]}", mismatch=mismatch
        )
    if evidence is not None:
        return Explanation(_BAD_WEIGHTS.format(evidence, facts.rate_jump or _LAST_UPDATE))
    if facts.rate_jump is not None and not (found and found.stand_out):
        return Explanation(f"{facts.rate_jump} Raise it gradually, or less far.")
    if found is None:
        return Explanation(
            "The rows that caused it are not known: no layer's gradient has the batch's rows as "
            "its first dimension, or the gradient that entered the model was too large to keep."
        )
    return Explanation(found.describe(), found.rows or None, found.stand_out)


def _is_too_small(change: float, call: RecordedCall, facts: SpikeFacts) -> bool:
    """Whether a change of each output by about `change` falls far short of the loss's rise.

    An output near 0 changes by its own size in a healthy step. The bound is that of a square loss.
    """
    outlier, gradient = Outlier(*facts.outliers[0]), next(iter(call.output_grads.values()), None)
    if outlier.label != "loss" or outlier.usual <= 0 or not isinstance(gradient, Tensor):
        return False
    linear: float = change * float(gradient.double().norm()) * gradient.numel() ** 0.5 / facts.scale
    return _FAR_SHORT * (linear + linear**2 / (4 * outlier.usual)) < outlier.value - outlier.usual


def _evidence_of_bad_weights(
    previous: Sequence[RecordedCall], again: Rerun, facts: SpikeFacts, norm: float
) -> str | None:
    """Return a sentence if the previous batch also spikes, which clears the current batch.

    `again` is the previous batch's run on the current weights, and `norm` its gradient norm.
    """
    with unobserved():
        pairs = [
            (call.excerpt.cpu().double(), excerpt.cpu().double())
            for call, excerpt in zip(previous, again.excerpts, strict=True)
            if call.excerpt is not None and excerpt is not None
            if call.excerpt.shape == excerpt.shape and excerpt.is_floating_point()
        ]
        if not pairs:
            return None
        if any(then.numel() > 1 for then, _ in pairs):  # The model does not return the loss.
            then, now = pairs[-1]
            change = float((now - then).norm() / then.norm())
            if again.has_own_state or not (facts.is_repeatable and change > _LARGE_CHANGE):
                return None
            if _is_too_small(float((now - then).square().mean().sqrt()), previous[-1], facts):
                return None
            return f"the output for the previous batch has changed by {change:.3g} times its size."
        loss_then = mean(float(then) for then, _ in pairs)
        loss_now = mean(float(now) for _, now in pairs)
    outlier = Outlier(*facts.outliers[0])
    spike_rise = outlier.value - outlier.usual
    if outlier.label == "loss":
        # The model's loss may be scaled differently from the step's, so compare relative rises.
        relative_rise = spike_rise / max(abs(outlier.usual), 1e-30)
        if loss_now - loss_then > min(1, _MIN_RISE_FRACTION * relative_rise) * abs(loss_then):
            return f"the previous one's loss was {loss_then:.3g}, and would now be {loss_now:.3g}."
    elif norm - outlier.usual > max(_MIN_RISE_FRACTION * spike_rise, outlier.usual):
        return f"the previous one would now give a gradient norm of {norm:.3g} too."
    return None
