"""The null object, the attribute bag and the write-once fields that a context is made of."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

logger = logging.getLogger("pystate.trainer")
T = TypeVar("T")


class Nothing:
    """The value of all that is unset. Calls, attributes, items and arithmetic give it again."""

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
        _refuse_protocols(self, name)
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
    return isinstance(obj, Nothing)


def check_nothing(obj: object, x: Any, y: Any = NOTHING) -> Any:
    return y if is_nothing(obj) else x


class Base:
    """Attributes that are items too. One that is not set reads as NOTHING."""

    if not TYPE_CHECKING:  # so that a misspelt field in our own code is a type error

        def __getattr__(self, name: str) -> Any:
            _refuse_protocols(self, name)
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
        for name, value in kwargs.items():
            setattr(self, name, value)

    def check(self, item: str) -> bool:
        """Whether a dotted path, such as "step.loss", is set."""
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
    """A field that all instances share, and that can be set once."""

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
    """A field that each instance can set once. It is kept under its name with an underscore."""

    def __set_name__(self, owner: type, name: str) -> None:
        private = f"_{name}"

        def set_once(instance: object, value: Any) -> None:
            if getattr(instance, private) is NOTHING:
                setattr(instance, private, value)
            else:
                logger.warning("%s.%s is set already, and stays.", owner.__name__, name)

        setattr(owner, private, NOTHING)
        super().__init__(attrgetter(private), set_once)  # read without running Python


class Count:
    """A field that is 0 at its first reading, and one more at each."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def __get__(self, instance: object, owner: type | None = None) -> int:
        return next(self._numbers)


class BaseList(list[T]):
    """A list made from an iterable, a lone item, or nothing."""

    def __init__(self, list_like: Iterable[T] | T | None = None) -> None:
        if list_like is not None:
            # What has __getitem__ alone, such as a Base, is one item.
            super().__init__(list_like if isinstance(list_like, Iterable) else [list_like])


def _refuse_protocols(owner: object, name: str) -> None:
    """copy, pickle and NumPy probe for special names, and would call a NOTHING that they got."""
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
