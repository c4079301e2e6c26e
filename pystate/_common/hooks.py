"""A module hook that copies and pickles of the module do not inherit."""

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
        """Pickle as `nn.Identity().__init__`, which ignores its arguments.

        A checkpoint then loads without pystate.
        """
        return getattr, (nn.Identity(), "__init__")
