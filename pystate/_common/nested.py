"""Nested containers: mappings, lists and tuples, with anything else as a leaf."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

Path = tuple[Hashable, ...]
Children = list[tuple[Any, Any]]  # each under its key or index
Opener = Callable[[Any], Children | None]
IsLeaf = Callable[[Any], bool] | None


class Flat(NamedTuple):
    """A structure by its paths, so that the order of a mapping's keys does not matter."""

    leaves: dict[Path, Any]
    containers: dict[Path, type]


def items_of(value: Any) -> Children | None:
    """The children of a mapping, list or tuple, as its own methods give them. None for a leaf."""
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, Mapping) else None


def walk(
    tree: Any, children_of: Opener = items_of, path: Path = ()
) -> Iterator[tuple[Path, Any, Children | None]]:
    """Yield each value, before those inside it, with the keys that lead to it and its children.

    `children_of` says what counts as a container. A container inside itself is a leaf.
    """
    waiting: list[tuple[Path, Any, tuple[int, ...]]] = [(path, tree, ())]
    while waiting:
        path, value, above = waiting.pop()
        children = None if id(value) in above else children_of(value)
        yield path, value, children
        if children:
            above = (*above, id(value))
            waiting += [((*path, key), child, above) for key, child in reversed(children)]


def flatten(tree: Any, is_leaf: IsLeaf = None) -> Flat:
    """`is_leaf` picks containers that are not to be opened."""
    flat = Flat({}, {})
    for path, value, children in walk(tree, _opener(is_leaf)):
        if children is None:
            flat.leaves[path] = value
        else:
            flat.containers[path] = type(value)
    return flat


def rebuilder(tree: Any, is_leaf: IsLeaf = None) -> Callable[[Mapping[Path, Any]], Any]:
    """A function that makes this structure around other leaves. It keeps none of the present."""
    builders: list[Any] = []
    # Backwards, so that the builders of a container's children are on top of the stack.
    for path, value, children in reversed(list(walk(tree, _opener(is_leaf)))):
        if children is None:
            builders.append(itemgetter(path))
        else:
            parts = {key: builders.pop() for key, _ in children}
            keyed = isinstance(value, Mapping)
            builders.append(partial(_rebuild, builder_like(value), keyed, parts))
    return builders.pop()  # type: ignore[no-any-return]


def map_leaves(function: Callable[[Path, Any], Any], tree: Any) -> Any:
    """The same structure, with `function(path, leaf)` for each leaf."""
    mapped = {path: function(path, leaf) for path, leaf in flatten(tree).leaves.items()}
    return rebuilder(tree)(mapped)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with the keys that lead to it."""
    return ((own, x) for own, x, children in walk(tree, path=path) if children is None)


def tensor_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    return ((own, leaf) for own, leaf in leaves(tree, path) if isinstance(leaf, Tensor))


def tensors_in(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else [leaf for _, leaf in tensor_leaves(tree)]


def items_or_fields_of(value: Any) -> Children | None:
    """As `items_of`, but a dataclass is opened too."""
    if (items := items_of(value)) is not None or not is_dataclass(type(value)):
        return items
    return [(one.name, getattr(value, one.name, None)) for one in fields(value)]


def is_cache(value: Any) -> bool:
    """Whether it is one of transformers' caches of keys and values, which is never opened."""
    return type(value).__name__.endswith("Cache")


def tensors_with_fields(tree: Any) -> Iterator[tuple[Path, Tensor]]:
    return ((path, x) for path, x, _ in walk(tree, items_or_fields_of) if isinstance(x, Tensor))


def batch_tensors(args: Any, kwargs: Any) -> list[tuple[str, Tensor]]:
    """Those of a call, under names such as ``args[0]`` and ``kwargs['labels']``."""
    trees = {"args": args, "kwargs": kwargs}
    return [(describe_path(n, path), x) for n in trees for path, x in tensor_leaves(trees[n])]


def describe_path(root: str, path: Path) -> str:
    """Spell a path as Python would index it: ``output[0]['logits']``."""
    return root + "".join(f"[{key!r}]" for key in path)


def builder_like(container: Any) -> Callable[[Any], Any]:
    """A function that makes a container of the same type from a list, or for a mapping a dict.

    It keeps no reference to `container`. A type that cannot be made that way gives a plain one.
    """
    kind: Any = type(container)
    if kind in (list, tuple, dict):
        return kind  # type: ignore[no-any-return]
    if isinstance(container, defaultdict):
        return partial(_build, partial(kind, container.default_factory), dict)
    if isinstance(container, Mapping):
        # A ModelOutput is a dataclass too, and its constructor takes the fields.
        return partial(_build, partial(_by_keyword, kind) if is_dataclass(kind) else kind, dict)
    plain = tuple if isinstance(container, tuple) else list
    return partial(_build, getattr(kind, "_make", kind), plain)


def _opener(is_leaf: IsLeaf) -> Opener:
    return items_of if is_leaf is None else lambda x: None if is_leaf(x) else items_of(x)


def _rebuild(build: Any, keyed: bool, parts: dict[Any, Any], values: Mapping[Path, Any]) -> Any:
    children = {key: part(values) for key, part in parts.items()}
    return build(children if keyed else list(children.values()))


def _by_keyword(kind: Any, items: dict[str, Any]) -> Any:
    return kind(**items)


def _build(construct: Callable[[Any], Any], plain: type, items: Any) -> Any:
    try:
        built = construct(items)
    except (TypeError, ValueError):
        return plain(items)
    # A constructor of the user's own may have taken its argument for something else.
    holds_them = built.keys() == items.keys() if plain is dict else len(built) == len(items)
    return built if holds_them else plain(items)
