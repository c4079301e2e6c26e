"""What carries a spike: some rows of the batch, or the weights as the last update has left them."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean
from typing import Any

import numpy as np

from pystate._common.distributed import own_rank
from pystate._common.text import listing
from pystate.kernels._unwrap import unobserved
from pystate.monitor._alerts.reproducibility import describe_other_result, repeatable_norm
from pystate.monitor._alerts.reruns import Reruns, StepCalls
from pystate.monitor._alerts.spike_rule import Outlier
from pystate.monitor._live.curves import Track
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._replay.rerun import Rerun
from pystate.monitor._replay.rows import find_spike_rows

_SHARE_OF_THE_LEAP = 0.3  # The previous batch shows the spike too if it rises by this much of it.
_LARGE_CHANGE = 0.3  # No healthy update changes the model's output by this share of its size.
_RATE_JUMP, _STEPS_AFTER_A_JUMP = 2, 16
_MOST_LAYERS, _EXPLAINED = 8, 0.9


@dataclass
class RankFinding:
    """What one rank's replay has shown. The ranks send these to each other."""

    rank: int = field(default_factory=own_rank)
    obstacle: str | None = None
    loss: float = -math.inf
    """This rank's own, in the live step."""
    norm: float = 0.0
    """Of this rank's own gradient, without the loss scale."""
    repeatable_norm: float = math.inf
    """It is measured only if `norm` is far below the live one."""
    rows: list[int] = field(default_factory=list)
    batch_size: int = 0
    place: str = "the batch"
    stand_out: bool = False
    healthy_row: float | None = None
    innocence: str | None = None
    """The evidence, if the previous batch shows the spike too."""
    other_result: tuple[str, str] | None = None


def look_into_spike(
    reruns: Reruns,
    calls: StepCalls,
    previous: list[RecordedCall],
    outliers: list[Outlier],
    names: list[str],
    scale: float,
) -> tuple[RankFinding, Any]:
    """Returns the batch too. `previous` is a healthy step, and `names` are of the parameters."""
    now = reruns.run(calls.recordings)
    if now.failure is not None:
        return RankFinding(obstacle=now.failure), None
    found = RankFinding(norm=now.norm_of(names) / scale)
    found.other_result = describe_other_result(reruns, calls, now)
    if any(one.label != "loss" and found.norm < one.value / 2 for one in outliers):
        found.repeatable_norm = repeatable_norm(reruns, calls, now, names) / scale
    if previous and (then := reruns.run(previous)).failure is None:
        is_repeatable = not (reruns.is_compiled or then.has_own_state)
        found.innocence = _innocence(previous, then, outliers, names, scale, is_repeatable)
        found.healthy_row = max(
            (x.norms.max() for x in then.batches if x.norms.any()), default=None
        )
    if (spike_rows := find_spike_rows(now.batches, found.healthy_row)) is None:
        found.obstacle = (
            "no layer's gradient has the batch's rows as its first dimension."
            if calls.is_whole
            else "the gradient that entered the model was not kept. Give watch tape=True."
        )
        return found, None
    found.rows, found.place, found.stand_out = (
        spike_rows.rows,
        spike_rows.place,
        spike_rows.stand_out,
    )
    found.batch_size = spike_rows.batch.size
    return found, spike_rows.batch.batch


def describe_cause(found: RankFinding, track: Track, has_ranks: bool) -> tuple[str, bool]:
    """Some sentences, and whether the rows are to blame."""
    jump = _describe_rate_jump(track)
    if track.levels[-1].step == track.loaded_at:
        return "The model's weights were loaded just before this step. Look at those.", False
    if found.innocence is not None:
        cause = jump or "The last update did it, or something else that wrote to the weights."
        return f"The batch is innocent: {found.innocence} {cause} Lower the rate, or clip.", False
    if jump is not None and not found.stand_out:
        return f"{jump} Raise it gradually, or less far.", False
    if found.obstacle is not None:
        is_known = has_ranks and found.loss > -math.inf
        where = f"The loss is highest on rank {found.rank}. " if is_known else ""
        return f"{where}Its rows are not known: {found.obstacle}", False
    place = found.place + (f" of rank {found.rank}" if has_ranks else "")
    if not found.rows:
        return f"No row of {place} stands out. Look at the batch, and at the last updates.", False
    if len(found.rows) == found.batch_size > 1:
        return f"All rows of {place} carry it. Look at their inputs and labels.", True
    if len(found.rows) == 1:
        return f"Row {found.rows[0]} of {place} carries it. Look at its input and label.", True
    rows = listing(found.rows, 12)
    return f"Rows {rows} of {place} carry it. Look at their inputs and labels.", True


def layers_of_the_rise(track: Track) -> list[tuple[str, float]]:
    """Those that hold most of it, each with its share of the rise in the squared norm."""
    layers = {name: one for name, one in track.by_layer().items() if len(one) > 1}
    rises = {name: float(one[-1] - np.nanmedian(one[:-1])) for name, one in layers.items()}
    rises = {name: rise for name, rise in rises.items() if rise > 0}
    total, chosen = sum(rises.values()), list[tuple[str, float]]()
    for name in sorted(rises, key=rises.__getitem__, reverse=True)[:_MOST_LAYERS]:
        if sum(share for _, share in chosen) < _EXPLAINED:
            chosen.append((name, rises[name] / total))
    return chosen


def _describe_rate_jump(track: Track) -> str | None:
    """The running step's own rate has not been applied yet."""
    applied = list(track.levels)[-_STEPS_AFTER_A_JUMP - 2 : -1]
    for before, after in pairwise(applied):
        if before.rate and after.rate and after.rate >= _RATE_JUMP * before.rate:
            return f"The rate went from {before.rate:.3g} to {after.rate:.3g} in step {after.step}."
    return None


def _innocence(
    previous: list[RecordedCall],
    rerun: Rerun,
    outliers: list[Outlier],
    names: list[str],
    scale: float,
    is_repeatable: bool,
) -> str | None:
    """`rerun` is of the previous batch, on the weights as they are now."""
    with unobserved():
        pairs = [
            (call.excerpt.cpu().double(), excerpt.cpu().double())
            for call, excerpt in zip(previous, rerun.excerpts, strict=True)
            if call.excerpt is not None and excerpt is not None
            if call.excerpt.shape == excerpt.shape and excerpt.is_floating_point()
        ]
        if not pairs:
            return None
        if any(then.numel() > 1 for then, _ in pairs):  # The loss lies outside the model.
            then, now = pairs[-1]
            change = float((now - then).norm() / then.norm())
            if not (is_repeatable and change > _LARGE_CHANGE):
                return None
            return f"the output for the previous one has changed by {change:.3g} times its size."
        loss_then, loss_now = (mean(float(pair[side]) for pair in pairs) for side in (0, 1))
    outlier, norm = outliers[0], rerun.norm_of(names) / scale
    if outlier.label == "loss":
        # The model's own loss may be in other units than the step's, so shares are compared.
        rise = (outlier.value - outlier.usual) / max(abs(outlier.usual), 1e-30)
        if loss_now - loss_then > min(1, _SHARE_OF_THE_LEAP * rise) * abs(loss_then):
            return f"the previous one's loss was {loss_then:.3g}, and would now be {loss_now:.3g}."
    elif norm - outlier.usual > max(
        _SHARE_OF_THE_LEAP * (outlier.value - outlier.usual), outlier.usual
    ):
        return f"the previous one would now give a gradient norm of {norm:.3g} too."
    return None
