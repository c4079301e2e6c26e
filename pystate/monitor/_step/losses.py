"""Keeps the values of a step's losses: to check them, and for the curves and the alerts."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import local
from pystate.kernels._unwrap import NoValues, dense_values, has_storage

MAX_LOSSES = 64


class LossSource(IntEnum):
    """Where a loss was seen. The value of a step's loss comes from its lowest-numbered source."""

    STEP_FUNCTION = 0
    CHECKED = 1
    """The user passed it to `check`."""
    ENGINE = 2
    """The optimizer runs backward itself, and reported it."""
    STEP_BACKWARD = 3
    """Like BACKWARD, in a step function. Ranks are polled before that function returns."""
    MODEL = 4
    BACKWARD = 5
    """Backward started from it. It may be divided for accumulation, and scaled by a GradScaler."""


FROM_BACKWARD = LossSource.STEP_BACKWARD, LossSource.BACKWARD


class Loss(NamedTuple):
    """A loss, or the sum of `parts` losses. `value` stays a tensor while it is on a GPU."""

    value: Any
    source: LossSource
    is_first: bool = True
    """Whether it was the first loss in its result. The others are only checked."""
    reached: Collection[int] | None = None
    """For a scalar that the model returned: the call's outputs that backward has reached."""
    output: int = -1
    parts: int = 1
    pass_reached: Collection[int] | None = None
    """For a checked loss: the outputs of its pass's first call that backward has reached."""


@dataclass(eq=False)
class SharedLosses:
    """The losses of one backward pass, in a script with several watches.

    Each model that the pass reaches takes them. But a generator's loss also reaches the
    discriminator, which drops it again if it gets a loss of its own after the generator's update.
    """

    losses: list[Loss]
    has_been_applied: bool = False


def value_of(loss: Tensor | float) -> Any:
    """A loss's mean as it is now, or None if it holds no values. Call this under `unobserved`."""
    if isinstance(loss, float):
        return loss
    if not has_storage(loss):
        try:
            loss = dense_values(local(loss))
        except NoValues:
            return None
    if loss.ndim or loss.is_complex():
        loss = loss.detach().abs() if loss.is_complex() else loss.detach()
        if not loss.numel():
            return None
        loss = (loss if loss.element_size() > 2 else loss.float()).mean()
    return loss.item() if loss.is_cpu else loss.detach().clone()


def judged(losses: list[Loss], added_up: Collection[LossSource]) -> tuple[list[Any], Any, bool]:
    """The values that must be finite, the step's loss or None, and whether that may be scaled.

    A scalar that the model returned is a loss if backward has reached it. If the call had no
    backward at all, its first scalar must be finite all the same. The values of the sources in
    `added_up` are summed, and those of the others averaged.
    """
    checked = []
    best, total, count = None, 0.0, 0
    for value, source, is_first, reached, output, parts, _ in losses:
        is_reached = reached is None or output in reached
        if is_reached or (is_first and not reached):
            checked.append(value)
        if is_reached and is_first and (best is None or source <= best):
            total, count = (total + value, count + parts) if source is best else (value, parts)
            best = source
    if best is None:
        return checked, None, False
    return (
        checked,
        total if best in added_up or count == 1 else total / count,
        best in FROM_BACKWARD,
    )


def without_abandoned(losses: list[Loss]) -> list[Loss]:
    """Leave out the losses of passes that got no backward, if another pass has got one."""
    reached = [loss.pass_reached if loss.reached is None else loss.reached for loss in losses]
    if not any(reached):
        return losses
    return [loss for loss, outputs in zip(losses, reached, strict=True) if outputs != set()]


def condensed(losses: list[Loss]) -> list[Loss]:
    """Sum up the older half, so that a loop that never steps stays bounded."""
    sums: dict[Any, Loss] = {}
    for loss in losses[: len(losses) // 2]:
        if loss.reached == set() or loss.pass_reached == set():
            continue  # A guard has dropped its pass, or else its NaN will show in the gradients.
        checked, value, _ = judged([loss], ())
        key = loss.source, value is not None, getattr(loss.value, "device", None)
        if checked:
            so_far = sums.get(key, Loss(0.0, loss.source, value is not None, parts=0))
            sums[key] = so_far._replace(
                value=so_far.value + loss.value, parts=so_far.parts + loss.parts
            )
    return [*sums.values(), *losses[len(losses) // 2 :]]


def moved(losses: list[Loss], move: Callable[[Tensor], Tensor]) -> list[Loss]:
    """The losses, with the values that are tensors moved, in one copy for each device."""
    losses = list(losses)
    by_device = defaultdict(list)
    for index, loss in enumerate(losses):
        if isinstance(loss.value, Tensor):
            by_device[loss.value.device].append(index)
    for indices in by_device.values():
        values = [losses[index].value for index in indices]
        values = list(move(torch.stack(values))) if values[1:] else [move(values[0])]
        for index, value in zip(indices, values, strict=True):
            losses[index] = losses[index]._replace(value=value)
    return losses
