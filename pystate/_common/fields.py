"""Checks what a stored JSON file holds against type annotations, and names the field at fault."""

import dataclasses
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
_UNIONS = types.UnionType, typing.Union
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_WORDS |= {list: "a list", dict: "an object", type(None): "null"}


class WrongField(ValueError):
    """Its text names the field."""


def read_fields(kind: type[T], data: Any) -> T:
    """`kind` is a dataclass or a TypedDict. A TypedDict keeps the keys that it does not declare."""
    return _read(kind, data, "")  # type: ignore[no-any-return]


def _read(hint: Any, value: Any, name: str) -> Any:
    if hint is Any:
        return value
    choices = typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else (hint,)
    # JSON does not tell 1.0 from 1.
    found = float if type(value) is int and float in choices else type(value)
    by_type = {_json_type(one): one for one in choices}
    if found not in by_type:
        wanted = " or ".join(_WORDS[one] for one in by_type)
        raise WrongField(f"{name or 'its content'} is {value!r:.40}, but must be {wanted}")
    hint = by_type[found]
    if found is list:
        return _read_list(hint, value, name)
    if found is dict:
        return _read_object(hint, value, name)
    return float(value) if found is float else value


def _json_type(hint: Any) -> type:
    kind = typing.get_origin(hint) or hint
    if issubclass(kind, (list, tuple)):
        return list
    return dict if issubclass(kind, dict) or dataclasses.is_dataclass(kind) else kind


def _read_list(hint: Any, items: list[Any], name: str) -> Any:
    if kind := typing.get_origin(hint):
        item = typing.get_args(hint)[0]
        return kind(_read(item, one, f"{name}[{index}]") for index, one in enumerate(items))
    hints = typing.get_type_hints(hint).values()  # It is a NamedTuple.
    if len(items) != len(hints):
        raise WrongField(f"{name} has {len(items)} items, but must have {len(hints)}")
    pairs = enumerate(zip(hints, items, strict=True))
    return hint._make(_read(own, one, f"{name}[{index}]") for index, (own, one) in pairs)


def _read_object(hint: Any, entries: dict[str, Any], name: str) -> Any:
    def place(key: str) -> str:
        return f"{name}[{key!r}]" if name else key

    if typing.get_origin(hint):
        item = typing.get_args(hint)[1]
        return {key: _read(item, one, place(key)) for key, one in entries.items()}
    if missing := [key for key in _required_keys(hint) if key not in entries]:
        raise WrongField(f"{place(missing[0])} is missing")
    hints = typing.get_type_hints(hint)
    read = {key: _read(hints[key], entries[key], place(key)) for key in hints if key in entries}
    return entries | read if typing.is_typeddict(hint) else hint(**read)


def _required_keys(hint: Any) -> list[str]:
    if typing.is_typeddict(hint):
        return sorted(hint.__required_keys__)
    fields, absent = dataclasses.fields(hint), dataclasses.MISSING
    return [one.name for one in fields if one.default is one.default_factory is absent]
