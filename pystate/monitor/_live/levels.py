"""Computes the levels of an update: its learning rate, its loss and its gradient norm."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from pystate.monitor._live.bounds import Groups
from pystate.monitor._live.clipping import clip_factor
from pystate.monitor._live.scaling import Scaling
from pystate.monitor._live.totals import Totals


class StepLevels(NamedTuple):
    """The learning rate, the loss and the gradient norm of one update."""

    step: int
    rate: float | None
    loss: float | None
    """None if no loss was seen, as can happen when it is computed outside the model."""
    gradient_norm: float | None
    """The norm without the loss scale, and before clipping unless `is_after_clipping` is true."""
    is_after_clipping: bool = False
    """Whether the clipping factor is unknown, so that the norm is the one after any clipping."""
    rows: float = 0
    """The sum over the ranks of each rank's smallest batch size, or 0 if it is unknown."""
    multiplier: float = 1.0
    """The factor from a norm as the optimizer got it to the units of `gradient_norm`."""


def levels_of(
    step: int, groups: Groups, totals: Totals, scaling: Scaling, is_loss_scaled: bool
) -> StepLevels:
    """The levels of an update, with the loss scale and any clipping undone."""
    scale = scaling.scale or math.nan
    divisor = scaling.divisor or math.nan
    before = [norm / scale for norm in totals.probes_before]
    factor = clip_factor(before, [norm / divisor for norm in totals.probes_after])
    loss = totals.loss / scale if is_loss_scaled and totals.loss is not None else totals.loss
    multiplier = 1 / divisor / (factor or 1)
    norm = totals.gradient_norm * multiplier
    rows = totals.counts.rows
    return StepLevels(step, rate_of(groups), loss, norm, factor is None, rows, multiplier)


def rate_of(groups: Groups) -> float | None:
    """The largest learning rate among the parameter groups."""
    rates = [rate for group in groups if (rate := rate_in(group)) is not None]
    return max(rates, default=None)


def rate_in(group: Mapping[str, object]) -> float | None:
    """A group's learning rate, or None if it has none or reading it would need a device sync."""
    rate = group.get("lr")
    if isinstance(rate, (int, float)) or (type(rate) is Tensor and rate.is_cpu):
        return float(rate)
    return None
