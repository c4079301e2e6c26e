from collections.abc import Callable
from typing import Any

from torch import nn


class UncopiedHook:
    """A hook that calls `function`. In a copy or a pickle of its module, it does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function  # It is None in the pickles of earlier releases.

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint must load without pystate. This method of torch's ignores its arguments."""
        return getattr, (nn.Identity(), "__init__")
