"""A model's modules, parameters and buffers by name, as the model changes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.wrappers import spreads_over_devices, wrapped_by

_CHILDREN = attrgetter("_modules")


class ModelIndex:
    """With `hides_parallel`, a module has the same name as the DDP or FSDP around it."""

    def __init__(self, model: nn.Module, *, hides_parallel: bool = False) -> None:
        self.model, self._hides_parallel = model, hides_parallel
        self.names: dict[nn.Module, str] = {}
        self._children: list[Any] | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Whether a module has been added or removed. If none has, no Python runs for each one."""
        if list(map(_CHILDREN, self.names)) == self._children:
            return False
        self.names = {module: name for name, module in self.model.named_modules()}
        if self._hides_parallel and any(map(spreads_over_devices, self.names)):
            self.names = {x: self._without(spreads_over_devices, n) for x, n in self.names.items()}
        # A TorchScript module's table is no dict, and never changes.
        self._children = [dict(x) if isinstance(x, dict) else x for x in map(_CHILDREN, self.names)]
        return True

    def parameters(self) -> dict[str, Tensor]:
        found: dict[Tensor, str] = {}
        for name, _, _, parameter in self._slots("_parameters"):
            found.setdefault(parameter, name)
        return {name: parameter for parameter, name in found.items()}

    def buffers(self) -> dict[str, Tensor]:
        """Not those of bool, which are masks."""
        return {name: buffer for name, _, _, buffer in self.buffer_slots()}

    def buffer_slots(self) -> list[tuple[str, nn.Module, str, Tensor]]:
        return [slot for slot in self._slots("_buffers") if slot[3].dtype != torch.bool]

    def devices(self) -> set[torch.device]:
        return {parameter.device for _, _, _, parameter in self._slots("_parameters")}

    def plain_name(self, name: str) -> str:
        """The name as it would be without any wrapper around the model or its parts."""
        return self._without(lambda _: True, name)

    def _without(self, is_hidden: Callable[[nn.Module], bool], name: str) -> str:
        """Leave out the parts that such wrappers add. Some may be missing already."""
        module, kept = self.model, []
        for part in name.split(".") if name else ():
            while part not in module._modules and spreads_over_devices(module):
                module = wrapped_by(module) or module
            # The table of a TorchScript module has no `get`.
            child = module._modules[part] if part in module._modules else None  # noqa: SIM401
            if child is None or child is not wrapped_by(module) or not is_hidden(module):
                kept.append(part)
            module = module if child is None else child
        return ".".join(kept)

    def _slots(self, attribute: str) -> Iterator[tuple[str, nn.Module, str, Any]]:
        for module, prefix in self.names.items():
            for key, tensor in getattr(module, attribute).items():
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    yield qualified(prefix, key), module, key, tensor


@contextmanager
def keeping_modes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Each module is in training or eval mode afterwards, as it was before."""
    modes = [(module, module.training) for module in modules]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def qualified(owner: str, key: str) -> str:
    return f"{owner}.{key}" if owner else key


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]
