"""Keeps one call of an operation, so that it can be run again with different inputs."""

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

# Batch norm writes to these arguments, although its schema does not declare that. They are matched
# by name because instance norm passes copies of its buffers, whose storages are not known.
_UNDECLARED_WRITES = "running_mean", "running_var"


class RepeatableOp:
    """An operation with its inputs as they were before it ran. Create it before the call.

    `buffers` holds storages that the operation may write to without declaring it. `arguments` is
    the flattened arguments, `changed` the indices of those that may be written to, and `before` the
    arguments with those cloned.
    """

    def __init__(self, func: Any, args: Any, kwargs: Any, buffers: Container[Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.arguments, self._spec = torch_internals.tree_flatten((args, kwargs))
        declared = set(
            map(id, tensors_in(written_arguments(func, args, kwargs, _UNDECLARED_WRITES)))
        )
        self.changed = [
            index
            for index, value in enumerate(self.arguments)
            if (values := values_of(value)) is not None
            and (id(value) in declared or values.untyped_storage() in buffers)
        ]
        self.before = list(self.arguments)
        for index in self.changed:
            self.before[index] = self.arguments[index].clone()
        self._devices = [value.device for value in self.arguments if isinstance(value, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        self._random_state = get_random_state(self._devices) if is_random else None

    def outputs(self, result: Any, arguments: list[Any] | None = None) -> list[Tensor]:
        """Return all tensors that the call wrote. An in-place result appears twice."""
        changed = [(arguments or self.arguments)[index] for index in self.changed]
        return [*changed, *tensors_in(result)]

    def repeat(self, replace: Callable[[int, Any], Any]) -> list[Tensor] | None:
        """Run the operation again, with each argument replaced by `replace(index, argument)`.

        Return its outputs, or None if it cannot be repeated.
        """
        if any(isinstance(value, torch.Generator) for value in self.arguments):
            return None
        try:
            arguments = [replace(index, value) for index, value in enumerate(self.before)]
            for index in self.changed:
                arguments[index] = arguments[index].clone()
            args, kwargs = torch_internals.tree_unflatten(arguments, self._spec)
            with keeping_random_state(self._devices) if self._random_state else nullcontext():
                if self._random_state:
                    set_random_state(self._random_state, self._devices)
                return self.outputs(self.func(*args, **kwargs), arguments)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None
