"""Copies a model with its tensors replaced, without ever copying the original tensors."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from pystate._common.model_index import qualified


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and tensors in plain attributes. A tied one comes under each name."""
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for key, value in table.items():
                if isinstance(value, Tensor):
                    yield qualified(prefix, key), value


def owner_and_key(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor `name`, and the tensor's attribute name there."""
    prefix, _, key = name.rpartition(".")
    return model.get_submodule(prefix), key


def copy_with(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A deep copy with `replace(name, tensor)` for each tensor. Tied tensors stay tied."""
    memo: dict[int, Any] = {}
    for name, tensor in named_tensors(model):
        if id(tensor) not in memo:
            memo[id(tensor)] = replace(name, tensor)
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for hook in hooks.values():
                # A hook's owner is shared: it is no part of the model, and may not be copyable.
                hook_owner = getattr(hook, "__self__", None)
                if hook_owner is not None and not isinstance(hook_owner, nn.Module):
                    memo[id(hook_owner)] = hook_owner
    return copy.deepcopy(model, memo)
