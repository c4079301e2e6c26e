"""Finds the variables and attributes of a script that hold tensors, and what those amount to.

It runs none of the script's code, and reads no tensor's values. Call it under `unobserved`.
"""

import inspect
import linecache
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pystate._common.distributed import CPU
from pystate._common.lines import NO_LINE, Line, is_outside_torch_and_pystate, is_user_code
from pystate._common.variables import variables_of
from pystate._instrument.containers import PLAIN_VALUES, stored_children
from pystate.kernels._unwrap import has_storage

_MAX_OBJECTS, _MAX_DEPTH, _MAX_FIELDS = 512, 3, 64
_ITEMS_SAMPLED, _MAX_NODES = 16, 4096
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
# A data set may fill a cache, which ends with its first epoch.
_NOT_ENTERED = type, ModuleType, FunctionType, Dataset, DataLoader, torch.optim.Optimizer
_LAST_SEQUENCE_NUMBER = 2**64 - 1  # A leaf's node has this one.


class Holder(NamedTuple):
    """A tensor with a graph, or a collection with tensors or arrays in its items."""

    name: str
    near: list[tuple[str, int]]
    """Lines of the objects and the frame that lead to it. Code near those may add to it."""
    length: int | None
    """It is None for a tensor."""
    nbytes: Counter[torch.device]
    """An estimate from some of its items, without what their graphs have saved."""
    node_numbers: list[int]
    """The sequence numbers of some nodes in its graphs, which tell how old those are."""

    @property
    def line(self) -> Line:
        """The nearest line that looks as if it adds to it."""
        word = re.findall(r"(?<![\w'])[A-Za-z_]\w*(?![\w'])", self.name)[-1]
        adding = (
            rf"\b{word}(\[.*\])?(\.(append|extend|add)\(|\s*\+=|\s*=.*\b{word}\b|\[.*\]\s*=[^=])"
        )
        for file, near in self.near:
            texts = (text.partition("#")[0] for text in linecache.getlines(file))
            numbers = [
                number
                for number, text in enumerate(texts, 1)
                if re.search(adding, text) and not text.rstrip(") \n").endswith(".item(")
            ]
            if numbers:
                return file, min(numbers, key=lambda number: abs(number - near))
        return NO_LINE


def find_holders(frames: Iterable[FrameType], modules: dict[nn.Module, str]) -> list[Holder]:
    """Search from the variables of these frames, the script's first, and from a model's modules."""
    outside = [x for x in frames if is_outside_torch_and_pystate(x.f_code.co_filename)]
    own = [frame for frame in outside if is_user_code(frame.f_code.co_filename)]
    pending: deque[tuple[str, Any, tuple[Any, ...]]] = deque()
    for frame in (
        *own,
        *(x for x in outside if x not in own and "-packages" in x.f_code.co_filename),
    ):
        variables = variables_of(frame) | (frame.f_globals if frame in own else {})
        pending += ((x, value, (frame,)) for x, value in variables.items() if x[:2] != "__")
    for module, prefix in modules.items():
        for key in vars(module).keys() - _OF_EVERY_MODULE:
            if type(value := vars(module)[key]) not in PLAIN_VALUES:
                name = ".".join(filter(None, ["model", prefix, key]))
                pending.append((name, value, (module, *own[:1])))

    holders: list[Holder] = []
    seen, opened = set(map(id, modules)), 0
    while pending:
        name, value, owners = pending.popleft()
        kind = type(value)
        if kind in PLAIN_VALUES or id(value) in seen or issubclass(kind, _NOT_ENTERED):
            continue
        seen.add(id(value))
        with suppress(RuntimeError):  # Another thread may be changing it.
            if (holder := _as_holder(name, value, owners)) is not None:
                holders.append(holder)
            if len(owners) <= _MAX_DEPTH and opened < _MAX_OBJECTS and (parts := _fields_of(value)):
                opened += 1
                pending += ((name + key, part, (value, *owners)) for key, part in parts)
    return holders


def _fields_of(value: Any) -> list[tuple[str, Any]]:
    if issubclass(type(value), dict):
        items = dict.items(value) if dict.__len__(value) <= _MAX_FIELDS else ()
        return [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    if issubclass(type(value), (Tensor, list, tuple)):
        return []
    fields = [*(stored_children(value) or ())]
    with suppress(AttributeError):
        fields += islice(object.__getattribute__(value, "__dict__").items(), 4 * _MAX_FIELDS)
        fields += (item for item in vars(type(value)).items() if type(item[1]) is list)
    return [(f".{key}", part) for key, part in fields if key not in _OF_EVERY_MODULE]


def _as_holder(name: str, value: Any, owners: tuple[Any, ...]) -> Holder | None:
    if type(value) is Tensor:
        numbers = list(_oldest_path(value.grad_fn))
        return (
            Holder(name, list(filter(None, map(_line_of, owners))), None, Counter(), numbers)
            if numbers
            else None
        )
    items = _items_of(value)
    sample = items[:: max(1, len(items) // _ITEMS_SAMPLED)] + items[-1:]
    storages: dict[int, tuple[torch.device, int]] = {}
    uses: Counter[int] = Counter()
    numbers = []
    for item in {id(item): item for item in sample}.values():
        own = {}
        for leaf in _leaves_of(item, 0):
            if type(leaf) is np.ndarray:
                own[id(leaf)] = CPU, leaf.nbytes
                continue
            storage = leaf.untyped_storage()
            own[storage.data_ptr()] = leaf.device, storage.nbytes()
            numbers += [leaf.grad_fn._sequence_nr()] if leaf.grad_fn else []
        storages |= own
        uses.update(own.keys())
    nbytes: Counter[torch.device] = Counter()
    for key, (device, size) in storages.items():  # Views of one tensor cost nothing more.
        nbytes[device] += size if uses[key] > 1 else size * len(items) // len(set(map(id, sample)))
    return (
        Holder(name, list(filter(None, map(_line_of, owners))), len(items), nbytes, numbers)
        if storages
        else None
    )


def _items_of(value: Any) -> list[Any]:
    """A deque with a limit cannot grow for ever."""
    kind = type(value)
    if issubclass(kind, list):
        return list.copy(value) if kind is not list else value
    if issubclass(kind, dict):
        return list(dict.values(value)) if dict.__len__(value) > _MAX_FIELDS else []
    return list(value) if kind is deque and value.maxlen is None else []


def _leaves_of(item: Any, depth: int) -> Iterator[Any]:
    kind = type(item)
    if kind is np.ndarray or (kind is Tensor and has_storage(item)):
        yield item
    elif (
        depth < 2 and kind not in PLAIN_VALUES and not issubclass(kind, (*_NOT_ENTERED, nn.Module))
    ):
        base: Any = next((x for x in (list, tuple) if issubclass(kind, x)), None)
        parts = base.__iter__(item) if base else (part for _, part in _fields_of(item))
        for part in islice(parts, _ITEMS_SAMPLED):
            yield from _leaves_of(part, depth + 1)


def _oldest_path(node: Any) -> Iterator[int]:
    """A running sum's graph is a chain, whose oldest branch leads back through all its steps."""
    for _ in range(_MAX_NODES):
        if node is None or (number := node._sequence_nr()) == _LAST_SEQUENCE_NUMBER:
            return
        yield number
        inputs = (one for one, _ in node.next_functions if one is not None)
        node = min(inputs, key=lambda one: one._sequence_nr(), default=None)


def _line_of(owner: Any) -> tuple[str, int] | None:
    if type(owner) is FrameType:
        return owner.f_code.co_filename, owner.f_lineno
    methods = (inspect.unwrap(x) for x in vars(type(owner)).values() if inspect.isfunction(x))
    return next(((x.__code__.co_filename, x.__code__.co_firstlineno) for x in methods), None)
