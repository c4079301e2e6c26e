"""An optimizer's parameters and state, by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pystate._common.nested import leaves


def unwrap_optimizers(given: Any, scaler: Any) -> tuple[list[Optimizer], Any]:
    """The optimizers that really step, inside accelerate's or Lightning's; and the scaler."""
    optimizers = []
    for optimizer in given if isinstance(given, (list, tuple)) else [given] * (given is not None):
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            scaler = scaler or getattr(optimizer, "scaler", None)
            if not isinstance(optimizer, Optimizer) and hasattr(optimizer, "get_last_lr"):
                break  # a schedule
            optimizer = inner
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"watch: optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer."
            )
        optimizers.append(optimizer)
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"watch: scaler is a {type(scaler).__name__}, not a torch.amp.GradScaler.")
    return optimizers, scaler if scaler is not None and scaler.is_enabled() else None


def named_parameters(optimizer: Optimizer, model: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that are trained. One that is not the model's is named by its place."""
    names = {parameter: name for name, parameter in model.items()}
    return {
        names.get(parameter) or f"param_groups[{number}]['params'][{index}]": parameter
        for number, group in enumerate(optimizer.param_groups)
        for index, parameter in enumerate(group["params"])
        if parameter.requires_grad or parameter.grad is not None
    }


def named_state(
    optimizer: Optimizer, parameters: Mapping[str, Tensor]
) -> Iterator[tuple[tuple[str, Any], Any]]:
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                yield (name, key), value
            else:
                yield from (((name, key), leaf) for _, leaf in leaves(value))
