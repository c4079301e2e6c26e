"""Keeps one call of an operation, so that it can be run again with different inputs."""

from collections.abc import Callable, Container
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.nested import tensors_in
from pystate._common.pieces import Index
from pystate._common.randomness import get_random_state, keeping_random_state, set_random_state
from pystate._common.tracing import written_arguments
from pystate.monitor._blame.values import copy_of, indices_over, values_of

# These values replace non-finite inputs. Every function's domain contains at least one of them.
HARMLESS = 0.5, 2.0
# Batch norm writes to these arguments, although its schema does not declare that. They are matched
# by name because instance norm passes copies of its buffers, whose storages are not known.
_UNDECLARED_WRITES = "running_mean", "running_var"
_OVERWRITING = "aten::copy_", "aten::fill_", "aten::zero_"
_SOFTMAXES = "aten::_softmax", "aten::_log_softmax"


class RepeatableOp:
    """An operation with its inputs as they were before it ran. Create it before the call.

    `buffers` holds storages that the operation may write to without declaring it. `arguments` is
    the flattened arguments, `changed` the indices of those that may be written to, and `before` the
    arguments with those copied. An argument that is only overwritten is None in `before`.
    """

    def __init__(self, func: Any, args: Any, kwargs: Any, buffers: Container[Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.arguments, self._spec = torch_internals.tree_flatten((args, kwargs))
        written = []
        if func._schema.is_mutable or "norm" in func._schema.name:
            written = written_arguments(func, args, kwargs, _UNDECLARED_WRITES)
        declared = set(map(id, tensors_in(written)))
        self.changed = [
            index
            for index, value in enumerate(self.arguments)
            if (declared or buffers)
            and (values := values_of(value)) is not None
            and (id(value) in declared or values.untyped_storage() in buffers)
        ]
        self.before = list(self.arguments)
        for index in self.changed:
            is_overwritten = index == 0 and func._schema.name in _OVERWRITING
            self.before[index] = None if is_overwritten else copy_of(self.arguments[index])
        self._devices = [value.device for value in self.arguments if isinstance(value, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        self._random_state = get_random_state(self._devices) if is_random else None

    def outputs(self, result: Any, arguments: list[Any] | None = None) -> list[Tensor]:
        """Return all tensors that the call wrote. An in-place result appears twice."""
        changed = [(arguments or self.arguments)[index] for index in self.changed]
        return [*changed, *tensors_in(result)]

    def pieces(self, output: Tensor) -> list[Index]:
        """Return the parts of an output that can be repeated one by one, to save memory."""
        is_softmax = self.func._schema.name in _SOFTMAXES and self.args[1] in (-1, output.ndim - 1)
        is_separable = is_softmax or torch.Tag.pointwise in self.func.tags
        pieces: list[Index] = list(indices_over(output)) if is_separable else [()]
        return [()] if is_softmax and len(pieces[0]) == output.ndim else pieces

    def repeat(
        self, replace: Callable[[int, Any], Any], shape: torch.Size, piece: Index = ()
    ) -> list[Tensor] | None:
        """Run the operation again, with each argument replaced by `replace(index, argument)`.

        With a `piece` of an output that has this `shape`, the arguments are first cut to match.
        Return the outputs, or None if the operation cannot be repeated.
        """
        if any(isinstance(value, torch.Generator) for value in self.arguments):
            return None
        try:
            arguments = [
                replace(index, cut(value, shape, piece)) for index, value in enumerate(self.before)
            ]
            for index in self.changed:
                if self.before[index] is None:
                    arguments[index] = torch.empty_like(self.arguments[index])
                elif _shares_memory(arguments[index], self.before[index]):
                    arguments[index] = copy_of(arguments[index])
            args, kwargs = torch_internals.tree_unflatten(arguments, self._spec)
            with keeping_random_state(self._devices) if self._random_state else nullcontext():
                if self._random_state:
                    set_random_state(self._random_state, self._devices)
                return self.outputs(self.func(*args, **kwargs), arguments)
        except Exception:  # A kernel may refuse its new arguments in any way, or not fit.
            return None


def cut(value: Any, shape: torch.Size, piece: Index) -> Any:
    """Return the part of an operand or a mask that belongs to a piece of the output."""
    has_elements = piece and isinstance(value, Tensor) and value.ndim
    return value.expand(shape)[piece] if has_elements else value


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.is_sparse or first.untyped_storage() is second.untyped_storage()


def matching_output(outputs: list[Tensor] | None, index: int, values: Tensor) -> Tensor | None:
    """Return a trial's output at `index`, or None if it is missing or shaped unlike `values`."""
    other = values_of(outputs[index]) if outputs and index < len(outputs) else None
    return other if other is not None and other.shape == values.shape else None
