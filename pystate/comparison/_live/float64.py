"""Repeats the float32 operations of some calls in float64, which removes their rounding errors.

A long sum in float32 is off by dozens of eps, and the error depends on the layout and the kernel.
A difference that remains when a call's results are rounded only once lies in the formula.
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
from pystate.comparison._live.runs import CallKey, CallTracer, ModelRun


class Float64Tracer(CallTracer):
    """Overwrites each float32 result with the rounded float64 one.

    The float64 result is kept too, and later operations start from it.
    """

    def __init__(self, model_run: ModelRun, wanted: Collection[tuple[CallKey, str]]) -> None:
        # A backward reads what its forward has saved, so that forward is traced too.
        super().__init__(model_run, {*wanted, *((key, "forward") for key, _ in wanted)})
        self._exact: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        """Maps a result's storage to a flat float64 tensor with the same layout."""

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        if self.model_run.current_owner() in self.wanted and _can_be_upcast(func, args, result):
            with suppress(RuntimeError):  # The operation may have no kernel for float64.
                exact_args, exact_kwargs = torch_internals.tree_map(self._upcast, (args, kwargs))
                exact_result = func(*exact_args, **exact_kwargs)
                for output, exact in zip(
                    tensors_in(result), tensors_in(exact_result), strict=False
                ):
                    if output.is_floating_point() and output.shape == exact.shape:
                        self._keep_exact(output.copy_(exact), exact)
        return result

    def _keep_exact(self, tensor: Tensor, exact: Tensor) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._exact[tensor.untyped_storage()] = tensor.new_zeros(count, dtype=torch.float64)
        self._exact_view(tensor).copy_(exact)

    def _exact_view(self, tensor: Tensor) -> Tensor:
        flat = self._exact[tensor.untyped_storage()]
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _upcast(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype is torch.float32):
            return torch.float64 if value is torch.float32 else value
        if value.untyped_storage() not in self._exact:
            return value.double()
        exact = self._exact_view(value)
        # An element that has been overwritten since no longer matches its float64 value.
        return exact.where(exact.float() == value, value)


def _can_be_upcast(func: Any, args: tuple[Any, ...], result: Any) -> bool:
    """Whether this is a pure aten operation on float32.

    A custom kernel is left alone, since it is the very thing that the user wants checked.
    """
    # Attention is tagged as random, but none of its float64 kernels takes dropout.
    is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__
    is_pure = not (func.is_view or func._schema.is_mutable or is_random)
    dtypes = {tensor.dtype for tensor in tensors_in((args, result)) if tensor.is_floating_point()}
    return func.namespace == "aten" and is_pure and dtypes - {torch.float64} == {torch.float32}
