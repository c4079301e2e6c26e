"""What a loss scale means for one step."""

from collections.abc import Sequence
from typing import NamedTuple

from pystate.monitor._live.optimizers import LossScale
from pystate.monitor._live.step_scans import Readings

_NOT_SKIPPED = (
    "The GradScaler's found_inf is {:g}, as it adds up several devices. A fused optimizer skips "
    "only on 1, so it would apply these gradients. Pass fused=False."
)


class Scaling(NamedTuple):
    scale: float
    divisor: float
    """The gradients are still multiplied by this."""
    skips: bool
    """The update is left out, so non-finite gradients are to be expected."""
    is_lowest: bool
    """The scale has fallen so far that skipping is no longer healthy."""
    notes: Sequence[str] = ()


def scaling_by_scaler(readings: Readings, has_skipped: bool) -> Scaling:
    """A fused optimizer unscales the gradients itself, and is called even for a skipped step."""
    found = {name: one.abs_max for name, one in readings.of("scaler").items()}
    divisor, found_inf = found.get("grad_scale", 1), found.get("found_inf", 0)
    scale = found.get("scale", divisor)
    notes = [_NOT_SKIPPED.format(found_inf)] if found_inf > 1 else []
    return Scaling(scale, divisor, has_skipped or found_inf == 1, scale < 1, notes)


def scaling_by_optimizer(scale: LossScale, overflows: bool) -> Scaling:
    return Scaling(scale.value, scale.value, overflows, scale.is_lowest)
