"""Reads a dataclass's fields and resolves their types, without modifying the dataclass."""

import dataclasses
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints


class Field(NamedTuple):
    """A dataclass field whose `hint` is its resolved type annotation."""

    name: str
    hint: Any
    default: Any
    default_factory: Any
    metadata: Mapping[str, Any]

    @property
    def required(self) -> bool:
        return self.default is MISSING and self.default_factory is MISSING


def HfArg(
    *,
    aliases: str | list[str] | None = None,
    help: str | None = None,
    default: Any = MISSING,
    default_factory: Callable[[], Any] | Any = MISSING,
    metadata: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Declare a dataclass field with extra flags and a help text for `HfArgumentParser`.

    Args:
        aliases: One or more extra flags for the field, such as "-n". None adds none.
        help: The field's text in `--help`, or None.
        default: The field's default value.
        default_factory: A function that makes the default value, instead of `default`.
        metadata: Further metadata. The parser passes "action", "choices", "const", "help",
            "metavar", "nargs" and "required" on to argparse.
        **kwargs: Passed to `dataclasses.field`.

    Returns:
        The result of `dataclasses.field`.

    Example:
        >>> from dataclasses import dataclass
        >>> from pystate import HfArg, HfArgumentParser
        >>> @dataclass
        ... class Config:
        ...     epochs: int = HfArg(default=1, aliases="-n", help="Passes over the data.")
        >>> HfArgumentParser(Config).parse_args_into_dataclasses(["-n", "3"])
        (Config(epochs=3),)
    """
    given = {"aliases": aliases, "help": help}
    merged = {**(metadata or {}), **{k: value for k, value in given.items() if value is not None}}
    return dataclasses.field(
        default=default, default_factory=default_factory, metadata=merged, **kwargs
    )


def fields_of(kind: type, *, strict: bool = True) -> list[Field]:
    """Return the fields that the constructor takes. Unless `strict`, an unresolved type is Any."""
    fields = []
    for field in dataclasses.fields(kind):
        if not field.init:
            continue
        try:
            hint = _resolve(kind, field)
        except NameError as error:
            if strict:
                raise RuntimeError(
                    f"The type of {kind.__name__}.{field.name} cannot be resolved: {error}. Define "
                    "or import it at the top level of the module, outside `if TYPE_CHECKING`."
                ) from None
            hint = Any
        fields.append(Field(field.name, hint, field.default, field.default_factory, field.metadata))
    return fields


def members_of(hint: Any) -> list[Any]:
    """Return a union's alternatives, or the one type, with aliases and Annotated unwrapped."""
    if get_origin(hint) in (Union, types.UnionType):
        return [member for part in get_args(hint) for member in members_of(part)]
    if get_origin(hint) is Annotated:
        return members_of(get_args(hint)[0])
    if type(hint).__name__ in ("NewType", "TypeAliasType"):
        return members_of(getattr(hint, "__supertype__", None) or hint.__value__)
    return [type(None) if hint is None else hint]


def _resolve(kind: type, field: dataclasses.Field[Any]) -> Any:
    """Evaluate a field's annotation in the scope of the class that declared it."""
    # The type is read from the annotation, because transformers' parser overwrites field.type.
    owner = next(
        base
        for base in reversed(kind.__mro__)
        if vars(base).get("__dataclass_fields__", {}).get(field.name) is field
    )
    holder = types.SimpleNamespace(
        __annotations__={"it": inspect.get_annotations(owner).get(field.name, field.type)}
    )
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
    return get_type_hints(holder, module, nested)["it"]
