"""Opens and rebuilds the user's containers without running any of their methods.

A constructor or a `__getitem__` may fail, take time or draw random numbers. So the items are read
from the built-in base class, and the attributes from the instance itself.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

from pystate._common.nested import Children, walk

_BUILT_IN: tuple[Any, ...] = OrderedDict, dict, list, tuple
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # These are CPython's flags of a class.
_PLAIN_VALUES = {int, float, bool, str, bytes, type(None)}


class Attribute(str):
    """The key of an attribute among a container's children."""


class _ContainerLayout(NamedTuple):
    base: Any  # This is the built-in class that holds the items, or `object` if there are none.
    slots: dict[str, Any]


def stored_children(value: Any, attributes: bool = True) -> Children | None:
    """The items and attributes of a dict, list, tuple, other mapping or dataclass, or None."""
    kind: type = type(value)
    layout = None if type(kind).__hash__ is None else _layout_of(kind)
    if layout is None:
        return None
    children: Children = []
    if layout.base in (list, tuple):
        children += enumerate(layout.base.__iter__(value))
    elif layout.base is not object:
        children += layout.base.items(value)
    if kind is not layout.base and (attributes or layout.base is object):
        with suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
            children += [(Attribute(name), x) for name, x in dict.items(own) if type(name) is str]
        for name, slot in layout.slots.items():
            with suppress(AttributeError):
                children.append((Attribute(name), slot.__get__(value)))
    return children


# A node is a key, the value's id, its class and its number of children. The class is None for a
# leaf, and for a value that has stood before.
_Node = tuple[Any, int, type | None, int]


class Outline:
    """The structure of nested values as it is now, and `keep(leaf)` for each leaf."""

    def __init__(self, tree: Any, keep: Callable[[Any], Any]) -> None:
        self._nodes: list[_Node] = []
        self.leaves: dict[int, Any] = {}
        seen: dict[int, Any] = {}

        # A value that stands twice is kept once. Attention takes another path if query is key.
        def children_of(value: Any) -> Children | None:
            return None if id(value) in seen or _is_plain_list(value) else stored_children(value)

        for path, value, children in walk(tree, children_of):
            key = path[-1] if path else None
            if children is not None:
                self._nodes.append((key, id(value), type(value), len(children)))
            else:
                self._nodes.append((key, id(value), None, 0))
                if id(value) not in seen:
                    self.leaves[id(value)] = value[:] if _is_plain_list(value) else keep(value)
            seen[id(value)] = value

    def rebuild(self, restore: Callable[[Any], Any]) -> Any:
        """New containers of the same classes, around `restore(kept leaf)` for each leaf."""
        built = {n: x[:] if _is_plain_list(x) else restore(x) for n, x in self.leaves.items()}
        return _build(iter(self._nodes), built)[1]


def _build(nodes: Iterator[_Node], built: dict[int, Any]) -> tuple[Any, Any]:
    key, identity, kind, count = next(nodes)
    if kind is None:
        return key, built.get(identity)
    layout = _layout_of(kind)
    assert layout is not None
    base = layout.base
    if base is not tuple:
        built[identity] = base.__new__(kind)  # It comes first, as its children may refer to it.
    children = [_build(nodes, built) for _ in range(count)]
    items = [(name, child) for name, child in children if type(name) is not Attribute]
    if base is tuple:
        built[identity] = _new_tuple(kind, [child for _, child in items])
    container = built[identity]
    for name, child in children:
        if type(name) is Attribute and name in layout.slots:
            layout.slots[name].__set__(container, child)
        elif type(name) is Attribute:
            object.__getattribute__(container, "__dict__")[str(name)] = child
        elif base is list:
            list.append(container, child)
        elif base is not tuple:
            base.__setitem__(container, name, child)
    return key, container


def _new_tuple(kind: Any, items: list[Any]) -> Any:
    # A native class, such as torch.Size, can only be made by its own constructor.
    return tuple.__new__(kind, items) if _is_written_in_python(kind) else kind(items)


def _is_plain_list(value: Any) -> bool:
    """Token ids and the like are many, and are copied without a look at each."""
    return type(value) in (list, tuple) and set(map(type, value)) <= _PLAIN_VALUES


@lru_cache(maxsize=1024)
def _layout_of(kind: type) -> _ContainerLayout | None:
    classes = kind.__mro__[:-1]
    base = next((one for one in _BUILT_IN if one in classes), object)
    if base is object:
        is_data = dataclasses.is_dataclass(kind) and not any("__call__" in vars(c) for c in classes)
        if not (
            (is_data or issubclass(kind, Mapping)) and all(map(_is_written_in_python, classes))
        ):
            return None
    slots = {
        name: slot
        for one in classes
        if "__slots__" in vars(one) or one is defaultdict
        for name, slot in vars(one).items()
        if isinstance(slot, MemberDescriptorType)
    }
    return _ContainerLayout(base, slots)


def _is_written_in_python(kind: type) -> bool:
    is_struct = hasattr(kind, "n_sequence_fields")  # Such are the results of torch.max.
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_struct
