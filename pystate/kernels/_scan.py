"""The public entry points of the scan kernel."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from pystate.kernels._backend import new_log
from pystate.kernels._extension import native
from pystate.kernels._log import Unreadable
from pystate.kernels._result import Scan

# Each thread reuses one log, and so also the log's zeroed records on each GPU.
_idle = threading.local()


def scan(tensor: Tensor) -> Scan:
    """Measure a tensor's magnitudes and count its non-finite values, in one pass.

    On a GPU this waits for the result. Use `scan_many` to wait only once for many tensors.

    Args:
        tensor: A tensor with any strides, on any device. Complex, sparse, nested and quantised
            tensors, and devices other than the CPU and CUDA, go through plain torch.

    Returns:
        A `Scan`.

    Raises:
        TypeError: The argument is not a tensor, or has a packed dtype such as fp4.
        ValueError: The tensor's values cannot be read: it is a meta, fake or lazy tensor or a
            sharded DTensor, it is batched by `vmap`, or its storage has been freed.

    Example:
        >>> import torch
        >>> from pystate import scan
        >>> result = scan(torch.tensor([0.5, -3.0, float("inf")]))
        >>> result.finite, result.posinf_count, result.max_finite
        (False, 1, 3.0)
    """
    return native.try_scan(tensor) or _scan_in_log([tensor], lambda _: "scan: the argument")[0]


def scan_many(tensors: Iterable[Tensor]) -> list[Scan]:
    """Scan many tensors in one native call, with one synchronisation for each GPU.

    Args:
        tensors: An iterable of tensors, such as `model.parameters()`. Their dtypes and devices may
            differ.

    Returns:
        One `Scan` for each tensor, in order.

    Raises:
        TypeError: `tensors` is a single tensor, or an item is not a tensor or has a packed dtype.
        ValueError: A tensor's values cannot be read, as for `scan`.

    Example:
        >>> import torch
        >>> from pystate import scan_many
        >>> results = scan_many([torch.tensor([1.0, -2.0]), torch.tensor([float("nan")])])
        >>> [result.abs_max for result in results]
        [2.0, nan]
    """
    if isinstance(tensors, Tensor):
        raise TypeError("scan_many takes an iterable of tensors. For a single one, call scan.")
    return _scan_in_log(tuple(tensors), "scan_many: tensors[{}]".format)


def _scan_in_log(tensors: Sequence[Any], name: Callable[[int], str]) -> list[Scan]:
    """Scan the tensors through this thread's log. An error calls tensor i `name(i)`."""
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name(index)} is of type {type(tensor).__name__}, but must be a torch.Tensor."
            )
    # The log is taken out while in use, so an interrupted call leaves no entries for the next call.
    log = vars(_idle).pop("log", None) or new_log()
    log.append(tensors)
    results = log.read()
    _idle.log = log
    for index, result in enumerate(results):
        if type(result) is Unreadable:
            raise result.error_type(f"{name(index)} {result.reason}")
    return results
