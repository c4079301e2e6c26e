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
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # These are bits of CPython's `type.__flags__`.
PLAIN_VALUES = {int, float, bool, str, bytes, type(None)}


class Attribute(str):
    """A key that marks a container's child as an attribute, rather than an item."""


class _ContainerLayout(NamedTuple):
    """Where the instances of a container class store their children."""

    base: Any  # This is the built-in class that holds the items, or `object` if there are none.
    slots: dict[str, Any]


def stored_children(value: Any, attributes: bool = True) -> Children | None:
    """The items and attributes of a dict, list, tuple, other mapping or dataclass, or None."""
    kind: type = type(value)
    layout = None if type(kind).__hash__ is None else layout_of(kind)
    if layout is None:
        return None
    children: Children = []
    if layout.base in (list, tuple):
        children += enumerate(layout.base.__iter__(value))
    elif layout.base is not object:
        children += layout.base.items(value)
    if kind is not layout.base and (attributes or layout.base is object):
        with suppress(AttributeError):
            instance_dict = object.__getattribute__(value, "__dict__")
            children += [
                (Attribute(name), child)
                for name, child in dict.items(instance_dict)
                if type(name) is str
            ]
        for name, slot in layout.slots.items():
            with suppress(AttributeError):
                children.append((Attribute(name), slot.__get__(value)))
    return children


# A node holds a key, the value's id, its class and its number of children. The class is None for a
# leaf, and for a value that has appeared earlier in the tree.
_Node = tuple[Any, int, type | None, int]


class Outline:
    """A snapshot of a nested structure, which holds `keep(leaf)` in place of each leaf."""

    def __init__(self, tree: Any, keep: Callable[[Any], Any]) -> None:
        self._nodes: list[_Node] = []
        self.leaves: dict[int, Any] = {}
        seen: dict[int, Any] = {}

        # A value that appears twice is kept once, because identity can matter: attention takes
        # another code path if `query is key`.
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
        """Build new containers of the same classes, with `restore(kept)` for each kept leaf."""
        built = {
            identity: kept[:] if _is_plain_list(kept) else restore(kept)
            for identity, kept in self.leaves.items()
        }
        return _build(iter(self._nodes), built)[1]


def _build(nodes: Iterator[_Node], built: dict[int, Any]) -> tuple[Any, Any]:
    """Consume the nodes of one subtree, and return its key and its rebuilt value."""
    key, identity, kind, count = next(nodes)
    if kind is None:
        return key, built.get(identity)
    layout = layout_of(kind)
    assert layout is not None
    base = layout.base
    if base is not tuple:
        # The container is registered first, because its children may refer to it.
        built[identity] = base.__new__(kind)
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
    """Whether this is a list or tuple of plain values, such as token ids.

    Such lists can be long, so they are copied in one slice, without a node for each item.
    """
    return type(value) in (list, tuple) and set(map(type, value)) <= PLAIN_VALUES


@lru_cache(maxsize=1024)
def layout_of(kind: type) -> _ContainerLayout | None:
    """The layout of a container class, or None if its instances are treated as leaves."""
    classes = kind.__mro__[:-1]
    base = next((cls for cls in _BUILT_IN if cls in classes), object)
    if base is object:
        is_data = dataclasses.is_dataclass(kind) and not any(
            "__call__" in vars(parent) for parent in classes
        )
        if not (
            (is_data or issubclass(kind, Mapping)) and all(map(_is_written_in_python, classes))
        ):
            return None
    slots = {
        name: slot
        for cls in classes
        if "__slots__" in vars(cls) or cls is defaultdict
        for name, slot in vars(cls).items()
        if isinstance(slot, MemberDescriptorType)
    }
    return _ContainerLayout(base, slots)


def _is_written_in_python(kind: type) -> bool:
    is_struct = hasattr(kind, "n_sequence_fields")  # A structseq, as torch.max returns, is native.
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_struct
