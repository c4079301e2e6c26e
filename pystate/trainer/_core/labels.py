"""Lets a batch's labels be counted on the host, so that the GPU's queue never runs empty for it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from pystate._common.nested import tensors_in


class HostLabels:
    """Holds the labels of the current batch on the host, beside the model's copy on a GPU."""

    def __init__(self) -> None:
        self._on_gpu: Tensor | None = None
        self._version = 0
        self._on_host: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        self._is_set_plain = False
        self._plain_ids: dict[int, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HostLabels, ()

    def start_pass(self, loader: Any) -> None:
        """Look once at data that lies on a GPU. If no label is negative, all of them count."""
        is_set = isinstance(loader, DataLoader) and type(loader.dataset) is TensorDataset
        is_set = is_set and loader.collate_fn is default_collate
        data = loader.dataset.tensors if is_set else loader if type(loader) is list else ()
        labels = [
            tensor for tensor in tensors_in(data) if _may_be_labels(tensor) and tensor.is_cuda
        ]
        is_plain = bool(labels) and len({tensor.device for tensor in labels}) == 1
        is_plain = is_plain and bool(torch.stack([tensor.min() for tensor in labels]).min() >= 0)
        self._is_set_plain = is_set and is_plain
        self._plain_ids = {id(tensor): tensor._version for tensor in labels if is_plain}

    def follow(self, batch: Any, given: Any, moved: Any) -> None:
        """Call this before the forward pass, with the labels from the parser and on the device."""
        self._on_gpu = self._on_host = self._arrival = None
        if not (isinstance(moved, Tensor) and moved.is_cuda and _may_be_labels(moved)):
            return
        self._on_gpu, self._version = moved, moved._version
        if given.is_cpu:
            self._on_host = given
        elif not self._has_no_negative(batch, given):
            # This arrives while the GPU still has the forward pass to run.
            self._on_host = moved.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(moved.device).record_event()

    def count(self, labels: Tensor, ignored: int) -> int | None:
        """How many of these labels, or of this view of them, are not `ignored`. None if unknown."""
        on_gpu, on_host = self._on_gpu, self._on_host
        if on_gpu is None or on_gpu._version != self._version or labels.dtype != on_gpu.dtype:
            return None
        if labels is not on_gpu and not _is_view_of(labels, on_gpu):
            return None
        if on_host is None:
            return labels.numel() if ignored < 0 else None
        if self._arrival is not None:
            self._arrival.synchronize()
        if labels is not on_gpu:
            on_host = on_host.clone(memory_format=torch.contiguous_format)
            offset = labels.storage_offset() - on_gpu.storage_offset()
            on_host = on_host.as_strided(labels.shape, labels.stride(), offset)
        return int((on_host != ignored).sum())

    def _has_no_negative(self, batch: Any, labels: Tensor) -> bool:
        """Whether the labels are still as they were in the data that `start_pass` has looked at."""
        if self._is_set_plain:
            return labels._version == 0 and any(labels is item for item in batch)
        return self._plain_ids.get(id(labels)) == labels._version


def _is_view_of(view: Tensor, whole: Tensor) -> bool:
    first = view.storage_offset() - whole.storage_offset()
    last = first + sum(
        (size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)
    )
    is_inside = whole.is_contiguous() and first >= 0 and last < whole.numel()
    return is_inside and view.untyped_storage() is whole.untyped_storage()


def _may_be_labels(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    return (
        is_plain
        and tensor.dtype == torch.int64
        and tensor.numel() > 0
        and not tensor.is_inference()
    )
