"""Finds the cause of a spike: some rows of the batch, or the weights left by the last update."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean
from typing import Any

import numpy as np

from pystate._common.distributed import own_rank
from pystate._common.text import listing
from pystate.kernels._unwrap import unobserved
from pystate.monitor._alerts.reproducibility import describe_output_mismatch, repeatable_norm
from pystate.monitor._alerts.reruns import Reruns, StepCalls
from pystate.monitor._alerts.spike_rule import Outlier
from pystate.monitor._live.curves import Track
from pystate.monitor._live.recording import RecordedCall
from pystate.monitor._replay.rerun import Rerun
from pystate.monitor._replay.rows import find_spike_rows

# The previous batch shows the spike too if its value rises by this fraction of the spike's rise.
_MIN_RISE_FRACTION = 0.3
_LARGE_CHANGE = 0.3  # No healthy update changes the model's output by this fraction of its norm.
# A learning rate that grows by this factor in one step explains spikes for this many steps.
_RATE_JUMP, _STEPS_AFTER_A_JUMP = 2, 16
# Layers are listed up to this number, or until they explain this fraction of the rise.
_MAX_LAYERS, _EXPLAINED_FRACTION = 8, 0.9


@dataclass
class RankFinding:
    """What one rank's replay shows about a spike. The ranks exchange their findings."""

    rank: int = field(default_factory=own_rank)
    obstacle: str | None = None
    """Why the rows that caused the spike could not be found."""
    loss: float = -math.inf
    """This rank's loss in the live step."""
    norm: float = 0.0
    """The norm of this rank's replayed gradient, without the loss scale."""
    repeatable_norm: float = math.inf
    """The norm on which two replays agree. It is measured only if `norm` is far below the spike."""
    rows: list[int] = field(default_factory=list)
    batch_size: int = 0
    place: str = "the batch"
    """How the message refers to the batch that holds `rows`."""
    stand_out: bool = False
    """Whether a clear gap separates the gradient norms of `rows` from those of the other rows."""
    healthy_row: float | None = None
    """The largest gradient norm of any row in the previous batch."""
    bad_weights_evidence: str | None = None
    """A sentence that is set if the previous batch also spikes on the current weights."""
    output_mismatch: tuple[str, str] | None = None
    """A module's name and a message, if the replays do not reproduce the live output."""


def investigate_spike(
    reruns: Reruns,
    calls: StepCalls,
    previous: list[RecordedCall],
    outliers: list[Outlier],
    names: list[str],
    scale: float,
) -> tuple[RankFinding, Any]:
    """Replay the step, and return this rank's finding and the batch with the suspect rows.

    `previous` holds the calls of a healthy step. `names` are the optimizer's parameter names.
    """
    rerun = reruns.run(calls.recordings)
    if rerun.failure is not None:
        return RankFinding(obstacle=rerun.failure), None
    finding = RankFinding(norm=rerun.norm_of(names) / scale)
    finding.output_mismatch = describe_output_mismatch(reruns, calls, rerun)
    if any(outlier.label != "loss" and finding.norm < outlier.value / 2 for outlier in outliers):
        finding.repeatable_norm = repeatable_norm(reruns, calls, rerun, names) / scale
    previous_rerun = reruns.run(previous) if previous else None
    if previous_rerun is not None and previous_rerun.failure is None:
        is_repeatable = not (reruns.is_compiled or previous_rerun.has_own_state)
        finding.bad_weights_evidence = _evidence_of_bad_weights(
            previous, previous_rerun, outliers, names, scale, is_repeatable
        )
        finding.healthy_row = max(
            (batch.norms.max() for batch in previous_rerun.batches if batch.norms.any()),
            default=None,
        )
    if (spike_rows := find_spike_rows(rerun.batches, finding.healthy_row)) is None:
        finding.obstacle = (
            "no layer's gradient has the batch's rows as its first dimension."
            if calls.is_complete
            else "the gradient that entered the model was not kept. Give watch tape=True."
        )
        return finding, None
    finding.rows = spike_rows.rows
    finding.place = spike_rows.place
    finding.stand_out = spike_rows.stand_out
    finding.batch_size = spike_rows.batch.size
    return finding, spike_rows.batch.batch


def describe_cause(finding: RankFinding, track: Track, has_ranks: bool) -> tuple[str, bool]:
    """Return the cause and the advice as text, and whether the finding's rows are to blame."""
    jump = _describe_rate_jump(track)
    if track.levels[-1].step == track.loaded_at:
        return "The model's weights were loaded just before this step. Look at those.", False
    if finding.bad_weights_evidence is not None:
        cause = jump or "The last update did it, or something else that wrote to the weights."
        advice = "Lower the learning rate, or clip the gradients."
        return f"The batch is not the cause: {finding.bad_weights_evidence} {cause} {advice}", False
    if jump is not None and not finding.stand_out:
        return f"{jump} Raise it gradually, or less far.", False
    if finding.obstacle is not None:
        is_known = has_ranks and finding.loss > -math.inf
        where = f"The loss is highest on rank {finding.rank}. " if is_known else ""
        return f"{where}The rows that caused it are not known: {finding.obstacle}", False
    place = finding.place + (f" of rank {finding.rank}" if has_ranks else "")
    if not finding.rows:
        return f"No row of {place} stands out. Look at the batch, and at the last updates.", False
    if len(finding.rows) == finding.batch_size > 1:
        return f"All rows of {place} caused it. Look at their inputs and labels.", True
    if len(finding.rows) == 1:
        return f"Row {finding.rows[0]} of {place} caused it. Look at its input and label.", True
    rows = listing(finding.rows, 12)
    return f"Rows {rows} of {place} caused it. Look at their inputs and labels.", True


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


def _describe_rate_jump(track: Track) -> str | None:
    """Describe a recent jump of the learning rate, if there was one.

    The current step is left out, because its learning rate has not been applied yet.
    """
    applied = list(track.levels)[-_STEPS_AFTER_A_JUMP - 2 : -1]
    for before, after in pairwise(applied):
        if before.rate and after.rate and after.rate >= _RATE_JUMP * before.rate:
            change = f"from {before.rate:.3g} to {after.rate:.3g}"
            return f"The learning rate went {change} in step {after.step}."
    return None


def _evidence_of_bad_weights(
    previous: list[RecordedCall],
    rerun: Rerun,
    outliers: list[Outlier],
    names: list[str],
    scale: float,
    is_repeatable: bool,
) -> str | None:
    """Return a sentence if the previous batch also spikes, which clears the current batch.

    `rerun` is the replay of the previous batch on the current weights.
    """
    with unobserved():
        pairs = [
            (call.excerpt.cpu().double(), excerpt.cpu().double())
            for call, excerpt in zip(previous, rerun.excerpts, strict=True)
            if call.excerpt is not None and excerpt is not None
            if call.excerpt.shape == excerpt.shape and excerpt.is_floating_point()
        ]
        if not pairs:
            return None
        if any(then.numel() > 1 for then, _ in pairs):  # The model does not return the loss.
            then, now = pairs[-1]
            change = float((now - then).norm() / then.norm())
            if not (is_repeatable and change > _LARGE_CHANGE):
                return None
            return f"the output for the previous batch has changed by {change:.3g} times its size."
        loss_then = mean(float(then) for then, _ in pairs)
        loss_now = mean(float(now) for _, now in pairs)
    outlier = outliers[0]
    spike_rise = outlier.value - outlier.usual
    norm = rerun.norm_of(names) / scale
    if outlier.label == "loss":
        # The model's loss may be scaled differently from the step's, so compare relative rises.
        relative_rise = spike_rise / max(abs(outlier.usual), 1e-30)
        if loss_now - loss_then > min(1, _MIN_RISE_FRACTION * relative_rise) * abs(loss_then):
            return f"the previous one's loss was {loss_then:.3g}, and would now be {loss_now:.3g}."
    elif norm - outlier.usual > max(_MIN_RISE_FRACTION * spike_rise, outlier.usual):
        return f"the previous one would now give a gradient norm of {norm:.3g} too."
    return None
