from typing import Any

from torch import Tensor

from pystate._common.distributed import is_dtensor


def plain_parts(name: str, tensor: Any) -> dict[str, Tensor]:
    """The tensors inside a wrapper subclass, such as a quantised weight's codes and scales.

    Any other tensor stands for itself, and so does a DTensor whose shard is plain.
    """
    inner = tensor._local_tensor if is_dtensor(tensor) else tensor
    if not hasattr(type(inner), "__tensor_flatten__"):
        return {name: tensor}
    parts = {key: getattr(inner, key) for key in inner.__tensor_flatten__()[0]}
    return {
        n: x for key, part in parts.items() for n, x in plain_parts(f"{name}.{key}", part).items()
    }
