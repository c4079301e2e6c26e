"""Passes a batch to a model, and finds the targets, the loss and the predictions."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pystate._common.nested import builder_like, is_cache, items_or_fields_of, walk
from pystate._common.wrappers import unwrapped
from pystate.trainer._torch_lib.base import NOTHING

IGNORED = -100
_TARGET_KEYS = "labels", "label", "targets", "target", "y"


def to_device(value: Any, device: torch.device) -> Any:
    """Move every tensor in a nested value to a device. Containers keep their types."""
    if isinstance(value, Tensor):
        if value.device == device:
            return value
        # A blocking copy to a GPU would wait for all its work. CUDA takes pageable memory at once.
        return value.to(device, non_blocking=value.is_cpu and device.type == "cuda")
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return value.to(device)  # type: ignore[arg-type]
    if isinstance(value, (list, tuple)):
        return builder_like(value)([to_device(item, device) for item in value])
    if isinstance(value, Mapping):
        return builder_like(value)({key: to_device(item, device) for key, item in value.items()})
    if is_dataclass(type(value)):
        value = copy.copy(value)  # Its constructor may do more than store the fields.
        for name, item in items_or_fields_of(value) or ():
            object.__setattr__(value, name, to_device(item, device))  # It may be frozen.
    return value


def keyword_filter(model: nn.Module, batch: Mapping[Any, Any]) -> Any:
    """The keys of a dict batch to pass by keyword; None if the model takes the dict itself."""
    parameters = list(inspect.signature(unwrapped(model).forward).parameters.values())
    named = [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not named:
        return list(batch) if takes_any else None
    if named[0] not in batch and parameters[0].default is inspect.Parameter.empty:
        return None
    return [key for key in batch if takes_any or key in named] or None


def targets_in(batch: Any) -> Any:
    """The targets of a mapping or a dataclass, found under their usual names, or NOTHING."""
    named = batch if isinstance(batch, Mapping) else dict(items_or_fields_of(batch) or ())
    return next((named[key] for key in _TARGET_KEYS if key in named), NOTHING)


def loss_in(output: Any) -> Any:
    """The loss in a model's output, or NOTHING if the model did not compute one."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, (tuple, list)) and loss:
        loss = loss[0]
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else NOTHING


def predictions_in(output: Any) -> Any:
    """A model's output without its loss and key-value cache, which have no row per sample."""
    if type(output) in (tuple, list) and len(output) > 1 and loss_in(output) is not NOTHING:
        return output[1:]
    if not isinstance(output, Mapping):
        return output
    kept = {
        key: item
        for key, item in output.items()
        if key not in ("loss", "past_key_values") and not is_cache(item)
    }
    return builder_like(output)(kept)


def sample_count(*candidates: Any) -> int:
    """The batch size: the length of the first array among the candidates, or 1 without any."""
    for candidate in candidates:
        if type(candidate) is Tensor and candidate.ndim:
            return candidate.size(0)
        for _, leaf, _ in walk(candidate, items_or_fields_of):
            if len(getattr(leaf, "shape", ())):
                return len(leaf)
    return 1
