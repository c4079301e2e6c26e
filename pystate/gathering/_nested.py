"""transformers' helpers for nested data. They leave any leaf that is not an array unchanged."""

from typing import Any

import numpy as np
from torch import Tensor

from pystate._common.nested import Path, describe_path, flatten, map_leaves
from pystate.gathering._leaves import ARRAYS, NDArray, check_alike, host_dtypes, outline, values_of
from pystate.kernels._copy import concat


def torch_pad_and_concatenate(
    tensor1: Tensor, tensor2: Tensor, padding_index: Any = -100
) -> Tensor:
    """Concatenate two tensors along the first dimension, padding the others on the right.

    This is `pad_concat([tensor1, tensor2], padding_index)`, and raises the same errors.

    Args:
        tensor1: The tensor whose rows come first.
        tensor2: A tensor with the same number of dimensions, on the same device.
        padding_index: The value to pad with.

    Returns:
        A new tensor.
    """
    names, caller = ("tensor1", "tensor2"), "torch_pad_and_concatenate"
    result: Tensor = concat((tensor1, tensor2), padding_index, False, caller, names.__getitem__)
    return result


def numpy_pad_and_concatenate(
    array1: NDArray, array2: NDArray, padding_index: Any = -100
) -> NDArray:
    """Concatenate two NumPy arrays along the first dimension, padding the others on the right.

    This is `pad_concat([array1, array2], padding_index)`, and raises the same errors.

    Args:
        array1: The array whose rows come first.
        array2: An array with the same number of dimensions.
        padding_index: The value to pad with.

    Returns:
        A new array.
    """
    names, caller = ("array1", "array2"), "numpy_pad_and_concatenate"
    result: NDArray = concat((array1, array2), padding_index, False, caller, names.__getitem__)
    return result


def nested_concat(tensors: Any, new_tensors: Any, padding_index: Any = -100) -> Any:
    """Concatenate the matching leaves of two nested structures, as `pad_concat` does.

    Calling this in a loop takes quadratic time. Use `EvalLoopContainer` to collect many batches.

    Args:
        tensors: A tensor or an array, or any nesting of them in lists, tuples and mappings.
        new_tensors: The rows to append, in the same structure.
        padding_index: The value that pads each dimension after the first to its larger size.

    Returns:
        The same structure, with new tensors or arrays as leaves.

    Raises:
        TypeError: `tensors` holds values but no tensor or array.
        ValueError: The structures differ, or a leaf that is not an array differs between them.
    """
    old, new = outline(flatten(tensors), "nested_concat: tensors"), flatten(new_tensors)
    check_alike(old, new, "nested_concat: new_tensors")

    def join(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ARRAYS):
            return leaf
        caller = describe_path("nested_concat: new_tensors", path)
        names = "the old one", "the new one"
        return concat((leaf, new.leaves[path]), padding_index, False, caller, names.__getitem__)

    return map_leaves(join, tensors)


def nested_numpify(tensors: Any) -> Any:
    """Return the nested structure `tensors` with each tensor converted to a NumPy array.

    bf16 and fp8 become float32. An array may share its memory with a CPU tensor.
    """

    def convert(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        values = values_of(leaf, "nested_numpify: tensors", path)
        return values.cpu().to(host_dtypes(values.dtype)[0]).numpy()

    return map_leaves(convert, tensors)


def nested_detach(tensors: Any) -> Any:
    """Return the nested structure `tensors` with each tensor detached from autograd."""
    return map_leaves(lambda _, leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tensors)


def nested_truncate(tensors: Any, limit: int | None) -> Any:
    """Keep the first rows of each tensor and array in a nested structure.

    Args:
        tensors: A tensor or an array, or any nesting of them. 0-dimensional leaves are unchanged.
        limit: The number of rows to keep. None keeps all.

    Returns:
        The same structure, with views as leaves.
    """

    def truncate(path: Path, leaf: Any) -> Any:
        return leaf[:limit] if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim else leaf

    return map_leaves(truncate, tensors)
