"""The rate, the loss and the gradient norm of an update."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from pystate.monitor._live.clipping import clip_factor
from pystate.monitor._live.scaling import Scaling
from pystate.monitor._live.totals import Totals


class StepLevels(NamedTuple):
    step: int
    rate: float | None
    loss: float | None
    """A loss that lies outside the model is not always seen."""
    gradient_norm: float | None
    """Without the loss scale, and from before the clipping unless it `is_as_clipped`."""
    is_as_clipped: bool = False
    rows: float = 0
    """Of the smallest batch on each rank, added up; 0 if that is not known."""
    multiplier: float = 1.0
    """It turns the norm of a gradient, as the optimizer got it, into the units of the above."""


def levels_of(
    step: int, optimizer: Optimizer, totals: Totals, scaling: Scaling, is_loss_scaled: bool
) -> StepLevels:
    scale, divisor = scaling.scale or math.nan, scaling.divisor or math.nan
    before = [norm / scale for norm in totals.probes_before]
    factor = clip_factor(before, [norm / divisor for norm in totals.probes_after])
    loss = totals.loss / scale if is_loss_scaled and totals.loss is not None else totals.loss
    multiplier = 1 / divisor / (factor or 1)
    norm, rows = totals.gradient_norm * multiplier, totals.counts.rows
    return StepLevels(step, rate_of(optimizer), loss, norm, factor is None, rows, multiplier)


def rate_of(optimizer: Optimizer) -> float | None:
    """The largest of its groups."""
    rates = [rate for group in optimizer.param_groups if (rate := rate_in(group)) is not None]
    return max(rates, default=None)


def rate_in(group: dict[str, object]) -> float | None:
    """Reading one that lies on a GPU would wait for it."""
    rate = group.get("lr")
    if isinstance(rate, (int, float)) or (type(rate) is Tensor and rate.is_cpu):
        return float(rate)
    return None
