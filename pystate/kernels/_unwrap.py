"""Unwraps tensor subclasses and functorch wrappers, down to a tensor whose memory can be read."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import cast

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.distributed import is_dtensor
from pystate.kernels._extension import native

has_storage = native.has_storage


class NoValues(ValueError):
    """A tensor's values cannot be read. The message is meant to follow the tensor's name."""


@contextmanager
def plain_torch() -> Iterator[None]:
    """Hide pystate's operations from autograd and the caller's dispatch modes and transforms."""
    with (
        torch.no_grad(),
        torch_internals.DisableFuncTorch(),
        torch_internals.disable_dispatch_modes(),
    ):
        yield


def unobserved() -> AbstractContextManager[object]:
    """Hide pystate's operations from the caller's modes, functorch transforms and subclasses.

    Unlike `plain_torch`, this is cheap enough for every step, and may leave autograd enabled.
    """
    # Pre-dispatch tracing has its own mode stack, and always comes with a function mode.
    is_traced = (
        torch_internals.is_function_mode_enabled() and torch_internals.count_pre_dispatch_modes()
    )
    if (
        is_traced
        or torch_internals.count_dispatch_modes()
        or torch_internals.are_transforms_active()
    ):
        return _without_modes_or_subclasses()
    return cast("AbstractContextManager[object]", torch_internals.DisableTorchFunction())


@contextmanager
def _without_modes_or_subclasses() -> Iterator[None]:
    with torch_internals.DisableTorchFunction(), plain_torch():
        yield


def unwrap(tensor: Tensor, *, shards: bool = False) -> Tensor:
    """Return a tensor with the same values that is safe to read. Call this under `plain_torch`.

    With `shards`, a sharded DTensor gives this rank's shard, and a tensor under vmap gives the
    whole batch. Without it they raise NoValues, as does any tensor that holds no values.
    """
    if native.has_storage(tensor):
        return tensor
    if (inner := _remove_one_wrapper(tensor, shards)) is not None:
        return unwrap(inner, shards=shards)
    if tensor.is_meta or isinstance(tensor, torch_internals.FakeTensor):
        kind = "meta" if tensor.is_meta else "fake"
        raise NoValues(f"is a {kind} tensor, which holds no values. Pass a real one.")
    if _has_own_storage(tensor):
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in dims)
        needed, available = (last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
        if tensor.numel() and available < needed:
            raise NoValues(
                f"needs {needed} bytes but its storage has {available}: it was freed, as FSDP does "
                "between uses. Pass it while it is materialised."
            )
    return tensor


def dense_values(tensor: Tensor) -> Tensor:
    """Return a detached, strided tensor with no lazy conjugation or negation, or raise NoValues."""
    if not native.has_storage(tensor):
        if tensor.is_nested:
            raise NoValues("is a nested tensor. Pass its .to_padded_tensor(padding).")
        with plain_torch():
            tensor = unwrap(tensor).to_dense()
    return tensor.detach().resolve_conj().resolve_neg()


def _has_own_storage(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _remove_one_wrapper(tensor: Tensor, shards: bool) -> Tensor | None:
    """Return the tensor inside the outermost wrapper, or None if there is no known wrapper."""
    if torch.nn.parameter.is_lazy(tensor):
        raise NoValues("is an uninitialised lazy parameter. Run a forward pass first.")
    if is_dtensor(tensor):
        return _local_part(tensor, shards)
    if type(tensor) is not Tensor:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        with torch_internals.DisableTorchFunctionSubclass():
            return tensor.detach()
    if torch_internals.is_functional(tensor):
        torch_internals.sync_functional(tensor)
        return cast(Tensor, torch_internals.from_functional(tensor))
    # Autograd's batched gradients use an uses_legacy_vmap vmap, whose batch cannot be reached.
    uses_legacy_vmap = torch_internals.is_legacy_batched(tensor)
    if uses_legacy_vmap or (torch_internals.is_batched(tensor) and not shards):
        raise NoValues("is batched by vmap, so it has no single result. Pass it outside the vmap.")
    if torch_internals.is_functorch_wrapped(tensor):
        return cast(Tensor, torch_internals.functorch_unwrapped(tensor))
    if tensor.is_meta:
        return None
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    return None


def _local_part(dtensor: Tensor, shards: bool) -> Tensor:
    placements = dtensor.placements  # type: ignore[attr-defined]
    if not shards and not all(placement.is_replicate() for placement in placements):
        raise NoValues(
            f"is a DTensor placed as {placements}, of which this rank holds only a part. "
            "Pass its .to_local() for that part, or its .full_tensor() on every rank."
        )
    local: Tensor = dtensor.to_local()  # type: ignore[attr-defined]
    return local
