"""Records the Python state that a model's forward can change, and restores it afterwards.

That state is everything reachable from the modules' attributes and the user's own classes, plus the
variables that hooks and the user's own methods refer to. The search does not enter most objects of
libraries, nor one that holds a thread, lock or queue, because other code may be using it.
"""

import ast
import copy
import random
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import IOBase
from itertools import count
from operator import is_not
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.lines import is_pystate_file, is_user_code

_CONTAINERS = list, bytearray, dict, set, deque, OrderedDict, defaultdict, Counter
_PLAIN_HOLDERS = SimpleNamespace, Namespace, torch.quasirandom.SobolEngine
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() | {"_compiled_call_impl"}
# Anything beyond these limits is taken to be data, not the state of a forward.
_MAX_CONTAINER_LENGTH = 100_000
_MAX_OBJECTS = 200_000
_THREADING_MODULES = {"threading", "_thread", "queue", "_queue", "concurrent.futures.thread"}
_UNSET = object()


class Counted(NamedTuple):
    """A number that a block has changed, with its values before and after."""

    scope: dict[Any, Any]
    name: Any
    before: float
    after: float


@contextmanager
def set_back(counters: Iterable[Counted]) -> Iterator[None]:
    """A context in which each number is as it would have been one such block earlier."""
    with ExitStack() as stack:
        for scope, name, before, after in counters:
            stack.callback(scope.__setitem__, name, before)
            scope[name] = before - (after - before)
        yield


class PythonState:
    """A context manager that records the state on entry, and on exit restores it and sets flags."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.had_drawn = False
        """Whether the block drew from a random generator that is part of the state."""
        self.had_new_tensors = False
        """Whether the block replaced a tensor in the state, such as an RNN's hidden state."""
        self.has_iterator = False
        """Whether the state holds one, which can be neither compared nor rewound."""
        self.changed: list[str] = []
        """The names of the other attributes and variables that the block has changed."""
        self.counters: list[Counted] = []
        self.tensors: list[Tensor] = []
        """The tensors in the state. Their values are not recorded."""
        self._restore_steps: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._is_user_class: dict[type, bool] = {}
        self._to_visit: deque[Any] = deque(modules)

    def __enter__(self) -> "PythonState":
        with torch_internals.DisableTorchFunction():
            while self._to_visit and len(self._seen) < _MAX_OBJECTS:
                if id(value := self._to_visit.popleft()) not in self._seen:
                    self._seen[id(value)] = value
                    self._record(value)
        return self

    def __exit__(self, *_: object) -> None:
        with torch_internals.DisableTorchFunction():
            while self._restore_steps:
                self._restore_steps.pop()()
        self._seen.clear()

    def _record(self, value: Any) -> None:
        """Record how to restore one object, and queue the objects that it refers to."""
        kind = type(value)
        self.has_iterator |= issubclass(kind, Iterator) and not issubclass(kind, (count, IOBase))
        if kind in (Tensor, nn.Parameter):
            if value.layout is torch.strided and not (value.is_nested or value.is_meta):
                self._restore_steps.append(partial(self._restore_data, value, value.data))
                self.tensors.append(value)
        elif kind is np.ndarray:
            if value.size <= _MAX_CONTAINER_LENGTH and value.flags.writeable:
                self._restore_steps.append(partial(_restore_array, value, value.copy()))
        elif kind in _CONTAINERS or kind is tuple:
            if len(value) <= _MAX_CONTAINER_LENGTH:
                self._to_visit += self._record_content(value)
        elif issubclass(kind, nn.Module):
            self._record_module(value)
        elif kind is FunctionType:
            self._record_function(value, is_hook=False)
        elif kind is MethodType:
            self._to_visit += value.__self__, value.__func__
        elif kind is partial:
            self._to_visit += value.func, value.args, value.keywords
        elif (state := _generator_state(value)) is not None:
            self._restore_steps.append(partial(self._restore_generator, value, state))
        elif self._record_class(kind) or kind in _PLAIN_HOLDERS:
            attributes, slots = getattr(value, "__dict__", {}), _slots_of(value)
            if _THREADING_MODULES.isdisjoint(
                type(part).__module__ for part in (*attributes.values(), *slots.values())
            ):
                self._to_visit += attributes, *slots.values()
                self._restore_steps += [partial(slot.__set__, value, slots[slot]) for slot in slots]

    def _record_class(self, kind: type) -> bool:
        """Record the user's own classes among a class's bases, and return whether there are any."""
        if kind not in self._is_user_class:
            own_classes = list(filter(_is_the_users, kind.__mro__))
            for base in own_classes:
                members = {name: member for name, member in vars(base).items() if name[:2] != "__"}
                self._restore_steps.append(partial(self._restore_class, base, members))
                self._to_visit += *members.values(), vars(base).get("__call__")
            self._is_user_class[kind] = bool(own_classes)
        return self._is_user_class[kind]

    def _record_content(self, container: Any) -> list[Any]:
        """Record a shallow copy of a container, and return its values."""
        content = copy.copy(container)
        if type(container) is not tuple:
            self._restore_steps.append(partial(self._restore_container, container, content))
        # A counter cannot be set back, so the block gets another that has come as far.
        for key, value in content.items() if isinstance(content, dict) else ():
            if type(value) is count:
                with suppress(ValueError):
                    container[key] = count(*ast.literal_eval(f"[{repr(value)[6:-1]}]"))
        return list(content.values() if isinstance(content, dict) else content)

    def _record_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._record_content(attributes)
        self._to_visit += [attributes[name] for name in attributes.keys() - _TORCH_ATTRIBUTES]
        self._to_visit += module._parameters.values()
        self._record_class(type(module))
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._to_visit.append(hook)
            if type(hook) is FunctionType and not is_pystate_file(hook.__code__.co_filename):
                self._record_function(hook, is_hook=True)

    def _record_function(self, function: FunctionType, is_hook: bool) -> None:
        """Record a hook's closure, and for the user's function its closure and globals."""
        is_own = is_user_code(function.__code__.co_filename)
        for cell in function.__closure__ or () if is_own or is_hook else ():
            with suppress(ValueError):  # The cell is still empty.
                self._restore_steps.append(partial(self._restore_cell, cell, cell.cell_contents))
                self._to_visit.append(cell.cell_contents)
        if is_own:
            scope = function.__globals__
            named = {name: scope[name] for name in function.__code__.co_names if name in scope}
            self._restore_steps.append(partial(self._rebind, scope, named))
            self._to_visit += *named.values(), function.__defaults__

    def _restore_data(self, tensor: Tensor, data: Tensor) -> None:
        """Undo an assignment to `.data`, which is not an operation that a dispatch mode sees."""
        if tensor.data_ptr() != data.data_ptr():
            tensor.data = data
            self.had_new_tensors = True

    def _rebind(self, scope: dict[Any, Any], values: dict[Any, Any]) -> None:
        for name, value in values.items():
            if (current := scope.get(name, _UNSET)) is not value:
                self.had_new_tensors |= _holds_tensors(value) and _holds_tensors(current)
                self._note_change(name, value, current)
                if {type(value), type(current)} <= {int, float} and value != current:
                    self.counters.append(Counted(scope, name, value, current))
                scope[name] = value

    def _note_change(self, name: Any, before: Any, after: Any) -> None:
        """A cache that is filled with the same value, or with a new object, changes no result."""
        if {type(before), type(after)} <= {bool, int, float, str} and before != after:
            self.changed.append(str(name))

    def _restore_cell(self, cell: CellType, value: Any) -> None:
        with suppress(ValueError):
            self.had_new_tensors |= cell.cell_contents is not value and _holds_tensors(value)
            self._note_change("a variable", value, cell.cell_contents)
        cell.cell_contents = value

    def _restore_container(self, container: Any, content: Any) -> None:
        # A dict is not cleared, because another thread must never find it empty.
        if isinstance(container, dict):
            for key in container.keys() - content.keys():
                del container[key]
            self._rebind(container, content)
        elif len(container) != len(content) or any(map(is_not, container, content)):
            self.changed.append(f"a {type(container).__name__}")
            container.clear()
            if isinstance(container, set):
                container.update(content)
            else:
                container.extend(content)

    def _restore_class(self, kind: type, members: dict[str, Any]) -> None:
        for name, member in members.items():
            if (current := vars(kind).get(name, _UNSET)) is not member:
                self._note_change(name, member, current)
                type.__setattr__(kind, name, member)

    def _restore_generator(self, generator: Any, state: Any) -> None:
        now = _generator_state(generator)
        self.had_drawn |= not now.equal(state) if type(now) is Tensor else repr(now) != repr(state)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, (np.random.RandomState, torch.Generator)):
            generator.set_state(state)
        else:
            generator.setstate(state)


def _slots_of(value: Any) -> dict[Any, Any]:
    slots = {}
    for base in filter(_is_the_users, type(value).__mro__):
        for slot in vars(base).values():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # The slot is still empty.
                    slots[slot] = slot.__get__(value)
    return slots


def _holds_tensors(value: Any) -> bool:
    parts = value if type(value) in (tuple, list) else [value]
    return any(issubclass(type(part), Tensor) for part in parts)


def _generator_state(value: Any) -> Any:
    """Return the state of a random generator, or None for any other value."""
    if type(value) is np.random.Generator:
        return value.bit_generator.state
    if type(value) in (np.random.RandomState, torch.Generator):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None


def _is_the_users(kind: type) -> bool:
    """Whether the user has written a class. In a notebook, its module has no file."""
    module = sys.modules.get(kind.__module__)
    if file := getattr(module, "__file__", None):
        return is_user_code(file)
    methods = (member for member in vars(kind).values() if type(member) is FunctionType)
    return kind.__module__ == "__main__" or any(
        is_user_code(method.__code__.co_filename) for method in methods
    )


def _restore_array(array: Any, before: Any) -> None:
    if array.shape == before.shape and array.tobytes() != before.tobytes():
        array[...] = before
