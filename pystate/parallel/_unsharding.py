"""`unshard`: gathers a sharded model back into a plain one."""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from pystate._common.checks import check_model
from pystate._common.distributed import is_dtensor
from pystate._common.wrappers import unwrapped
from pystate.parallel._copies import copy_with
from pystate.parallel._forward import ShardedForward, restore_forward

M = TypeVar("M", bound=nn.Module)


def unshard(sharded: M, device: torch.device | str | None = None) -> M:
    """Return a plain copy of a sharded model, with its current weights gathered in full.

    Use the copy for `generate`, `save_pretrained` and other code that needs ordinary tensors.
    Every rank must call this, and each gets the full model. The sharded model can go on training.

    Args:
        sharded: A model that `Plan.apply` has returned.
        device: Where to put the copy. None leaves each tensor on its device. With "cpu", a GPU
            holds only one full weight at a time.

    Returns:
        A model of the same class, with ordinary parameters and its original `forward`.

    Raises:
        TypeError: `sharded` is not a module.
        ValueError: `sharded` did not come from `Plan.apply`.
    """
    check_model(sharded, "unshard")
    model = unwrapped(sharded)
    if not isinstance(vars(model).get("forward"), ShardedForward):
        raise ValueError(
            f"unshard: this {type(model).__name__} is not sharded by a plan. Pass the model that "
            "Plan.apply has returned."
        )

    def gathered(_: str, tensor: Any) -> Tensor:
        full: Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
        full = full.to(full.device if device is None or full.is_meta else device, copy=True)
        is_weight = isinstance(tensor, nn.Parameter)
        return nn.Parameter(full, tensor.requires_grad) if is_weight else full

    with torch.inference_mode(False):
        plain = copy_with(model, gathered)
    restore_forward(plain)
    return cast(M, plain)
