"""Turns a field into argparse options. For the common types they match transformers' options."""

import re
from argparse import Action, ArgumentError, ArgumentTypeError
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import MISSING
from enum import Enum
from pathlib import PurePath
from typing import Any, get_args, get_origin

from pystate.arguments._convert import Mismatch, NoneType, choices_of, container_of, convert
from pystate.arguments._fields import Field, members_of
from pystate.arguments._words import Word, read_bool

# Only these keys go to argparse, because metadata may also hold keys for other libraries.
_ARGPARSE_KEYS = ("action", "choices", "const", "help", "metavar", "nargs", "required")

Option = tuple[list[str], dict[str, Any]]


def options_for(field: Field, all_names: Collection[str]) -> Iterator[Option]:
    """Yield the arguments of `add_argument` for the field, and for its `--no_` flag if any."""
    given = {key: value for key, value in field.metadata.items() if key in _ARGPARSE_KEYS}
    if given.get("help") is not None:
        given["help"] = _escape_help(given["help"])
    members = [member for member in members_of(field.hint) if member is not NoneType] or [NoneType]
    options = _parsing_options(field, members) | given
    if given.get("action") in ("store_true", "store_false", "store_const", "count"):
        options = given.copy()

    if field.default is not MISSING:
        options["default"] = field.default
    elif field.default_factory is not MISSING:
        options["default"] = field.default_factory()
    elif members != [bool]:
        options["required"] = True
    elif field.hint is bool:
        options["default"] = False

    aliases = field.metadata.get("aliases", [])
    aliases = [aliases] if isinstance(aliases, str) else aliases
    yield list(dict.fromkeys([*_flags(field.name), *aliases])), options
    if field.default is True and bool in members and f"no_{field.name}" not in all_names:
        negative = {"action": "store_false", "dest": field.name, "default": False}
        yield _flags(f"no_{field.name}"), {**negative, "help": given.get("help")}


def string_to_bool(text: Any) -> bool:
    try:
        return text if isinstance(text, bool) else read_bool(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} must be true or false, yes or no, 1 or 0") from None


def _flags(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _parsing_options(field: Field, members: list[Any]) -> dict[str, Any]:
    """Return the `add_argument` keywords that turn the option's words into its value."""
    only_member = members[0] if len(members) == 1 else None
    options: dict[str, Any] = {"nargs": "?", "const": True} if bool in members else {}
    if (choices := choices_of(only_member)) is not None:
        values = [choice.value if isinstance(choice, Enum) else choice for choice in choices]
        return {
            "choices": values if get_origin(only_member) is None else get_args(only_member),
            "type": _choice_function(only_member),
        }
    if container_of(only_member) is list:
        (item,) = get_args(only_member) or (str,)
        if not container_of(item):
            return {"nargs": "+", "type": _type_function(item, field.name)}
    if any(
        container_of(member) and not issubclass(container_of(member), dict) for member in members
    ):
        return {"nargs": "*" if options else "+", "action": _joining_action(field)}
    return options | {
        "type": _type_function(field.hint if only_member is None else only_member, field.name)
    }


def _type_function(hint: Any, name: str) -> Callable[[str], Any]:
    """Return argparse's `type` for an option that takes one word at a time."""
    if hint in (int, float, str) or (isinstance(hint, type) and issubclass(hint, PurePath)):
        return hint  # type: ignore[no-any-return]
    if hint in (bool, Any):
        return string_to_bool if hint is bool else str

    def read(text: str) -> Any:
        try:
            return _read_word(text, hint, name)
        except Mismatch as error:
            raise ArgumentTypeError(str(error)) from None

    return read


def _read_word(text: str, hint: Any, name: str) -> Any:
    try:
        return convert(text if isinstance(text, Enum) else Word(text), hint, name)
    except Mismatch:
        if text.lower() in ("true", "false"):  # A command line has no quotes to mark it as text.
            return convert(text, hint, name)
        raise


def _choice_function(hint: Any) -> Callable[[str], Any]:
    """Return argparse's `type` for a Literal or an Enum.

    For an Enum it gives the member's value, as in transformers. It returns an unknown word
    unchanged, for argparse to reject.
    """

    def pick(text: str) -> Any:
        try:
            choice = _read_word(text, hint, "")
        except Mismatch:
            return text
        return choice.value if isinstance(choice, Enum) and get_origin(hint) is None else choice

    return pick


def _joining_action(field: Field) -> type[Action]:
    """Return an argparse action for a type, such as a tuple, whose words are converted together."""
    members = members_of(field.hint)
    # In a union of str and a list, a single word becomes whichever of the two transformers gives.
    one_word_is_list = str in members and not (NoneType in members and members[1] is str)

    class Join(Action):
        def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
            try:
                setattr(namespace, self.dest, read([words] if isinstance(words, str) else words))
            except Mismatch as error:
                raise ArgumentError(self, str(error)) from None

    def read(words: list[str] | None) -> Any:
        if words is None:
            return None
        if not words:
            return True if bool in members else convert([], *target)
        if len(words) > 1:
            items = [word.removesuffix(",") if strips_commas else word for word in words]
            if has_several_containers:  # The types that the words look like pick the container.
                with suppress(Mismatch):
                    return convert(list(map(Word, items)), *target)
            return convert(items, *target)
        try:
            value = _read_word(words[0], *target)
        except Mismatch:
            if not words[0].startswith(("[", "(")):
                raise
            return convert(words, *target)  # The word is one item, which is itself a container.
        if one_word_is_list and type(value) is str:
            try:
                return convert(words, *target)
            except Mismatch:
                pass
        return value

    target = field.hint, field.name
    strips_commas = all(str not in get_args(member) for member in members)
    has_several_containers = sum(container_of(member) is not None for member in members) > 1
    return Join


def _escape_help(help: Any) -> str:
    """Escape each stray %. argparse treats help as a format string, and crashes on "10% of"."""
    text = " ".join(map(str, help)) if isinstance(help, (tuple, list)) else str(help)
    names = "default|prog|type|choices|const|dest|metavar|nargs"
    formats = rf"%%|%\((?:{names})\)[sr]|%\(default\)[\d.]*[dfg]"
    return re.sub(f"({formats})|%", lambda match: match[1] or "%%", text if text.strip() else "")
