"""Says how much two tensors may differ by rounding alone."""

import torch
from torch import Tensor

from pystate.kernels._difference import Difference

FINEST_EPS = torch.finfo(torch.float64).eps
TOLERANCE = 4
"""One module's rounding error stays below this many eps, unless the module is ill-conditioned."""


def eps_of(dtype: torch.dtype) -> float:
    """Integers are exact. They get the finest eps, so they are never the coarser of two dtypes."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(dtype).eps if is_inexact else FINEST_EPS


def coarsest_eps(*tensors: Tensor) -> float:
    return max((eps_of(tensor.dtype) for tensor in tensors), default=FINEST_EPS)


def is_beyond_a_cast(difference: Difference, eps: float) -> bool:
    """Whether two tensors differ by more than a cast to the coarser dtype explains.

    This is the test for weights, which no arithmetic has rounded. The largest difference is tested
    too, so that one changed element among many is noticed.
    """
    return difference.relative > eps or difference.largest > eps * difference.reference_largest


def describe_error(relative: float, eps: float) -> str:
    """The words that follow "differs", such as "by 1.4e-05 (115 eps)"."""
    if relative == float("inf"):
        return "without bound"
    units = relative / eps
    in_eps = f" ({units:,.0f} eps)" if units >= 100 else f" ({units:.2g} eps)"
    return f"by {relative:.2g}{in_eps if eps > FINEST_EPS or units < 1e9 else ''}"
