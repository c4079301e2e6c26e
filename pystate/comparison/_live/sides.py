"""One of the two models, and how it is run without leaving a trace."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.model_index import ModelIndex
from pystate._common.nested import walk
from pystate._common.python_state import PythonState
from pystate._common.randomness import keeping_random_state
from pystate._common.wrappers import spreads_over_devices, wrapped_by
from pystate.comparison._live.leaves import items_or_attributes_of, leaves_of
from pystate.kernels._unwrap import has_memory
from pystate.monitor._live.calls import Interception, Listener, uncompile
from pystate.monitor._live.compiled import eagerly
from pystate.monitor._live.containers import Outline
from pystate.monitor._live.copies import copy_batch
from pystate.monitor._replay.traceless import with_stand_in_weights

Batch = tuple[tuple[Any, ...], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Side:
    model: nn.Module
    names: dict[nn.Module, str]
    """Its own, without any wrapper's part. Of a wrapper and its module, only the first is here."""
    keys: dict[nn.Module, str]
    """For those that are followed, the name in the reference."""
    is_eager: bool = True
    compilers: dict[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    """Each compiles that module's forward, for the time of a run."""
    uncompiled: nn.Module | None = None
    """A compiled module that runs eagerly for that time."""

    @classmethod
    def of(cls, model: nn.Module) -> "Side":
        while spreads_over_devices(model):  # DDP would wait for the other ranks.
            model = wrapped_by(model) or model
        model_index = ModelIndex(model)
        by_name = {model_index.plain_name(n): x for x, n in reversed(model_index.names.items())}
        outermost = {module: name for name, module in by_name.items()}
        names = {one: outermost[one] for one in model_index.names if one in outermost}
        # No Python runs when one TorchScript module calls another, and none allows hooks.
        followed = {
            x: n for x, n in names.items() if not (n and isinstance(x, torch.jit.ScriptModule))
        }
        return cls(model, names, followed)

    @cached_property
    def devices(self) -> list[torch.device]:
        tensors = (*self.model.parameters(), *self.model.buffers())
        return list(dict.fromkeys(one.device for one in tensors))

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """That of its first weight."""
        return next((x.dtype for x in self.model.parameters() if x.is_floating_point()), None)

    def own_batch(self, batch: Batch, other: "Side", backward: bool) -> Batch:
        """A copy. What lies on the other model's device, or has its dtype, gets this one's."""

        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
                return leaf
            is_moved = (
                self.devices and leaf.device in other.devices and leaf.device not in self.devices
            )
            dtype = self.dtype if leaf.dtype == other.dtype else None
            return leaf.detach().to(self.devices[0] if is_moved else None, dtype)

        copied = Outline(copy_batch(batch, other=_copy_of_object), convert).rebuild(
            lambda leaf: leaf
        )
        floats = (one for one in leaves_of(copied).values() if one.is_floating_point())
        if backward and (first := next(floats, None)) is not None and first.is_leaf:
            tracked = first.detach().requires_grad_().clone()  # The model may change it in place.
            copied = Outline(copied, lambda x: tracked if x is first else x).rebuild(lambda x: x)
        return tuple(copied[0]), copied[1]

    @contextmanager
    def isolated(self, listener: Listener, backward: bool) -> Iterator[None]:
        """Inside, the listener gets the calls of the followed modules."""
        modules = list(self.model.modules())
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(backward))
            stack.enter_context(keeping_random_state(self.devices))
            stack.enter_context(PythonState(modules))
            stack.enter_context(_with_stand_in_buffers(modules))
            if backward:
                stack.enter_context(with_stand_in_weights(modules))
            if self.is_eager:
                stack.enter_context(eagerly())
            # PythonState undoes these changes of the modules' attributes.
            for module, compiler in self.compilers.items():
                vars(module)["forward"] = compiler(module.forward)
            if self.uncompiled is not None:
                uncompile(self.uncompiled)
            interception = Interception(listener)
            for module in self.keys:
                interception.add(module)
                stack.callback(interception.remove, module)
            stack.callback(torch.clear_autocast_cache)
            yield


def _copy_of_object(leaf: Any) -> Any:
    """A model may write to an object that it is given, such as a cache of keys and values."""
    if isinstance(leaf, Tensor) or callable(leaf):
        return leaf
    held = (one for _, one, _ in walk(leaf, items_or_attributes_of) if isinstance(one, Tensor))
    # deepcopy refuses a tensor that is part of a graph.
    memo = {id(one): one.detach().clone() for one in held if not one.is_leaf}
    try:
        return copy.deepcopy(leaf, memo)
    except Exception as error:  # A class may raise anything to refuse a copy.
        raise ValueError(
            f"compare: the inputs hold a {type(leaf).__name__}, which cannot be copied for each "
            f"run ({error}). Let a module around the model hold it."
        ) from None


@contextmanager
def _with_stand_in_buffers(modules: list[nn.Module]) -> Iterator[None]:
    copies: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for module in modules:
            table, saved = module._buffers, dict(module._buffers.items())
            for key, buffer in reversed(saved.items()):
                stack.callback(table.__setitem__, key, buffer)
                if buffer is not None and buffer.layout is torch.strided:
                    table[key] = copies.setdefault(id(buffer), buffer.detach().clone())
            if isinstance(table, dict):  # Unlike TorchScript's, it can have gained a buffer.
                stack.callback(table.clear)
            weight = dict(module._parameters.items()).get("weight")
            if vars(module).get("max_norm") and weight is not None and has_memory(weight):
                stack.callback(weight.data.copy_, weight.data.clone())  # Its forward writes to it.
        yield
