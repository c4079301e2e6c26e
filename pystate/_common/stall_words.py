"""Thresholds and messages about weights that do not learn, for `watch` and `pystate check`."""

import math
import re
from collections.abc import Iterable

import torch

from pystate._common.text import dtype_name

HALF_DTYPES = torch.float16, torch.bfloat16
PATIENCE = 16
"""A gradient is reported once it has been missing or zero for this many updates."""
LOST_SHARE = 0.9
"""Updates are lost once this fraction of the elements that have a gradient do not change."""

IF_MEANT = "If that is meant, set requires_grad=False."
NEVER_CALLED = f"Its module is never called. Call it, or remove it. {IF_MEANT}"
NEVER_USED = f"Its module is called, but does not use it. {IF_MEANT}"
NOT_HELD = (
    "Pass it to the optimizer, and create the optimizer after the model is complete. If it is not "
    "to be trained, set requires_grad=False, which also saves its backward."
)
ZERO_FACTORS = (
    "These weights are all zero themselves, and factors of a product that all start at zero never "
    "move. Initialise one of them at random."
)
ZERO_UNEXPLAINED = "Look for a dead or saturated activation, or a factor of zero, around it."


def routed_experts(names: Iterable[str], with_gradient: Iterable[str]) -> set[str]:
    """The experts of each mixture that is seen to learn. Its router may skip any one for long.

    The experts of one mixture have names that differ only in the numbers after "expert" or "moe".
    """
    learning = set(map(_mixture_of, with_gradient)) - {None}
    return {name for name in names if _mixture_of(name) in learning}


def _mixture_of(name: str) -> str | None:
    found = re.search(r"expert|(^|[._])moe([._]|$)", name, re.IGNORECASE)
    return found and name[: found.end()] + re.sub(r"\d+", "#", name[found.end() :])


def cut_off(where: str) -> str:
    """Describe a result that does not reach the loss. `where` says where the graph ends."""
    return f"Its result is cut off from the loss {where}. {IF_MEANT}"


def spacing_at(magnitude: float, dtype: torch.dtype) -> float:
    """Return the distance between neighbouring values of `dtype` near `magnitude` (one ULP)."""
    info = torch.finfo(dtype)
    return float(info.eps * 2 ** math.floor(math.log2(max(magnitude, info.tiny))))


def update_lost(update: float | None, magnitude: float, dtype: torch.dtype) -> str:
    """Describe updates that round away. `update` is their typical size, or None if unknown."""
    size = "Its updates" if update is None else f"Its updates of about {update:.2g}"
    return (
        f"{size} round away: at {magnitude:.2g}, the spacing of {dtype_name(dtype)} is "
        f"{spacing_at(magnitude, dtype):.2g}. Keep the weights in fp32 and use autocast, or take "
        "an optimizer with master weights or stochastic rounding."
    )


def subject(names: Iterable[str]) -> str:
    """Return the first name and a count of the rest, such as "fc.weight (and 2 more)"."""
    first, *others = names
    return first + (f" (and {len(others)} more)" if others else "")
