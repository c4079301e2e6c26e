"""Keeps a replay of a healthy run from leaving any trace, so that the run stays bit-identical."""

import copy
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import nn

from pystate._common.nested import tensors_in
from pystate._common.tracing import Site, written_arguments
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._blame.tracer import Blame, CollectiveReached

_TORCHS_OWN = vars(nn.Module()).keys()


class TracelessTracer(Blame):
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

    def run(self, site: Site, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    def keeping_attributes(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """A forward may count its calls, fill a cache, or draw from a generator that it holds."""
        with ExitStack() as stack:
            for own in map(vars, modules):
                stack.callback(_refill, own, dict(own))
                for value in (own[name] for name in own.keys() - _TORCHS_OWN):
                    if type(value) in (list, dict, set, deque):
                        stack.callback(_refill, value, copy.copy(value))
                    elif (state := _state_of(value)) is not None:
                        stack.callback(self._rewind, value, state)
            yield

    def _rewind(self, generator: Any, state: Any) -> None:
        self.has_own_generator |= repr(_state_of(generator)) != repr(state)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            generator.setstate(state)


@contextmanager
def with_stand_in_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """They share the memory of the real ones, but none of their hooks, such as DDP's."""
    stand_ins: dict[int, nn.Parameter] = {}
    with ExitStack() as stack:
        for table in (one._parameters for one in modules if isinstance(one._parameters, dict)):
            stack.callback(table.update, dict(table))
            for key, real in table.items():
                if type(real) is nn.Parameter and real.requires_grad:
                    with unobserved():
                        table[key] = stand_ins.setdefault(id(real), nn.Parameter(real.detach()))
                    vars(table[key]).update(vars(real))
        yield


def _storages_in(value: Any) -> set[Any]:
    return {one.untyped_storage() for one in tensors_in(value) if has_memory(one)}


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):  # Another thread must never find it empty.
        for key in container.keys() - content.keys():
            del container[key]
        container.update(content)
    elif len(container) != len(content) or any(map(is_not, container, content)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _state_of(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None
