"""Registries, which map names to classes so that a config file can describe objects."""

import difflib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")

registry_mapper: dict[str, "Registry"] = {}
"""Every registry, by its namespace."""


class Registry:
    """A table of classes by name, so that a config file can say which one to build.

    Args:
        namespace: The key of this registry in `registry_mapper`. It replaces any registry that has
            the same key.

    Attributes:
        modules: The registered classes, by name.
    """

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.modules: dict[str, Any] = {}
        registry_mapper[namespace] = self

    def register(self, name: str | None = None) -> Callable[[T], T]:
        """Return a decorator that registers a class under `name`, or with None its own name."""

        def add(kind: Any) -> Any:
            self.modules[kind.__name__ if name is None else name] = kind
            return kind

        return add

    def get(self, name: str) -> Any:
        """Return the class that is registered under `name`.

        Raises:
            KeyError: The name is not registered. The error is a ValueError too.
        """
        if name not in self.modules:
            raise UnknownName(unknown_name(f"entry of {self.namespace}", name, self.modules))
        return self.modules[name]

    def __getitem__(self, name: str) -> Any:
        return self.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self.modules

    def build(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the class that is registered under `name` with `args` and `kwargs`."""
        return self.get(name)(*args, **kwargs)

    def build_single(self, item: Mapping[str, Any]) -> Any:
        """Build an object from `item`, a dict with a "name" and optional "args" and "kwargs"."""
        return self.build(item["name"], *item.get("args", ()), **item.get("kwargs", {}))

    def build_sequential(self, items: Iterable[Mapping[str, Any]]) -> nn.Sequential:
        """Build an `nn.Sequential` from `items`, each a dict as for `build_single`.

        A dict's optional "num" says how many separate modules to build from it.
        """
        return nn.Sequential(
            *(self.build_single(item) for item in items for _ in range(item.get("num", 1)))
        )


class UnknownName(KeyError, ValueError):
    """A failed look-up. Unlike a plain KeyError, it prints its message without quotes."""

    def __str__(self) -> str:
        return str(self.args[0])


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """The error message for an unknown name, which suggests the closest known one."""
    names = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), names, 1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"There is no {what} named {name!r}.{hint} The names are: {', '.join(names)}."


def load_json(path: str | os.PathLike[str]) -> Any:
    """Read the JSON file at `path`, and return its value.

    Raises:
        ValueError: The file does not hold JSON.
    """
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from None
