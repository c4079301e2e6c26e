"""Notes the Python state that a model's forward can change, and puts it back afterwards.

That is what the modules' attributes lead to, and the variables that their hooks and the user's own
methods name. An object is not opened if it is a library's or has a thread, as others may use it.
"""

import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import is_not
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.lines import is_pystates, is_users_own

_CONTAINERS = list, dict, set, deque, OrderedDict, defaultdict
_TORCHS_OWN = vars(nn.Module()).keys() | {"_compiled_call_impl"}
_LONGEST, _MOST_OBJECTS = 100_000, 200_000  # Anything larger is data, and no state of a forward.
_THREADING = {"threading", "_thread", "queue", "_queue", "concurrent.futures.thread"}
_UNSET = object()


class PythonState:
    """A context manager. Its two flags are set when it is left."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.had_drawn = False
        """A random generator among it had moved."""
        self.had_new_tensors = False
        """A tensor among it had been replaced, as the hidden state of a recurrent net is."""
        self._undoers: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._classes: dict[type, bool] = {}
        self._waiting: deque[Any] = deque(modules)

    def __enter__(self) -> "PythonState":
        with torch_internals.DisableTorchFunction():
            while self._waiting and len(self._seen) < _MOST_OBJECTS:
                if id(value := self._waiting.popleft()) not in self._seen:
                    self._seen[id(value)] = value
                    self._note(value)
        return self

    def __exit__(self, *_: object) -> None:
        with torch_internals.DisableTorchFunction():
            while self._undoers:
                self._undoers.pop()()
        self._seen.clear()

    def _note(self, value: Any) -> None:
        kind = type(value)
        if kind in (Tensor, nn.Parameter):
            if value.layout is torch.strided and not (value.is_nested or value.is_meta):
                self._undoers.append(partial(self._put_data_back, value, value.data))
        elif kind in _CONTAINERS or kind is tuple:
            if len(value) <= _LONGEST:
                self._waiting += self._note_content(value)
        elif issubclass(kind, nn.Module):
            self._note_module(value)
        elif kind is FunctionType:
            self._note_function(value, is_hook=False)
        elif kind is MethodType:
            self._waiting += value.__self__, value.__func__
        elif kind is partial:
            self._waiting += value.func, value.args, value.keywords
        elif (state := _state_of(value)) is not None:
            self._undoers.append(partial(self._rewind, value, state))
        elif self._note_class(kind) or kind is SimpleNamespace:
            own = getattr(value, "__dict__", {})
            if _THREADING.isdisjoint(type(one).__module__ for one in own.values()):
                self._waiting.append(own)

    def _note_class(self, kind: type) -> bool:
        """Returns whether it is the user's own."""
        if kind not in self._classes:
            self._waiting += (methods := _own_methods(kind))
            self._classes[kind] = bool(methods)
        return self._classes[kind]

    def _note_content(self, container: Any) -> list[Any]:
        content = copy.copy(container)
        if type(container) is not tuple:
            self._undoers.append(partial(self._refill, container, content))
        return list(content.values() if isinstance(content, dict) else content)

    def _note_module(self, module: nn.Module) -> None:
        own = vars(module)
        self._note_content(own)
        self._waiting += [own[name] for name in own.keys() - _TORCHS_OWN]
        self._waiting += module._parameters.values()
        self._note_class(type(module))
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._waiting.append(hook)
            if type(hook) is FunctionType and not is_pystates(hook.__code__.co_filename):
                self._note_function(hook, is_hook=True)

    def _note_function(self, function: FunctionType, is_hook: bool) -> None:
        is_own = is_users_own(function.__code__.co_filename)
        for cell in function.__closure__ or () if is_own or is_hook else ():
            with suppress(ValueError):  # It is still empty.
                self._undoers.append(partial(self._refill_cell, cell, cell.cell_contents))
                self._waiting.append(cell.cell_contents)
        if is_own:
            scope = function.__globals__
            named = {name: scope[name] for name in function.__code__.co_names if name in scope}
            self._undoers.append(partial(self._rebind, scope, named))
            self._waiting += *named.values(), function.__defaults__

    def _put_data_back(self, tensor: Tensor, data: Tensor) -> None:
        """An assignment to `.data` is no operation, so nothing else would notice it."""
        if tensor.data_ptr() != data.data_ptr():
            tensor.data, self.had_new_tensors = data, True

    def _rebind(self, scope: dict[Any, Any], values: dict[Any, Any]) -> None:
        for name, value in values.items():
            if (now := scope.get(name, _UNSET)) is not value:
                self.had_new_tensors |= _holds_tensors(value) and _holds_tensors(now)
                scope[name] = value

    def _refill_cell(self, cell: CellType, value: Any) -> None:
        with suppress(ValueError):
            self.had_new_tensors |= cell.cell_contents is not value and _holds_tensors(value)
        cell.cell_contents = value

    def _refill(self, container: Any, content: Any) -> None:
        if isinstance(container, dict):  # Another thread must never find it empty.
            for key in container.keys() - content.keys():
                del container[key]
            self._rebind(container, content)
        elif len(container) != len(content) or any(map(is_not, container, content)):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(content)

    def _rewind(self, generator: Any, state: Any) -> None:
        self.had_drawn |= repr(_state_of(generator)) != repr(state)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            generator.setstate(state)


def _own_methods(kind: type) -> list[FunctionType]:
    """Those that the user has written, in the class or its bases."""
    members = (one for base in kind.__mro__ for one in vars(base).values())
    functions = (one for one in members if type(one) is FunctionType)
    return [one for one in functions if is_users_own(one.__code__.co_filename)]


def _holds_tensors(value: Any) -> bool:
    parts = value if type(value) in (tuple, list) else [value]
    return any(issubclass(type(one), Tensor) for one in parts)


def _state_of(value: Any) -> Any:
    if type(value) is np.random.Generator:
        return value.bit_generator.state
    if type(value) is np.random.RandomState:
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None
