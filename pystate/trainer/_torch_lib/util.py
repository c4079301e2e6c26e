"""General helpers from torch_lib's interface: decorators, iteration and tensor utilities."""

import threading
import time as clock
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.checks import one_of
from pystate._common.nested import builder_like
from pystate.trainer._torch_lib.base import NOTHING, logger

NUMBER = int | float
NUMBER_T = int, float
T_M = Tensor | nn.Module
T_M_SEQ = T_M | Sequence[T_M]
Function = Callable[..., Any]


def dict_merge(dict1: Mapping[Any, Any], dict2: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a new dict with the items of `dict1` and `dict2`. For a shared key, `dict2` wins."""
    return {**dict1, **dict2}


def safe_divide(dividend: Any, divisor: Any) -> Any:
    """Return `dividend / divisor`, or 0 if `divisor` is 0."""
    return dividend / divisor if divisor != 0 else 0


def Singleton(cls: type) -> Function:
    """Decorate the class `cls` so that every call returns the first instance.

    The result is a thread-safe function, not a class. It ignores the arguments of later calls.
    """
    lock = threading.RLock()
    made: list[Any] = []

    @wraps(cls, updated=())
    def instance(*args: Any, **kwargs: Any) -> Any:
        with lock:
            if not made:
                made.append(cls(*args, **kwargs))
            return made[0]

    return instance


def MethodChaining(method: Function) -> Function:
    """Decorate `method` so that it returns `self` instead of its own result."""

    @wraps(method)
    def chained(self: Any, *args: Any, **kwargs: Any) -> Any:
        method(self, *args, **kwargs)
        return self

    return chained


def InvocationDebug(module_name: str) -> Callable[[Function], Function]:
    """Return a decorator that logs the start and the end of each call, at DEBUG level.

    The messages go to the "pystate.trainer" logger, and call the function `module_name`.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def logged(*args: Any, **kwargs: Any) -> Any:
            logger.debug("%s begins.", module_name)
            result = function(*args, **kwargs)
            logger.debug("%s ends.", module_name)
            return result

        return logged

    return decorate


def get_device(obj: Any) -> torch.device | None:
    """Return the device of `obj`, a tensor or a module, or None if it has none.

    A module's device is that of its first parameter.
    """
    return getattr(_first_tensor(obj), "device", None)


def get_dtype(obj: Any) -> torch.dtype | None:
    """Return the dtype of `obj`, a tensor or a module, or None if it has none.

    A module's dtype is that of its first parameter.
    """
    return getattr(_first_tensor(obj), "dtype", None)


def type_cast(obj: Any, device: Any = None, dtype: torch.dtype | None = None) -> Any:
    """Move and cast every tensor and module in a nested structure.

    Args:
        obj: A tensor, a module, or nested lists, tuples and mappings of them. Other values are left
            as they are. A module is changed in place.
        device: The device to move to. None keeps each device.
        dtype: The dtype to cast to, even for integer tensors. None keeps each dtype.

    Returns:
        The same structure, except that each list becomes a tuple.
    """
    if isinstance(obj, (Tensor, nn.Module)):
        return obj.to(device, dtype)
    if isinstance(obj, (list, tuple)):
        items = [type_cast(item, device, dtype) for item in obj]
        return tuple(items) if isinstance(obj, list) else builder_like(obj)(items)
    if isinstance(obj, Mapping):
        return builder_like(obj)({key: type_cast(item, device, dtype) for key, item in obj.items()})
    return obj


def list_take(list_like: Any, index: int | Sequence[int] | None) -> Any:
    """Return an item of a list or tuple, or a tuple of several items.

    Args:
        list_like: A list or a tuple. Any other value counts as a list of one item.
        index: An index or a sequence of them. None, or an index out of range, gives NOTHING.
    """
    if index is None:
        return NOTHING
    items = list_like if isinstance(list_like, (list, tuple)) else (list_like,)
    if isinstance(index, int):
        return items[index] if -len(items) <= index < len(items) else NOTHING
    return tuple(list_take(items, position) for position in index)


def count_params(model: nn.Module, format: str | None = None, decimal: int = 2) -> int | str:
    """Count a model's parameters, including frozen ones.

    Args:
        model: The module.
        format: None returns an int. "K" or "M" returns text such as "1.23M".
        decimal: The number of decimal places in that text.

    Raises:
        ValueError: `format` is none of these.
    """
    count = sum(parameter.numel() for parameter in model.parameters())
    if format is None:
        return count
    one_of(format, "count_params: format", ("K", "M", None))
    return f"{count / (1e3 if format == 'K' else 1e6):.{decimal}f}{format}"


class Iter:
    """A wrapper that yields the items of `iterable`. It is the base class of `IterTool`."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable

    def __iter__(self) -> Iterator[Any]:
        return iter(self._iterable)


class IterTool(Iter):
    """Iterates like `enumerate`, with a choice of extra values.

    It yields a tuple of the item and the chosen extras, in the order of the arguments. If none is
    chosen, it yields the bare item.

    Args:
        iterable: The items.
        progress: Add the pair `(index, total)`.
        time: Add the current `time.time()`.
        index: Add the item's index, from 0.
        total: Add the number of items, which is NOTHING for an iterable without a length.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        progress: bool = False,
        time: bool = False,
        index: bool = False,
        total: bool = False,
    ) -> None:
        super().__init__(iterable)
        self._chosen = progress, time, index, total

    def __iter__(self) -> Iterator[Any]:
        total = length_of(self._iterable)
        for index, item in enumerate(self._iterable):
            offered = (index, total), clock.time(), index, total
            extras = [extra for extra, chosen in zip(offered, self._chosen, strict=True) if chosen]
            yield (item, *extras) if extras else item


def length_of(iterable: Any) -> Any:
    """The length of an iterable, or NOTHING if it has none."""
    try:
        return len(iterable) if isinstance(iterable, Sized) else NOTHING
    except (TypeError, NotImplementedError):  # A DataLoader's dataset may have no length.
        return NOTHING


def _first_tensor(obj: Any) -> Tensor | None:
    if isinstance(obj, nn.Module):
        return next(obj.parameters(), None)
    return obj if isinstance(obj, Tensor) else None
