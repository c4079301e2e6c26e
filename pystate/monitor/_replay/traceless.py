"""Keeps a replay of a healthy run from leaving any trace, so that the run stays bit-identical."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.nested import tensors_in
from pystate._common.tracing import OpLocation, written_arguments
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._blame.tracer import BlameTracer, CollectiveReached


class TracelessTracer(BlameTracer):
    """It follows no value. It undoes each write to memory that the replay has not made itself."""

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__(names)
        self.has_own_generator = False
        """The step draws from one whose earlier state is not known, so its result differs."""
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._generators: list[Callable[[], Any]] = []

    def restore_weights(self) -> None:
        super().restore_weights()
        while self._generators:
            self._generators.pop()()

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if "c10d" in func.namespace:
            raise CollectiveReached("the model needs a collective, as SyncBatchNorm does.")
        self.saw_backward |= site.backward
        for generator in (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)):
            self.has_own_generator = True
            self._generators.append(partial(generator.set_state, generator.get_state()))
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            for tensor in filter(has_memory, tensors_in(written_arguments(func, args, kwargs))):
                if tensor.untyped_storage() not in self._made:
                    self._overwritten.append((tensor, tensor.clone()))
        result = func(*args, **kwargs)
        self._made |= _storages_in(result) - _storages_in((args, kwargs))
        return result


@contextmanager
def with_stand_in_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """They share the memory of the real ones, but none of their hooks, such as DDP's."""
    stand_ins: dict[int, nn.Parameter] = {}
    with ExitStack() as stack:
        for table in (one._parameters for one in modules):
            for key, real in table.items():
                is_plain = type(real) in (nn.Parameter, Tensor)  # TorchScript has the latter.
                if real is not None and is_plain and real.requires_grad and real.is_leaf:
                    stack.callback(table.__setitem__, key, real)
                    with unobserved():
                        table[key] = stand_ins.setdefault(id(real), nn.Parameter(real.detach()))
                    vars(table[key]).update(vars(real))
        yield


def _storages_in(value: Any) -> set[Any]:
    return {one.untyped_storage() for one in tensors_in(value) if has_memory(one)}
