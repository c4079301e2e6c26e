"""Undoes all side effects of replaying a healthy step, so that the run stays bit-identical."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.nested import tensors_in
from pystate._common.tracing import OpLocation, written_arguments
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._blame.tracer import BlameTracer, CollectiveReached


class UndoTracer(BlameTracer):
    """Saves each tensor from before the replay that is written to, and each generator's state.

    `restore_weights` puts them back. Unlike its base class, it does not track non-finite values.
    """

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__(names)
        self.has_own_generator = False
        """Whether the step uses a generator of its own, whose earlier state is not known."""
        self._new_storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._generator_resets: list[Callable[[], Any]] = []

    def restore_weights(self) -> None:
        super().restore_weights()
        while self._generator_resets:
            self._generator_resets.pop()()

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if "c10d" in func.namespace:
            raise CollectiveReached("the model needs a collective, as SyncBatchNorm does.")
        self.saw_backward |= site.backward
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, torch.Generator):
                self.has_own_generator = True
                self._generator_resets.append(partial(arg.set_state, arg.get_state()))
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            for tensor in filter(has_storage, tensors_in(written_arguments(func, args, kwargs))):
                if tensor.untyped_storage() not in self._new_storages:
                    self._overwritten.append((tensor, tensor.clone()))
        result = func(*args, **kwargs)
        self._new_storages |= _storages_in(result) - _storages_in((args, kwargs))
        return result


@contextmanager
def with_stand_in_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Replaces each trainable parameter with a stand-in until the context ends.

    A stand-in shares the real parameter's memory, but not its gradient or its hooks, such as DDP's.
    """
    stand_ins: dict[int, nn.Parameter] = {}
    with ExitStack() as stack:
        for table in (module._parameters for module in modules):
            for key, real in table.items():
                # A TorchScript module's parameters are plain tensors.
                is_plain = type(real) in (nn.Parameter, Tensor)
                if real is not None and is_plain and real.requires_grad and real.is_leaf:
                    stack.callback(table.__setitem__, key, real)
                    with unobserved():
                        table[key] = stand_ins.setdefault(id(real), nn.Parameter(real.detach()))
                    vars(table[key]).update(vars(real))
        yield


def _storages_in(value: Any) -> set[Any]:
    return {tensor.untyped_storage() for tensor in tensors_in(value) if has_storage(tensor)}
