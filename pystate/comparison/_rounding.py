"""How much two tensors may differ by rounding alone."""

import torch
from torch import Tensor

from pystate.kernels._difference import Difference

FINEST_EPS = torch.finfo(torch.float64).eps
TOLERANCE = 4
"""In units of eps. One module's rounding stays below this, unless it is badly conditioned."""


def eps_of(dtype: torch.dtype) -> float:
    """Integers are exact, and so never the coarser of two dtypes."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(dtype).eps if is_inexact else FINEST_EPS


def coarsest_eps(*tensors: Tensor) -> float:
    return max((eps_of(one.dtype) for one in tensors), default=FINEST_EPS)


def is_beyond_a_cast(found: Difference, eps: float) -> bool:
    """For weights, which no arithmetic has rounded. One changed element among many counts too."""
    return found.relative > eps or found.largest > eps * found.reference_largest


def describe_error(relative: float, eps: float) -> str:
    if relative == float("inf"):
        return "without bound"
    units = relative / eps
    in_eps = f" ({units:,.0f} eps)" if units >= 100 else f" ({units:.2g} eps)"
    return f"by {relative:.2g}{in_eps if eps > FINEST_EPS or units < 1e9 else ''}"
