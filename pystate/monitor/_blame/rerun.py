"""One call of an operation, kept so that it can be run again with other values."""

from collections.abc import Callable, Container
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.nested import tensors_in
from pystate._common.randomness import get_random_state, keeping_random_state, set_random_state
from pystate._common.tracing import written_arguments
from pystate.monitor._blame.shadow import values_of

# Batch norm writes to these without saying so. Instance norm gives it copies of its buffers.
_UNDECLARED = "running_mean", "running_var"


class RepeatableOp:
    """Make it before the operation runs. `buffers` are storages that it may change unannounced."""

    def __init__(self, func: Any, args: Any, kwargs: Any, buffers: Container[Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.arguments, self._spec = torch_internals.tree_flatten((args, kwargs))
        declared = set(map(id, tensors_in(written_arguments(func, args, kwargs, _UNDECLARED))))
        self.changed = [
            index
            for index, value in enumerate(self.arguments)
            if (values := values_of(value)) is not None
            and (id(value) in declared or values.untyped_storage() in buffers)
        ]
        self.before = list(self.arguments)
        for index in self.changed:
            self.before[index] = self.arguments[index].clone()
        self._devices = [x.device for x in self.arguments if isinstance(x, Tensor)]
        draws = torch.Tag.nondeterministic_seeded in func.tags
        self._random = get_random_state(self._devices) if draws else None

    def outputs(self, result: Any, arguments: list[Any] | None = None) -> list[Tensor]:
        """All that it wrote. One that was changed in place and returned stands twice."""
        changed = [(arguments or self.arguments)[index] for index in self.changed]
        return [*changed, *tensors_in(result)]

    def repeat(self, replace: Callable[[int, Any], Any]) -> list[Tensor] | None:
        """Its outputs with `replace(index, argument)` for each argument; None if it cannot run."""
        if any(isinstance(x, torch.Generator) for x in self.arguments):
            return None
        try:
            arguments = [replace(index, value) for index, value in enumerate(self.before)]
            for index in self.changed:
                arguments[index] = arguments[index].clone()
            args, kwargs = torch_internals.tree_unflatten(arguments, self._spec)
            with keeping_random_state(self._devices) if self._random else nullcontext():
                if self._random:
                    set_random_state(self._random, self._devices)
                return self.outputs(self.func(*args, **kwargs), arguments)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None
