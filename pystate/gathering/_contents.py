"""Splits a collective's nested argument into its arrays and the facts that the ranks must share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.nested import Flat, Path, describe_path
from pystate.gathering._leaves import ARRAYS, values_of

ROOT = "data"


class Contents(NamedTuple):
    """The arrays of a collective's argument, and the descriptions that must match on all ranks."""

    must_match: dict[str, str]
    arrays: dict[Path, Any]  # Their order is the same on every rank.

    @property
    def tensors(self) -> list[Tensor]:
        return [values for values in self.arrays.values() if isinstance(values, Tensor)]

    @property
    def numpy_arrays(self) -> list[Any]:
        return [values for values in self.arrays.values() if not isinstance(values, Tensor)]


def split_contents(flat: Flat, describe_shape: Callable[[tuple[int, ...]], str]) -> Contents:
    """Describe each container and leaf. `describe_shape` says how much of a shape must match."""
    must_match = {
        describe_path(ROOT, path): f"a container ({kind.__name__})"
        for path, kind in flat.containers.items()
    }
    arrays = {}
    # The leaves are sorted by name, because two ranks may have filled a dict in different orders.
    for name, path in sorted((describe_path(ROOT, path), path) for path in flat.leaves):
        leaf = flat.leaves[path]
        if isinstance(leaf, ARRAYS):
            values = arrays[path] = values_of(leaf, ROOT, path)
            must_match[name] = f"{_describe_dtype(values)} {describe_shape(tuple(values.shape))}"
        else:
            must_match[name] = "None" if leaf is None else "an object that is no array"
    return Contents(must_match, arrays)


def _describe_dtype(values: Any) -> str:
    if isinstance(values, Tensor):
        return f"a {values.dtype} tensor"
    # A string dtype's width depends on its longest string, so it need not match.
    return (
        f"a NumPy {values.dtype.type.__name__ if values.dtype.kind in 'SU' else values.dtype} array"
    )
