"""Works out what loss scaling means for one step."""

from collections.abc import Sequence
from typing import NamedTuple

from pystate.monitor._live.optimizers import LossScale
from pystate.monitor._live.step_scans import Readings

_NOT_SKIPPED = (
    "The GradScaler's found_inf is {:g}, as it adds up several devices. A fused optimizer skips "
    "only on 1, so it would apply these gradients. Pass fused=False."
)


class Scaling(NamedTuple):
    """The state of loss scaling in one step."""

    scale: float
    divisor: float
    """The factor that is still in the gradients. It is 1 once they have been unscaled."""
    skips: bool
    """Whether the update is skipped, so that non-finite gradients are expected."""
    is_lowest: bool
    """Whether the scale has fallen so far that skipping is no longer healthy."""
    notes: Sequence[str] = ()


def scaling_by_scaler(readings: Readings, has_skipped: bool) -> Scaling:
    """The scaling by a GradScaler, from the scans of its tensors.

    A fused optimizer unscales the gradients itself, and is called even for a skipped step.
    """
    values = {name: scan.abs_max for name, scan in readings.of("scaler").items()}
    divisor = values.get("grad_scale", 1)
    found_inf = values.get("found_inf", 0)
    scale = values.get("scale", divisor)
    notes = [_NOT_SKIPPED.format(found_inf)] if found_inf > 1 else []
    return Scaling(scale, divisor, has_skipped or found_inf == 1, scale < 1, notes)


def scaling_by_optimizer(scale: LossScale, overflows: bool) -> Scaling:
    """The scaling by an optimizer that scales the loss itself."""
    return Scaling(scale.value, scale.value, overflows, scale.is_lowest)
