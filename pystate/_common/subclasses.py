"""Finds the plain tensors inside a wrapper tensor subclass."""

from typing import Any

from torch import Tensor

from pystate._common.distributed import is_dtensor


def plain_parts(name: str, tensor: Any) -> dict[str, Tensor]:
    """Return by name the tensors inside a subclass, such as a quantised weight's codes and scales.

    Any other tensor is returned under `name`, and so is a DTensor whose shard is a plain tensor.
    """
    inner = tensor._local_tensor if is_dtensor(tensor) else tensor
    if not hasattr(type(inner), "__tensor_flatten__"):
        return {name: tensor}
    parts = {key: getattr(inner, key) for key in inner.__tensor_flatten__()[0]}
    return {
        part_name: plain
        for key, part in parts.items()
        for part_name, plain in plain_parts(f"{name}.{key}", part).items()
    }
