"""Decides, once for each GPU, between the kernels and plain torch."""

import os
import threading
import warnings

import torch

from pystate.kernels._checksum import checksums
from pystate.kernels._difference import Difference, difference
from pystate.kernels._extension import native
from pystate.kernels._log import ScanLog
from pystate.kernels._norms import start_norms
from pystate.kernels._selfcheck import find_fault
from pystate.kernels._sketch import sketch
from pystate.kernels._unwrap import plain_torch

_obstacles: dict[torch.device, str | None] = {}
_warned: set[torch.device] = set()
_lock = threading.Lock()


def new_log(*, shards: bool = False) -> ScanLog:
    return ScanLog(kernels_work, shards=shards)


def start_norms_of(tensors: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor]:
    """The tables of `start_norms`, for tensors that are read within a later wait."""
    return start_norms(tensors, _is_native)


def checksums_of(tensors: list[torch.Tensor]) -> list[int]:
    return checksums(tensors, _is_native)


def difference_of(reference: torch.Tensor, candidate: torch.Tensor) -> Difference:
    return difference(reference, candidate, _is_native)


def sketch_of(tensor: torch.Tensor) -> torch.Tensor:
    return sketch(tensor, _is_native)


def _is_native(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and kernels_work(device))


def kernels_work(device: torch.device) -> bool:
    """Whether to use the kernels on a device. The first "no" comes with a warning."""
    obstacle = find_obstacle(device)
    if obstacle is None:
        return True
    message = f"pystate's kernels are not in use on {device}: {obstacle}"
    if os.environ.get("PYSTATE_REQUIRE_KERNELS", "0") not in ("", "0"):
        raise RuntimeError(f"{message} PYSTATE_REQUIRE_KERNELS forbids using plain torch instead.")
    if device not in _warned:
        _warned.add(device)
        warnings.warn(
            f"{message} Until then it uses plain torch, which is right but slower.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def find_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot be used on a device, and how to mend that."""
    if device not in _obstacles:
        with _lock, plain_torch():
            if device not in _obstacles:
                _obstacles[device] = _examine(device)
    return _obstacles[device]


def checked_devices() -> dict[torch.device, str | None]:
    return dict(_obstacles)


def _examine(device: torch.device) -> str | None:
    if device.type == "cuda" and native.cuda_version is None:
        return "it was built without CUDA. Put nvcc on PATH and reinstall it with PYSTATE_CUDA=1."
    try:
        fault = find_fault(device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # torch's own trouble, which says nothing of the kernels
    except RuntimeError as error:
        return (
            f"{error}. They were built with CUDA {native.cuda_version} for "
            f"{native.cuda_architectures}. Reinstall pystate on this machine, with "
            "TORCH_CUDA_ARCH_LIST unset and an nvcc that is no newer than the driver."
        )
    if fault is None:
        return None
    return (
        f"they failed their self-check: {fault}. Please report this with the output of "
        "`pystate doctor`; reinstalling with another nvcc may mend it."
    )
