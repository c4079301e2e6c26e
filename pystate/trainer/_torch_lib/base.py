"""The building blocks of a context: a null object, an attribute bag and write-once fields."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

logger = logging.getLogger("pystate.trainer")
T = TypeVar("T")


class Nothing:
    """The type of NOTHING, the null object that every unset field reads as.

    Calling it, indexing it, reading an attribute, and `+`, `-`, `*` and `/` all return NOTHING
    again. Assignments to its attributes and items are ignored. It is falsy, iterates as empty, and
    converts to the float 0.0. `Nothing()` always returns the same instance.
    """

    __slots__ = ()

    def __new__(cls) -> "Nothing":
        return globals().get("NOTHING", object.__new__(cls))  # type: ignore[no-any-return]

    def _itself(self, *args: Any, **kwargs: Any) -> "Nothing":
        return self

    def _ignore(self, *args: Any) -> None:
        pass

    __call__ = __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = _itself
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _itself
    __setattr__ = __setitem__ = _ignore

    def __getattr__(self, name: str) -> "Nothing":
        _refuse_dunder(self, name)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __float__(self) -> float:
        return 0.0

    def __repr__(self) -> str:
        return "NOTHING"

    def __reduce__(self) -> str:
        return "NOTHING"


NOTHING: Any = Nothing()


def is_nothing(obj: object) -> bool:
    """Return whether `obj` is NOTHING. None is not."""
    return isinstance(obj, Nothing)


def check_nothing(obj: object, x: Any, y: Any = NOTHING) -> Any:
    """Return `x`, or `y` if `obj` is NOTHING."""
    return y if is_nothing(obj) else x


class Base:
    """An object whose attributes can also be used as items. An unset one reads as NOTHING."""

    # This is hidden from mypy, so that a misspelt field in pystate's own code is a type error.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            _refuse_dunder(self, name)
            return NOTHING

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __delitem__(self, name: str) -> None:
        vars(self).pop(name, None)

    def __delattr__(self, name: str) -> None:
        vars(self).pop(name, None)

    def from_dict(self, kwargs: Mapping[str, Any]) -> None:
        """Set an attribute for each item of the mapping `kwargs`."""
        for name, value in kwargs.items():
            setattr(self, name, value)

    def check(self, item: str) -> bool:
        """Return whether `item`, a dotted path such as "step.loss", leads to a set value."""
        value: Any = self
        for name in item.split("."):
            is_mapping = isinstance(value, Mapping)
            value = value.get(name, NOTHING) if is_mapping else getattr(value, name, NOTHING)
        return not is_nothing(value)

    @staticmethod
    def process_exc() -> Any:
        """Log the exception that is being handled, and return NOTHING."""
        logger.exception("An exception was ignored.")
        return NOTHING


class SingleConst:
    """A class attribute that all instances share, and that can be set only once.

    A later assignment through an instance logs a warning and changes nothing.

    Args:
        value: The value. With NOTHING, the first assignment sets it.
    """

    def __init__(self, value: Any = NOTHING) -> None:
        self._value = value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._value

    def __set__(self, instance: object, value: Any) -> None:
        if self._value is NOTHING:
            self._value = value
        else:
            logger.warning("A constant of %s is set already, and stays.", type(instance).__name__)


class MultiConst(property):
    """A class attribute that each instance can set only once. Until then it reads as NOTHING.

    A later assignment logs a warning and changes nothing. The value of a field `name` is stored as
    `_name`.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        private = f"_{name}"

        def set_once(instance: object, value: Any) -> None:
            if getattr(instance, private) is NOTHING:
                setattr(instance, private, value)
            else:
                logger.warning("%s.%s is set already, and stays.", owner.__name__, name)

        setattr(owner, private, NOTHING)
        # With attrgetter, reading the field runs no Python code.
        super().__init__(attrgetter(private), set_once)


class Count:
    """A class attribute that reads as 0, 1, 2 and so on. All instances share the counter."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def __get__(self, instance: object, owner: type | None = None) -> int:
        return next(self._numbers)


class BaseList(list[T]):
    """A list that can also be made from a single item.

    Args:
        list_like: An iterable of items, or one item that is not iterable. None makes an empty list.
    """

    def __init__(self, list_like: Iterable[T] | T | None = None) -> None:
        if list_like is not None:
            # An object with __getitem__ but no __iter__, such as a Base, counts as one item.
            super().__init__(list_like if isinstance(list_like, Iterable) else [list_like])


def _refuse_dunder(owner: object, name: str) -> None:
    """Raise AttributeError for a special name.

    copy, pickle and NumPy probe for such names, and would call the NOTHING that they got.
    """
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
