"""Says what the live measurements show of a spike's cause: some rows, the rate, or a load."""

import math
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pystate._common.nested import tensors_in
from pystate._common.text import listing
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._checks.check import View
from pystate.monitor._checks.wording import describe_rate
from pystate.monitor._records.measures import Measures
from pystate.monitor._replay.rows import FEW_ROWS, BatchRows, find_spike_rows
from pystate.monitor._step.rows import RowGradient
from pystate.monitor._step.run_log import Track
from pystate.monitor._step.step import Step

# A learning rate that grows by this factor in one step explains spikes for this many steps.
_RATE_JUMP, _STEPS_AFTER_A_JUMP = 2, 16
# Layers are listed up to this number, or until they explain this fraction of the rise.
_MAX_LAYERS, _EXPLAINED_FRACTION = 8, 0.9
_NOISE = 1.7  # A healthy row may have this many times the largest norm in the batch before.
_GROWN, _AS_USUAL = 3, 1.4  # These are ratios of the output's size to that in the step before.
_FAR_ABOVE = 10  # If most rows are high, one stands out only at this many times their median.


class LiveCause(NamedTuple):
    text: str
    rows: list[int] | None = None
    are_rows_odd: bool = False
    """Whether those rows stand out from the rest of their batch."""


def live_cause(view: View, rank: int | None) -> LiveCause:
    track = view.track
    batches = _batches_of(view.step, view.measures)
    # A second optimizer shares the previous step's backward, so that is no healthy batch.
    is_shared = view.previous.rows is view.step.rows
    before = {} if is_shared else _batches_of(view.previous, track.recent[-2])
    _weigh_by_inputs(batches, view.step, None if is_shared else view.previous)
    modules = {batch.module for batch in batches.values()}
    healthy = max(
        (one.norms.max() for one in before.values() if one.module in modules), default=None
    )
    found = find_spike_rows(list(batches.values()), healthy * _NOISE if healthy else math.inf)

    are_most_high = stand_out = is_few = False
    if found is not None:
        peers = [batch.norms for batch in batches.values() if batch.module == found.batch.module]
        typical = median_low(np.concatenate(peers))
        are_most_high = bool(healthy and typical > healthy)
        is_high = not healthy or found.batch.norms.max() > healthy
        is_far_above = found.batch.norms.max() >= _FAR_ABOVE * typical
        stand_out = found.stand_out and is_high and (is_far_above or not are_most_high)
        is_few = sum(map(len, peers)) < 2 * FEW_ROWS
    # Of a few rows, unstable weights may blow up just one. Its input is then as usual.
    growth = _growth_of_output(view.step, None if is_shared else view.previous)
    has_grown = growth is not None and growth > _GROWN * _growth_of_input(view.step, view.previous)
    if has_grown and growth and found and healthy:  # A small output may grow by chance.
        has_grown = found.batch.norms.max() <= _NOISE * healthy * growth * growth
    stand_out &= not (is_few and has_grown)
    if are_most_high or not stand_out:
        if view.measures.step == view.log.weights_loaded_at:
            return LiveCause(
                "The model's weights were loaded just before this step. Look at those."
            )
        if (jump := describe_rate_jump(track)) is not None:
            return LiveCause(f"{jump} Raise it gradually, or less far.")
    if has_grown and not stand_out:
        cause = f"The model's output has grown {growth:.3g} times, and its input has not,"
        return LiveCause(f"{cause} so look at the weights. {_advice_on_the_rate(track)}")
    of_rank = "" if rank is None else f" of rank {rank}"
    if found is None:
        return LiveCause(f"No gradient that was seen has the rows of the batch{of_rank}.")
    if stand_out or (found.rows and not found.stand_out and not are_most_high):
        return LiveCause(found.describe(rank), found.rows, are_rows_odd=stand_out)
    place = found.place + of_rank
    if are_most_high and not is_few and growth and 1 / _AS_USUAL < growth < _AS_USUAL:
        rows = np.flatnonzero(found.batch.norms > (healthy or 0)).tolist()
        cause = f"Rows {listing(rows, 12)} of {place} have large gradients"
        advice = "Look at their labels, or at whether the data or the loss has changed."
        return LiveCause(f"{cause}, while the model's output has its usual size. {advice}", rows)
    if is_few and not (stand_out or are_most_high):
        cause = f"Among the few rows of {place}, none is clearly odd."
        return LiveCause(f"{cause} {_advice_on_the_rate(track)}")
    if are_most_high:
        cause = "so the cause is the whole batch or the weights"
        return LiveCause(f"Most rows of {place} have large gradients, {cause}.")
    advice = "Look at penalty terms, at the inputs, and at the last updates."
    return LiveCause(f"No row of {place} stands out. {advice}")


def _advice_on_the_rate(track: Track) -> str:
    first, now = track.recent[0].rate, track.recent[-1].rate
    if now is None or first is None:
        return "Look at the last updates."
    return f"{describe_rate(first, now)} If the updates have done this, lower it."


def _growth_of_output(step: Step, previous: Step | None) -> float | None:
    """The ratio of the sizes of two steps' outputs. A mask's inf does not count."""
    if previous is None or step.excerpt is None or previous.excerpt is None:
        return None
    with unobserved():
        now, before = (
            float(one.abs().cpu().double().nan_to_num(0, 0, 0).square().mean().sqrt())
            for one in (step.excerpt, previous.excerpt)
        )
    return now / before if before > 0 else None


def _growth_of_input(step: Step, previous: Step) -> float:
    """How many times the input's largest row exceeds the median row of the two steps."""
    norms = [*_input_norms(step, None).values(), *_input_norms(previous, None).values()]
    sizes = [size for one in norms for size in one.tolist() if size > 0]
    return max(sizes) / median_low(sizes) if sizes else 1


def _batches_of(step: Step, measures: Measures) -> dict[int, BatchRows]:
    """The squared norm of each call's rows, without the loss scale, by the call's number."""
    batches: dict[int, BatchRows] = {}
    with unobserved():
        for gradient in map(RowGradient.reduced, step.rows):
            batch = batches.setdefault(
                gradient.call, BatchRows(gradient.module, gradient.shape[0], ())
            )
            squares = (gradient.values.cpu().double() / measures.scaling.scale).square()
            batch.squares[True] = batch.squares.get(True, 0) + squares
    return dict(sorted(batches.items()))


def _weigh_by_inputs(batches: dict[int, BatchRows], step: Step, previous: Step | None) -> None:
    """A weight's gradient grows with a row's input too, which the output's gradient may not show.

    Only an input far beyond the others counts, since a norm layer evens out small differences.
    """
    earlier = _input_norms(previous, None).values() if previous else ()
    largest_before = max((float(norms.max()) for norms in earlier), default=0.0)
    for number, norms in _input_norms(step, batches).items():
        if (typical := float(norms.median())) > 0:
            is_huge = norms >= _FAR_ABOVE * max(typical, largest_before / 2)
            batches[number].squares[True] *= (norms / typical).where(is_huge, 1).square()


def _input_norms(step: Step, batches: dict[int, BatchRows] | None) -> dict[int, Tensor]:
    """The norm of each row of each call's first tensor, if that holds real numbers."""
    norms = {}
    with unobserved():
        for call in (*step.calls.outermost, *step.calls.inner) if step.calls else ():
            first = next((one for one in tensors_in(call.restored_batch()) if one.ndim), None)
            is_real = first is not None and has_storage(first) and first.is_floating_point()
            if first is None or not (is_real and first.numel() and call.module is not None):
                continue
            if batches is None or (
                call.number in batches and batches[call.number].size == len(first)
            ):
                rows = RowGradient(first, tuple(first.shape), False, None, 0).reduced()
                norms[call.number] = rows.values.cpu().double().nan_to_num(0, 0, 0)
    return norms


def layers_with_largest_rise(track: Track) -> list[tuple[str, float]]:
    """Return the layers that explain most of the rise in the squared gradient norm.

    Each comes with its fraction of the rise, and the largest comes first.
    """
    rises = {}
    for name, squared_norms in track.by_layer().items():
        if len(squared_norms) > 1:
            rise = float(squared_norms[-1] - np.nanmedian(squared_norms[:-1]))
            if rise > 0:
                rises[name] = rise
    total = sum(rises.values())
    chosen: list[tuple[str, float]] = []
    for name in sorted(rises, key=rises.__getitem__, reverse=True)[:_MAX_LAYERS]:
        if sum(fraction for _, fraction in chosen) < _EXPLAINED_FRACTION:
            chosen.append((name, rises[name] / total))
    return chosen


def describe_rate_jump(track: Track) -> str | None:
    """Describe a recent jump of the learning rate, if there was one.

    The current step is left out, because its learning rate has not been applied yet.
    """
    applied = list(track.recent)[-_STEPS_AFTER_A_JUMP - 2 : -1]
    for before, after in pairwise(applied):
        if before.rate and after.rate and after.rate >= _RATE_JUMP * before.rate:
            change = f"from {before.rate:.3g} to {after.rate:.3g}"
            return f"The learning rate went {change} in step {after.step}."
    return None
