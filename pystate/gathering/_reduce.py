"""`reduce` and `broadcast`: the collectives whose data has the same shape on every rank."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.checks import one_of, whole_number
from pystate._common.nested import Path, describe_path, flatten, map_leaves
from pystate.gathering._contents import ROOT, split_contents
from pystate.gathering._exchange import Message, agree, has_ranks
from pystate.gathering._leaves import ARRAYS, require_arrays


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """Reduce each tensor and array of a nested structure over the ranks.

    The arithmetic uses 32 bits or more, so a mean of fp16 values does not overflow. The mean of
    integers is a float, a sum that outgrows its integer dtype is int64, and "max" keeps a NaN.

    Args:
        tensor: A tensor or an array, or any nesting of them. It is not modified.
        reduction: "mean", "sum" or "max". "none" only copies.
        scale: Accepted for compatibility with accelerate, which uses it only on XLA. Any value but
            1 warns, and has no effect.

    Returns:
        The same structure with new tensors, which are detached. Without a process group, the same
        structure with clones.

    Raises:
        DistributedOperationException: The ranks disagree on the call, the structure, a dtype, a
            shape or a Python number in the data, or an argument is invalid.
        ValueError: `reduction` is unknown, and there is no process group.
    """
    paths: list[Path] = []

    def prepare() -> Message:
        _check_reduction(reduction)
        message = _build_message(tensor, paths, {"reduction": reduction})
        for path, leaf in flatten(tensor).leaves.items():
            if isinstance(leaf, (int, float)) and not isinstance(leaf, ARRAYS):
                # A Python number is not reduced, so ranks with different values would each mistake
                # their own for the result.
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
        result = _replace_leaves(tensor, dict(zip(paths, reduced, strict=True)))
    if scale != 1:
        warnings.warn("reduce: scale has no effect outside XLA. Multiply the result.", stacklevel=2)
    return result


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite each tensor in place with its value on one rank.

    Args:
        tensor: A tensor or an array, or any nesting of them, with the same shapes and dtypes on
            every rank. Any other leaf keeps this rank's value.
        from_process: The rank whose values are sent.

    Returns:
        The same structure with the same tensors. NumPy arrays are not overwritten, but replaced by
        new arrays. Without a process group, the argument itself.

    Raises:
        DistributedOperationException: The ranks' arguments do not match, `from_process` is not a
            rank, or a receiving tensor is sparse or expanded.
        ValueError: `from_process` is not 0, and there is no process group.
    """
    if not has_ranks("broadcast"):
        _check_source_rank(from_process, 1)
        return tensor
    paths: list[Path] = []

    def prepare() -> Message:
        _check_source_rank(from_process, dist.get_world_size())
        message = _build_message(tensor, paths, {"from_process": str(from_process)})
        leaves = flatten(tensor).leaves
        for path in paths if dist.get_rank() != from_process else ():
            if isinstance(leaves[path], Tensor) and not _can_be_overwritten(leaves[path]):
                name = describe_path(ROOT, path)
                raise ValueError(f"{name} is sparse or expanded. Pass a dense .contiguous() copy.")
        return message

    message, device = agree("broadcast", prepare)
    leaves = flatten(tensor).leaves
    received = {}
    for path, values in zip(paths, message.tensors, strict=True):
        # Tensors are sent one at a time, so that a model's weights need no second copy, and as
        # bytes, so that any dtype works.
        with torch.inference_mode(False):
            buffer = torch.empty(values.nbytes, dtype=torch.uint8, device=device)
            typed = buffer.view(values.dtype).view(values.shape)
            if dist.get_rank() == from_process:
                typed.copy_(values)
            dist.broadcast(buffer, from_process)
        if not isinstance(leaves[path], Tensor):
            received[path] = typed
        elif dist.get_rank() != from_process:
            with torch.inference_mode():  # This mode may write to any tensor, and records nothing.
                leaves[path].copy_(typed)
    return _replace_leaves(tensor, received)


def _build_message(data: Any, paths: list[Path], options: dict[str, str]) -> Message:
    """Build a message of all arrays as tensors, and append the path of each to `paths`."""
    flat = flatten(data)
    require_arrays(flat)
    contents = split_contents(flat, "of shape {}".format)
    paths += contents.arrays
    tensors = [
        values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
        for values in contents.arrays.values()
    ]
    return Message(options | contents.must_match, None, tensors)


def _replace_leaves(data: Any, results: dict[Path, Tensor]) -> Any:
    """Put the results into the structure, each with the kind and device of the leaf it replaces."""

    def replace(path: Path, leaf: Any) -> Any:
        if path not in results:
            return leaf
        result = results[path]
        return result.to(leaf.device) if isinstance(leaf, Tensor) else result.cpu().numpy()[()]

    return map_leaves(replace, data)


def _all_reduce(tensors: list[Tensor], reduction: str, device: torch.device) -> list[Tensor]:
    """Reduce the tensors with one collective for each working dtype."""
    if reduction == "none":
        return [tensor.clone() for tensor in tensors]
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[_working_dtype(tensor.dtype)].append(index)
    results = list(tensors)
    for dtype, indices in groups.items():
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            flat = torch.cat([tensors[i].to(device, dtype).reshape(-1) for i in indices])
            flat = _reduce_flat(flat, reduction)
        pieces = flat.split([tensors[i].numel() for i in indices])
        for index, piece in zip(indices, pieces, strict=True):
            original = tensors[index]
            results[index] = piece.view(original.shape).to(
                _result_dtype(original, piece), copy=True
            )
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
    # Whether a backend's MAX keeps a NaN depends on the order of the ranks, so a NaN mask is
    # reduced too.
    values_and_nans = torch.stack([flat, flat.isnan().to(flat.dtype)])
    dist.all_reduce(values_and_nans, dist.ReduceOp.MAX)
    return values_and_nans[0].masked_fill(values_and_nans[1] > 0, torch.nan)


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return a dtype that is wide enough for the sum behind a mean not to overflow."""
    if dtype.is_complex:
        return torch.complex128 if dtype.itemsize == 16 else torch.complex64
    if dtype.is_floating_point:
        return torch.float64 if dtype.itemsize == 8 else torch.float32
    return torch.int64


def _result_dtype(original: Tensor, result: Tensor) -> torch.dtype:
    """Return the original dtype, unless it is an integer type that cannot hold the result."""
    if original.dtype == result.dtype or original.is_floating_point() or original.is_complex():
        return original.dtype
    if result.is_floating_point():
        return torch.get_default_dtype()
    return (
        original.dtype
        if torch.equal(result.to(original.dtype).to(result.dtype), result)
        else result.dtype
    )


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


def _check_source_rank(rank: int, size: int) -> None:
    if whole_number(rank, "broadcast: from_process", 0) >= size:
        raise ValueError(f"broadcast: from_process is {rank}, but the ranks are 0 to {size - 1}.")
