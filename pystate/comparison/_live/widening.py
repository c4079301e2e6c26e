"""Follows the float32 operations of some calls in float64, which takes their rounding away.

A long sum in float32 is off by dozens of eps, and by others in another layout or kernel. What still
differs when a call's results are rounded only once is a difference in the formula.
"""

import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.nested import tensors_in
from pystate._common.tracing import OpLocation
from pystate.comparison._live.runs import CallTracer, Key, ModelRun


class Widening(CallTracer):
    def __init__(self, run: ModelRun, wanted: Collection[tuple[Key, str]]) -> None:
        # A backward reads what its forward has saved.
        super().__init__(run, {*wanted, *((key, "forward") for key, _ in wanted)})
        self._exact: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        if self.followed.owner_now() in self.wanted and _can_be_widened(func, args, result):
            with suppress(RuntimeError):  # It has no kernel for float64.
                wide_args, wide_kwargs = torch_internals.tree_map(self._widen, (args, kwargs))
                exact = func(*wide_args, **wide_kwargs)
                for own, wide in zip(tensors_in(result), tensors_in(exact), strict=False):
                    if own.is_floating_point() and own.shape == wide.shape:
                        self._keep(own.copy_(wide), wide)
        return result

    def _keep(self, own: Tensor, wide: Tensor) -> None:
        count = own.untyped_storage().nbytes() // own.element_size()
        self._exact[own.untyped_storage()] = own.new_zeros(count, dtype=torch.float64)
        self._exact_view(own).copy_(wide)

    def _exact_view(self, own: Tensor) -> Tensor:
        flat = self._exact[own.untyped_storage()]
        return flat.as_strided(own.shape, own.stride(), own.storage_offset())

    def _widen(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype is torch.float32):
            return torch.float64 if value is torch.float32 else value
        if value.untyped_storage() not in self._exact:
            return value.double()
        exact = self._exact_view(value)
        return exact.where(exact.float() == value, value)  # It may have been written since.


def _can_be_widened(func: Any, args: tuple[Any, ...], result: Any) -> bool:
    """A custom kernel is left alone, since it is the very thing that the user doubts."""
    # Attention is tagged as random, but none of its float64 kernels takes dropout.
    draws = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__
    is_pure = not (func.is_view or func._schema.is_mutable or draws)
    dtypes = {one.dtype for one in tensors_in((args, result)) if one.is_floating_point()}
    return func.namespace == "aten" and is_pure and dtypes - {torch.float64} == {torch.float32}
