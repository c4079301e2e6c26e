"""torch_lib's small helpers."""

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
    return {**dict1, **dict2}


def safe_divide(dividend: Any, divisor: Any) -> Any:
    return dividend / divisor if divisor != 0 else 0


def Singleton(cls: type) -> Function:
    """Decorate a class so that every call gives the first instance."""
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
    """Decorate a method to return its object."""

    @wraps(method)
    def chained(self: Any, *args: Any, **kwargs: Any) -> Any:
        method(self, *args, **kwargs)
        return self

    return chained


def InvocationDebug(module_name: str) -> Callable[[Function], Function]:
    """Decorate a function to log its start and end at debug level."""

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
    return getattr(_first_tensor(obj), "device", None)


def get_dtype(obj: Any) -> torch.dtype | None:
    return getattr(_first_tensor(obj), "dtype", None)


def type_cast(obj: Any, device: Any = None, dtype: torch.dtype | None = None) -> Any:
    """Move the tensors and modules in any nesting. A list comes back as a tuple."""
    if isinstance(obj, (Tensor, nn.Module)):
        return obj.to(device, dtype)
    if isinstance(obj, (list, tuple)):
        items = [type_cast(item, device, dtype) for item in obj]
        return tuple(items) if isinstance(obj, list) else builder_like(obj)(items)
    if isinstance(obj, Mapping):
        return builder_like(obj)({key: type_cast(item, device, dtype) for key, item in obj.items()})
    return obj


def list_take(list_like: Any, index: int | Sequence[int] | None) -> Any:
    """An item, or a tuple of items; NOTHING past the end. What is no list counts as one item."""
    if index is None:
        return NOTHING
    items = list_like if isinstance(list_like, (list, tuple)) else (list_like,)
    if isinstance(index, int):
        return items[index] if -len(items) <= index < len(items) else NOTHING
    return tuple(list_take(items, one) for one in index)


def count_params(model: nn.Module, format: str | None = None, decimal: int = 2) -> int | str:
    """Frozen ones too. With the format "K" or "M", as text such as "1.23M"."""
    count = sum(parameter.numel() for parameter in model.parameters())
    if format is None:
        return count
    one_of(format, "count_params: format", ("K", "M", None))
    return f"{count / (1e3 if format == 'K' else 1e6):.{decimal}f}{format}"


class Iter:
    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable

    def __iter__(self) -> Iterator[Any]:
        return iter(self._iterable)


class IterTool(Iter):
    """Yields each item, followed by the chosen extras. An unknown total is NOTHING."""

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
            extras = [one for one, chosen in zip(offered, self._chosen, strict=True) if chosen]
            yield (item, *extras) if extras else item


def length_of(iterable: Any) -> Any:
    try:
        return len(iterable) if isinstance(iterable, Sized) else NOTHING
    except (TypeError, NotImplementedError):  # a DataLoader of a dataset that has none
        return NOTHING


def _first_tensor(obj: Any) -> Tensor | None:
    if isinstance(obj, nn.Module):
        return next(obj.parameters(), None)
    return obj if isinstance(obj, Tensor) else None
