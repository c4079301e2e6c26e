"""Nested containers: mappings, lists and tuples, with anything else as a leaf."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

Path = tuple[Hashable, ...]
IsLeaf = Callable[[Any], bool] | None


class Flat(NamedTuple):
    """A structure by its paths, so that the order of a mapping's keys does not matter."""

    leaves: dict[Path, Any]
    containers: dict[Path, type]


def flatten(tree: Any, is_leaf: IsLeaf = None) -> Flat:
    """`is_leaf` picks containers that are not to be opened."""
    flat = Flat({}, {})
    _flatten_into(flat, tree, (), is_leaf)
    return flat


def rebuilder(
    tree: Any, is_leaf: IsLeaf = None, _path: Path = ()
) -> Callable[[Mapping[Path, Any]], Any]:
    """A function that makes this structure around other leaves. It keeps none of the present."""
    children = _children(tree, is_leaf)
    if children is None:
        return itemgetter(_path)
    parts = {key: rebuilder(child, is_leaf, (*_path, key)) for key, child in children}
    return partial(_rebuild, builder_like(tree), isinstance(tree, Mapping), parts)


def map_leaves(function: Callable[[Path, Any], Any], tree: Any) -> Any:
    """The same structure, with `function(path, leaf)` for each leaf."""
    mapped = {path: function(path, leaf) for path, leaf in flatten(tree).leaves.items()}
    return rebuilder(tree)(mapped)


def leaves(tree: Any, path: Path = (), _above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with the keys that lead to it. A container inside itself is skipped."""
    if not isinstance(tree, (list, tuple, Mapping)):
        yield path, tree
    elif id(tree) not in _above:
        _above = (*_above, id(tree))
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(child, (*path, key), _above)


def tensor_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    return ((own, leaf) for own, leaf in leaves(tree, path) if isinstance(leaf, Tensor))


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


def _children(tree: Any, is_leaf: IsLeaf) -> Iterable[tuple[Hashable, Any]] | None:
    if is_leaf is not None and is_leaf(tree):
        return None
    if isinstance(tree, (list, tuple)):
        return enumerate(tree)
    return tree.items() if isinstance(tree, Mapping) else None


def _flatten_into(flat: Flat, tree: Any, path: Path, is_leaf: IsLeaf) -> None:
    children = _children(tree, is_leaf)
    if children is None:
        flat.leaves[path] = tree
        return
    flat.containers[path] = type(tree)
    for key, child in children:
        _flatten_into(flat, child, (*path, key), is_leaf)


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
