"""Checks the content of a stored JSON file against type annotations, and names any bad field."""

import dataclasses
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
_UNIONS = types.UnionType, typing.Union
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TYPE_DESCRIPTIONS |= {list: "a list", dict: "an object", type(None): "null"}


class WrongField(ValueError):
    """A stored field is missing or invalid. The message names the field."""


def read_fields(kind: type[T], data: Any) -> T:
    """Validate JSON data as a dataclass or a TypedDict. A TypedDict keeps its undeclared keys."""
    return _read(kind, data, "")  # type: ignore[no-any-return]


def _read(hint: Any, value: Any, name: str) -> Any:
    if hint is Any:
        return value
    choices = typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else (hint,)
    # JSON does not tell 1.0 from 1.
    json_type = float if type(value) is int and float in choices else type(value)
    hints_by_json_type = {_json_type(choice): choice for choice in choices}
    if json_type not in hints_by_json_type:
        wanted = " or ".join(_TYPE_DESCRIPTIONS[choice] for choice in hints_by_json_type)
        raise WrongField(f"{name or 'its content'} is {value!r:.40}, but must be {wanted}")
    hint = hints_by_json_type[json_type]
    if json_type is list:
        return _read_list(hint, value, name)
    if json_type is dict:
        return _read_object(hint, value, name)
    return float(value) if json_type is float else value


def _json_type(hint: Any) -> type:
    """Return the Python type that `json.loads` gives for a value with this annotation."""
    kind = typing.get_origin(hint) or hint
    if issubclass(kind, (list, tuple)):
        return list
    return dict if issubclass(kind, dict) or dataclasses.is_dataclass(kind) else kind


def _read_list(hint: Any, items: list[Any], name: str) -> Any:
    if kind := typing.get_origin(hint):
        item_hint = typing.get_args(hint)[0]
        return kind(
            _read(item_hint, value, f"{name}[{index}]") for index, value in enumerate(items)
        )
    hints = typing.get_type_hints(hint).values()  # It is a NamedTuple.
    if len(items) != len(hints):
        raise WrongField(f"{name} has {len(items)} items, but must have {len(hints)}")
    pairs = enumerate(zip(hints, items, strict=True))
    return hint._make(
        _read(field_hint, value, f"{name}[{index}]") for index, (field_hint, value) in pairs
    )


def _read_object(hint: Any, entries: dict[str, Any], name: str) -> Any:
    def name_of(key: str) -> str:
        return f"{name}[{key!r}]" if name else key

    if typing.get_origin(hint):
        item_hint = typing.get_args(hint)[1]
        return {key: _read(item_hint, value, name_of(key)) for key, value in entries.items()}
    if missing := [key for key in _required_keys(hint) if key not in entries]:
        raise WrongField(f"{name_of(missing[0])} is missing")
    hints = typing.get_type_hints(hint)
    converted = {
        key: _read(hints[key], entries[key], name_of(key)) for key in hints if key in entries
    }
    return entries | converted if typing.is_typeddict(hint) else hint(**converted)


def _required_keys(hint: Any) -> list[str]:
    if typing.is_typeddict(hint):
        return sorted(hint.__required_keys__)
    return [
        field.name
        for field in dataclasses.fields(hint)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]
