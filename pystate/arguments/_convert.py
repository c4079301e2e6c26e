"""Converts a value from a command line, a dict or a file to its field's declared type.

In this package, a "member" is one alternative of a union, or the type itself if it is no union.
"""

import ast
import dataclasses
import datetime
import difflib
import functools
import inspect
import itertools
import numbers
import os
import re
import reprlib
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin, is_typeddict

from pystate.arguments._fields import Field, fields_of, members_of
from pystate.arguments._files import load_json
from pystate.arguments._words import NULLS, Word, guess, read_bool, read_float, read_int

NoneType = type(None)
_CONCRETE_TYPES: dict[type, type] = {
    abc.Iterable: list,
    abc.Collection: list,
    abc.Sequence: list,
    abc.Set: set,
    abc.MutableSequence: list,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}
_COLLECTIONS = (list, tuple, set, frozenset)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class Mismatch(ValueError):
    """A value does not fit its type. The message names the value, and says what it must be."""


def convert(value: Any, hint: Any, name: str) -> Any:
    """Convert a value to the first member of `hint` that accepts it. Errors call it `name`."""
    members = sorted(members_of(hint), key=_precedence)
    if len(members) > 1 and sum(container_of(member) is not None for member in members) > 1:
        members.sort(key=lambda member: (_precedence(member), _precedence_by_items(member, value)))
    if not isinstance(value, Word):
        for member in members:
            if _has_type(value, member):
                return value
    inner_error = None
    for member in members:
        try:
            return _convert_to(member, value, members, name)
        except Mismatch as error:
            inner_error = inner_error or error
            # The value is clearly meant as a container, so it must not be accepted as text.
            if not isinstance(value, str) or re.match(r"""\s*[{[]\s*["']""", value):
                members[:] = [other for other in members if not _takes_any_text(other)]
        except (ArithmeticError, TypeError, ValueError):
            continue
    wanted = " or ".join(dict.fromkeys(map(_describe, members_of(hint))))
    advice = (
        " If it is text, put it in quotes." if str in members and isinstance(value, Word) else ""
    )
    raise inner_error or Mismatch(f"{name} is {show(value)}, but must be {wanted}.{advice}")


def convert_fields(fields: list[Field], values: Mapping[Any, Any], prefix: str = "") -> Any:
    """Return the constructor's arguments: the converted `values` whose keys are fields."""
    if missing := [prefix + f.name for f in fields if f.required and f.name not in values]:
        raise Mismatch(f"{', '.join(missing)} must be given: there is no default.")
    return {
        field.name: _convert_field(field, values[field.name], prefix + field.name)
        for field in fields
        if field.name in values
    }


def suggest(unknown: Iterable[Any], known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for each unknown name that is close to a known name."""
    names = {name.lower(): name for name in known}
    matches_by_key = {
        key: difflib.get_close_matches(str(key).lower(), names, 1) for key in list(unknown)[:9]
    }
    return "".join(
        f" Did you mean {names[matches[0]]!r} instead of {show(key)}?"
        for key, matches in matches_by_key.items()
        if matches
    )


def show(value: Any) -> str:
    """Return a shortened repr for an error message."""
    return _brief.repr(str(value) if isinstance(value, Word) else value)


def container_of(member: Any) -> Any:
    """Return the concrete list, tuple, set, frozenset or dict class for a type, or else None."""
    kind = get_origin(member) or member
    if not isinstance(kind, type):
        return None
    kind = dict if is_typeddict(kind) else _CONCRETE_TYPES.get(kind, kind)
    return kind if issubclass(kind, (*_COLLECTIONS, dict)) else None


def choices_of(member: Any) -> list[Any] | None:
    """Return the values of a Literal or the members of an Enum, or None for any other type."""
    if get_origin(member) is Literal:
        return list(get_args(member))
    return list(member) if _is_subclass(member, Enum) else None


def _convert_field(field: Field, value: Any, name: str) -> Any:
    """Convert a value for a field, following the `const`, `nargs` and `choices` in its metadata."""
    if value is None and field.default is None:
        return None  # as in `path: str = None`
    hint = field.hint
    if members_of(hint) in ([str, NoneType], [NoneType, str]) and _is_true_or_false(value):
        hint = bool  # as in `resume_from_checkpoint: true`
    elif isinstance(field.metadata.get("const"), bool) and isinstance(guess(value), bool):
        hint = bool  # The bare flag gives a bool, whatever the declared type.
    elif field.metadata.get("nargs") not in (None, "?") and not any(
        map(container_of, members_of(hint))
    ):
        hint = list[hint]  # type: ignore[valid-type]
    result = convert(value, hint, name)
    if (
        (choices := field.metadata.get("choices"))
        and result is not None
        and result != field.default
    ):
        for item in result if isinstance(result, _COLLECTIONS) else [result]:
            if item not in list(choices):
                raise Mismatch(f"{name} is {show(item)}, but must be one of {list(choices)}.")
    return result


def _is_true_or_false(value: Any) -> bool:
    is_spelt_out = isinstance(value, Word) and value.lower() in ("true", "false")
    return is_spelt_out or isinstance(value, bool)


def _precedence(member: Any) -> int:
    """Rank a union's member. More specific types are tried first, whatever the declared order."""
    if choices_of(member) is not None:
        return 0
    if _takes_any_text(member):
        return 9 if member is str else 8
    if kind := container_of(member):
        return 5 if issubclass(kind, dict) else 6
    return {NoneType: 1, int: 2, float: 3, bool: 4}.get(member, 7)


def _precedence_by_items(member: Any, value: Any) -> tuple[Any, ...]:
    """Rank the containers in a union such as `list[str] | list[int]` by how the items fit."""
    if container_of(member) is None:
        return ()
    items = [_precedence(item_type) for hint in get_args(member) for item_type in members_of(hint)]
    return not _fits(value, member), items or [_precedence(Any)], str(member)


def _fits(value: Any, hint: Any) -> bool:
    """Return whether no scalar in the value needs conversion. A `Word` is judged by its look."""
    members = members_of(hint)
    if len(members) > 1:
        return any(_fits(value, member) for member in members)
    kind, hints = container_of(members[0]), get_args(members[0])
    if kind is None:
        with suppress(ValueError):
            return hint is Any or _has_type(guess(value), members[0])
        return False
    if issubclass(kind, dict):
        key_hint, item_hint = hints if len(hints) == 2 else (Any, Any)
        return isinstance(value, Mapping) and all(
            _fits(key, key_hint) and _fits(item, item_hint) for key, item in value.items()
        )
    items = value if isinstance(value, _COLLECTIONS) else [value]
    item_hints = [argument for argument in hints if argument is not Ellipsis] or [Any]
    return all(map(_fits, items, itertools.cycle(item_hints)))


def _takes_any_text(member: Any) -> bool:
    return member in (str, Any, object, os.PathLike) or _is_subclass(member, PurePath)


def _is_subclass(member: Any, base: type) -> bool:
    return get_origin(member) is None and isinstance(member, type) and issubclass(member, base)


def _has_type(value: Any, member: Any) -> bool:
    if member in (Any, object) or container_of(member) or not _is_subclass(member, object):
        return False
    with suppress(TypeError):  # isinstance cannot check a protocol, so the value is accepted.
        return isinstance(value, member) and (member is bool or not isinstance(value, bool))
    return True


def _convert_to(member: Any, value: Any, members: list[Any], name: str) -> Any:
    """Convert a value to one member of a union.

    A bad item inside the value raises a Mismatch. A value of the wrong kind raises a plain error.
    """
    text = value if isinstance(value, str) and not isinstance(value, Enum) else None
    if (choices := choices_of(member)) is not None:
        return _choose(choices, value)
    if member is NoneType:
        if text is None or text.lower() not in NULLS or _holds_text(members):
            raise ValueError
        return None
    if member in (bool, int, float):
        return _to_number(member, value, members)
    if member is str:
        return _to_text(value)
    if kind := container_of(member):
        is_mapping = issubclass(kind, dict)
        if isinstance(value, str) and value.lstrip().startswith("{" if is_mapping else ("[", "(")):
            value = _read_literal(value, name)
        elif isinstance(value, str) and any(map(_takes_any_text, members)):
            raise ValueError
        to_container = _to_mapping if is_mapping else _to_collection
        return to_container(kind, get_args(member), value, name)
    if text is not None and (inspect.isroutine(member) or isinstance(member, functools.partial)):
        return _call(member, str(text))  # argparse calls a `type` function in the same way.
    if member in (Any, object) or not _is_subclass(member, object):
        return guess(value)
    if dataclasses.is_dataclass(member) and isinstance(member, type):
        return _to_dataclass(member, value if text is None else _read_literal(text, name), name)
    if member is os.PathLike:
        return _to_text(value)
    if issubclass(member, (datetime.date, datetime.time)):
        return member.fromisoformat(str(value))
    return _call(member, _to_text(value))


def _call(reader: Callable[[str], Any], text: str) -> Any:
    try:
        return reader(text)
    except Exception as error:  # A user's class, or torch.device, may raise anything.
        raise ValueError from error


def _holds_text(members: list[Any]) -> bool:
    """Whether "None" could be meant as a word, as in `--report_to none`."""
    return str in members or any(
        container_of(member) is list and get_args(member) in ((), (str,)) for member in members
    )


def _choose(choices: list[Any], value: Any) -> Any:
    """Return the choice that matches the value: by equality first, then by its text or name."""
    values = [choice.value if isinstance(choice, Enum) else choice for choice in choices]
    plain = value.value if isinstance(value, Enum) else value
    readings = [str(plain), guess(Word(plain))] if isinstance(plain, str) else [plain]
    for reading in readings:
        for choice, choice_value in zip(choices, values, strict=True):
            if (
                isinstance(reading, bool) == isinstance(choice_value, bool)
                and reading == choice_value
            ):
                return choice
    for choice, choice_value in zip(choices, values, strict=True):
        if str(plain) in (str(choice_value), getattr(choice, "name", choice_value)):
            return choice
    raise ValueError


def _to_number(member: type, value: Any, members: list[Any]) -> Any:
    if not isinstance(value, str):
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy scalar
            value = value.item()
        if not isinstance(value, numbers.Real) or (isinstance(value, bool) and member is not bool):
            raise ValueError
        if member is not float and member(value) != value:
            raise ValueError
        return member(value)
    accepts_text = any(map(_takes_any_text, members))
    if member is bool:
        return read_bool(value, letters=not accepts_text)
    if member is int:
        return read_int(value, exact=accepts_text or float in members)
    return read_float(value)


def _to_text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # As text, "false" would count as true.
    if _is_true_or_false(value) or not isinstance(value, (str, numbers.Real)):
        raise ValueError
    return str(value)


def _read_literal(text: str, name: str) -> Any:
    """Parse a container that is written as JSON or as a Python literal."""
    try:
        return load_json(text)
    except ValueError as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text.strip())
        raise Mismatch(f"{name} is {show(text)}: {error}") from None


def _to_collection(kind: Any, hints: tuple[Any, ...], value: Any, name: str) -> Any:
    has_fixed_length = issubclass(kind, tuple) and hints and hints[-1] is not Ellipsis
    if (
        isinstance(value, str)
        and issubclass(kind, tuple)
        and (has_fixed_length or hints[:1] != (str,))
    ):
        value = [Word(part.strip()) for part in value.removesuffix(",").split(",")]
    elif isinstance(value, (str, numbers.Real, os.PathLike, Enum)):
        value = [value]
    elif isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise ValueError
    items = list(value)
    if has_fixed_length and len(items) != len(hints):
        raise Mismatch(
            f"{name} must have {len(hints)} values, but has {len(items)}: {show(items)}."
        )
    converted = [
        convert(item, hints[index if has_fixed_length else 0] if hints else Any, f"{name}[{index}]")
        for index, item in enumerate(items)
    ]
    return getattr(kind, "_make", kind)(converted)


def _to_mapping(kind: Any, hints: tuple[Any, ...], value: Any, name: str) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError
    key_hint, item_hint = hints if len(hints) == 2 else (Any, Any)
    converted = {
        convert(key, key_hint, f"a key of {name}"): convert(item, item_hint, f"{name}[{show(key)}]")
        for key, item in value.items()
    }
    if len(converted) < len(value):
        raise Mismatch(f"{name} has keys that mean the same: {show(list(value))}. Remove one.")
    return converted if kind is dict else kind(converted)


def _to_dataclass(kind: type, value: Any, name: str) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError
    fields = fields_of(kind, strict=False)
    names = [field.name for field in fields]
    if unknown := [key for key in value if key not in names]:
        raise Mismatch(f"{name} has no field {show(unknown[0])}.{suggest(unknown, names)}")
    arguments = convert_fields(fields, value, f"{name}.")
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise Mismatch(f"{name}: {error}") from error


def _describe(member: Any) -> str:
    """Say in words what a type accepts, for an error message."""
    if (choices := choices_of(member)) is not None:
        return (
            f"one of {[choice.value if isinstance(choice, Enum) else choice for choice in choices]}"
        )
    if kind := container_of(member):
        return "a mapping" if issubclass(kind, dict) else "a list"
    known = {
        NoneType: "None",
        bool: "true or false",
        int: "a whole number",
        float: "a number such as 0.5 or 1e-4",
        str: "text",
    }
    if inspect.isroutine(member):
        return f"what {member.__name__}() accepts"
    return known.get(member) or f"a {getattr(member, '__name__', member)}"
