"""Collectives whose data has the same shape on every rank."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.checks import one_of, whole_number
from pystate._common.nested import Path, describe_path, flatten, map_leaves
from pystate.gathering._exchange import Message, agree, has_ranks
from pystate.gathering._leaves import ARRAYS, require_arrays
from pystate.gathering._terms import ROOT, take_apart


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """The "mean", "sum" or "max" over the ranks of each tensor and array; "none" only copies.

    The argument is left as it is. `scale` is for XLA, and as in accelerate has no effect elsewhere.
    """
    paths: list[Path] = []

    def prepare() -> Message:
        _check_reduction(reduction)
        message = _parcel(tensor, paths, {"reduction": reduction})
        for path, leaf in flatten(tensor).leaves.items():
            if isinstance(leaf, (int, float)) and not isinstance(leaf, ARRAYS):
                # It stays as it is, which would pass for a result if the ranks' values differed.
                message.must_match[describe_path(ROOT, path)] = f"the Python number {leaf!r}"
        if reduction == "max" and any(values.is_complex() for values in message.tensors):
            raise TypeError("complex numbers have no maximum.")
        return message

    if not has_ranks("reduce"):
        _check_reduction(reduction)
        result = map_leaves(lambda _, leaf: _copy(leaf), tensor)
    else:
        message, device = agree("reduce", prepare)
        reduced = _all_reduce(list(message.tensors), reduction, device)
        result = _put_back(tensor, dict(zip(paths, reduced, strict=True)))
    if scale != 1:
        warnings.warn("reduce: scale has no effect outside XLA. Multiply the result.", stacklevel=2)
    return result


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite each tensor with that of rank `from_process`, in place, and return the structure.

    NumPy arrays come back as new ones. Any other leaf stays this rank's own.
    """
    if not has_ranks("broadcast"):
        _check_source(from_process, 1)
        return tensor
    paths: list[Path] = []

    def prepare() -> Message:
        _check_source(from_process, dist.get_world_size())
        message = _parcel(tensor, paths, {"from_process": str(from_process)})
        own = flatten(tensor).leaves
        for path in paths if dist.get_rank() != from_process else ():
            if isinstance(own[path], Tensor) and not _can_be_overwritten(own[path]):
                name = describe_path(ROOT, path)
                raise ValueError(f"{name} is sparse or expanded. Pass a dense .contiguous() copy.")
        return message

    message, device = agree("broadcast", prepare)
    own, received = flatten(tensor).leaves, {}
    for path, values in zip(paths, message.tensors, strict=True):
        # One at a time, so that a model's weights need no second copy. As bytes, for any dtype.
        with torch.inference_mode(False):
            buffer = torch.empty(values.nbytes, dtype=torch.uint8, device=device)
            typed = buffer.view(values.dtype).view(values.shape)
            if dist.get_rank() == from_process:
                typed.copy_(values)
            dist.broadcast(buffer, from_process)
        if not isinstance(own[path], Tensor):
            received[path] = typed
        elif dist.get_rank() != from_process:
            with torch.inference_mode():  # which may write to any tensor, and records nothing
                own[path].copy_(typed)
    return _put_back(tensor, received)


def _parcel(data: Any, paths: list[Path], options: dict[str, str]) -> Message:
    """Also fills `paths`, with that of each of the parcel's tensors."""
    flat = flatten(data)
    require_arrays(flat)
    contents = take_apart(flat, "of shape {}".format)
    paths += contents.arrays
    tensors = [
        values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
        for values in contents.arrays.values()
    ]
    return Message(options | contents.must_match, None, tensors)


def _put_back(data: Any, results: dict[Path, Tensor]) -> Any:
    def replace(path: Path, leaf: Any) -> Any:
        if path not in results:
            return leaf
        result = results[path]
        return result.to(leaf.device) if isinstance(leaf, Tensor) else result.cpu().numpy()[()]

    return map_leaves(replace, data)


def _all_reduce(tensors: list[Tensor], reduction: str, device: torch.device) -> list[Tensor]:
    """One collective for each dtype that the work is done in."""
    if reduction == "none":
        return [tensor.clone() for tensor in tensors]
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[_working_dtype(tensor.dtype)].append(index)
    results = list(tensors)
    for dtype, indices in groups.items():
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            flat = torch.cat([tensors[i].to(device, dtype).reshape(-1) for i in indices])
            flat = _reduce_flat(flat, reduction)
        pieces = flat.split([tensors[i].numel() for i in indices])
        for index, piece in zip(indices, pieces, strict=True):
            own = tensors[index]
            results[index] = piece.view(own.shape).to(_result_dtype(own, piece), copy=True)
    return results


def _reduce_flat(flat: Tensor, reduction: str) -> Tensor:
    if reduction != "max":
        dist.all_reduce(flat)
        if reduction == "sum":
            return flat
        return (flat.double() if flat.dtype == torch.int64 else flat) / dist.get_world_size()
    if not flat.is_floating_point():
        dist.all_reduce(flat, dist.ReduceOp.MAX)
        return flat
    # A backend's maximum keeps or drops a NaN by the order of the ranks.
    both = torch.stack([flat, flat.isnan().to(flat.dtype)])
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return both[0].masked_fill(both[1] > 0, torch.nan)


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Wide enough that a sum does not overflow on its way to a mean."""
    if dtype.is_complex:
        return torch.complex128 if dtype.itemsize == 16 else torch.complex64
    if dtype.is_floating_point:
        return torch.float64 if dtype.itemsize == 8 else torch.float32
    return torch.int64


def _result_dtype(own: Tensor, result: Tensor) -> torch.dtype:
    """The argument's, unless that is an integer type that cannot hold the result."""
    if own.dtype == result.dtype or own.is_floating_point() or own.is_complex():
        return own.dtype
    if result.is_floating_point():
        return torch.get_default_dtype()
    return own.dtype if torch.equal(result.to(own.dtype).to(result.dtype), result) else result.dtype


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, ARRAYS):
        return leaf
    return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy()


def _can_be_overwritten(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _check_reduction(reduction: str) -> None:
    one_of(reduction, "reduce: reduction", ("mean", "sum", "max", "none"))


def _check_source(rank: int, size: int) -> None:
    if whole_number(rank, "broadcast: from_process", 0) >= size:
        raise ValueError(f"broadcast: from_process is {rank}, but the ranks are 0 to {size - 1}.")
