"""The way back from a sharded model to a plain one."""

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
    """A plain copy, with the present weights, of a model that `Plan.apply` has returned.

    Every rank calls this and gets the whole model. The sharded one can go on training.

    Args:
        device: where to put it. With "cpu", a GPU holds only one whole weight at a time.
    """
    check_model(sharded, "unshard")
    model = unwrapped(sharded)
    if not isinstance(vars(model).get("forward"), ShardedForward):
        raise ValueError(
            f"unshard: this {type(model).__name__} is not sharded by a plan. Pass the model that "
            "Plan.apply has returned."
        )

    def gathered(_: str, tensor: Any) -> Tensor:
        whole: Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
        whole = whole.to(whole.device if device is None or whole.is_meta else device, copy=True)
        is_weight = isinstance(tensor, nn.Parameter)
        return nn.Parameter(whole, tensor.requires_grad) if is_weight else whole

    with torch.inference_mode(False):
        plain = copy_with(model, gathered)
    restore_forward(plain)
    return cast(M, plain)
