"""Gives the CPU's autocast the rules of CUDA's, to replay a GPU's step without a GPU.

CUDA runs more operations in float32. Under the CPU's own rules, `pow` or `sum` could overflow in
fp16 where the GPU's did not, and would be blamed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.patches import patched

# fmt: off
_IN_FLOAT32 = (
    "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "pow",
    "reciprocal", "rsqrt", "sinh", "softplus", "tan",
    "cumprod", "cumsum", "log_softmax", "logsumexp", "softmax", "sum",
    "cosine_similarity", "dist", "frobenius_norm", "linalg_matrix_norm", "linalg_vector_norm",
    "norm", "nuclear_norm", "pdist", "renorm",
    "group_norm", "layer_norm", "native_layer_norm", "rms_norm",
)
# fmt: on


@contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Within the block, a model's own `torch.autocast("cuda")` also applies to the CPU."""
    initialize = torch.autocast.__init__

    @wraps(initialize)
    def for_the_cpu(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            is_on = torch.is_autocast_enabled("cpu")
            usual = torch.get_autocast_dtype("cpu" if is_on else "cuda")
            device_type, dtype = "cpu", dtype or usual
        initialize(self, device_type, dtype, *args, **kwargs)

    with (
        torch_internals.scoped_library("aten", "IMPL") as library,
        patched("torch:autocast.__init__", lambda _: for_the_cpu),
    ):
        for name in _IN_FLOAT32:
            packet = getattr(torch.ops.aten, name)
            for op in map(partial(getattr, packet), packet.overloads()):
                if _has_rule(op, "AutocastCUDA") and not _has_rule(op, "AutocastCPU"):
                    library.impl(op, partial(_in_float32, op), "AutocastCPU")
        yield


def _has_rule(op: Any, key: str) -> bool:
    try:
        return bool(torch_internals.has_kernel(op.name(), key))
    except RuntimeError:  # Some overloads exist only in TorchScript.
        return False


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(value: Any) -> Any:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_half else value

    torch.set_autocast_enabled("cpu", False)
    try:
        return op(*map(widened, args), **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)
