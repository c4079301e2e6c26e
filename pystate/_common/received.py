"""Remembers what sorts of tensor this process receives from single ranks, as in a pipeline."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pystate._common import torch_internals
from pystate._common.distributed import has_group
from pystate._common.patches import patched

_MAX_SORTS = 4096

received_sorts: set[tuple[Any, ...]] = set()
"""The dtype and the size of each. A copy or a view keeps those, but would not keep a mark."""


def noting_receipts() -> AbstractContextManager[None]:
    return patched("torch.distributed:ProcessGroup.recv", _noting) if has_group() else nullcontext()


def _noting(receive: Callable[..., Any]) -> Callable[..., Any]:
    def note_and_receive(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if len(received_sorts) > _MAX_SORTS:
            received_sorts.clear()
        with torch_internals.DisableTorchFunction():
            received_sorts.update((tensor.dtype, tensor.numel()) for tensor in tensors)
        return receive(group, tensors, *args, **kwargs)

    return note_and_receive
