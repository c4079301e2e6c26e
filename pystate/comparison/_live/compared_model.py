"""Describes one of the two compared models, and runs it without changing its state."""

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
from pystate._common.wrappers import is_parallel_wrapper, wrapped_by
from pystate._instrument.containers import Outline
from pystate._instrument.copies import copy_batch
from pystate._instrument.intercept import Interception, Listener, uncompile
from pystate._instrument.sandbox import sandbox
from pystate.comparison._live.leaves import items_or_attributes_of, leaves_of

Batch = tuple[tuple[Any, ...], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class ComparedModel:
    """The reference or the candidate, with the names of its modules and the way it is to run."""

    root: nn.Module
    names: dict[nn.Module, str]
    """Each module's name, without wrappers' prefixes. A wrapper stands for the module it wraps."""
    hooked: dict[nn.Module, str]
    """The modules whose calls are intercepted, each with its name in the reference."""
    is_eager: bool = True
    """Whether torch.compile is disabled during a run."""
    compilers: dict[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    """The modules whose forward is compiled during a run, each with the function that does it."""
    uncompiled: nn.Module | None = None
    """A compiled module that runs eagerly during a run."""

    @classmethod
    def of(cls, root: nn.Module) -> "ComparedModel":
        while is_parallel_wrapper(root):  # DDP would wait for the other ranks.
            root = wrapped_by(root) or root
        model_index = ModelIndex(root)
        # A wrapper and its module have the same plain name. In reverse order, the wrapper wins.
        by_name = {
            model_index.plain_name(name): module
            for module, name in reversed(model_index.names.items())
        }
        outermost = {module: name for name, module in by_name.items()}
        names = {module: outermost[module] for module in model_index.names if module in outermost}
        # No Python runs when one TorchScript module calls another, and none allows hooks.
        hooked = {
            module: name
            for module, name in names.items()
            if not (name and isinstance(module, torch.jit.ScriptModule))
        }
        return cls(root, names, hooked)

    @cached_property
    def devices(self) -> list[torch.device]:
        tensors = (*self.root.parameters(), *self.root.buffers())
        return list(dict.fromkeys(tensor.device for tensor in tensors))

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the first floating-point parameter."""
        dtypes = (weight.dtype for weight in self.root.parameters() if weight.is_floating_point())
        return next(dtypes, None)

    def copy_of_batch(self, batch: Batch, other_model: "ComparedModel", backward: bool) -> Batch:
        """Copies the batch to this model's device. The other model's dtype becomes this model's.

        With `backward`, the first floating-point tensor is made to require a gradient.
        """

        is_placed = any(not tensor.is_cpu for tensor in leaves_of(batch).values())

        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
                return leaf
            # Beside a tensor on this model's GPU, one on the CPU may have to be there, as lengths.
            is_foreign = leaf.device in other_model.devices or not (leaf.is_cpu and is_placed)
            moves = self.devices and leaf.device not in self.devices and is_foreign
            device = self.devices[0] if moves else None
            dtype = self.dtype if leaf.dtype == other_model.dtype else None
            return leaf.detach().to(device, dtype)

        copied = _map_leaves(convert, copy_batch(batch, other=_copy_of_object))
        floats = (tensor for tensor in leaves_of(copied).values() if tensor.is_floating_point())
        if backward and (first := next(floats, None)) is not None and first.is_leaf:
            # The clone is not a leaf, so the model may change it in place.
            tracked = first.detach().requires_grad_().clone()
            copied = _map_leaves(lambda leaf: tracked if leaf is first else leaf, copied)
        args, kwargs = copied
        return tuple(args), kwargs

    @contextmanager
    def isolated(self, listener: Listener, backward: bool) -> Iterator[None]:
        """Passes the hooked modules' calls to `listener`, and restores the model at exit."""
        modules = list(self.root.modules())
        with ExitStack() as stack:
            stack.enter_context(sandbox(modules, is_eager=self.is_eager))
            stack.enter_context(torch.set_grad_enabled(backward))
            # The sandbox undoes these changes of the modules' attributes.
            for module, compiler in self.compilers.items():
                vars(module)["forward"] = compiler(module.forward)
            if self.uncompiled is not None:
                uncompile(self.uncompiled)
            interception = Interception(listener)
            for module in self.hooked:
                interception.add(module)
                stack.callback(interception.remove, module)
            yield


def _map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    return Outline(batch, function).rebuild(lambda leaf: leaf)


def _copy_of_object(leaf: Any) -> Any:
    """Deep-copies an object such as a key-value cache, since the model may write to it."""
    if isinstance(leaf, Tensor) or callable(leaf):
        return leaf
    # deepcopy refuses a tensor that is part of a graph, so those are copied beforehand.
    memo = {
        id(value): value.detach().clone()
        for _, value, _ in walk(leaf, items_or_attributes_of)
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(leaf, memo)
    except Exception as error:  # A class may raise anything to refuse a copy.
        raise ValueError(
            f"compare: the inputs hold a {type(leaf).__name__}, which cannot be copied for each "
            f"run ({error}). Wrap the model in a module that holds this object."
        ) from None
