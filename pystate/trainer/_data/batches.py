"""How a batch reaches a model, and what is in its output."""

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
    """Containers keep their types."""
    if isinstance(value, Tensor):
        return value if value.device == device else value.to(device, non_blocking=value.is_pinned())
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
    """Which keys of a dict batch to pass by keyword; None if the model takes it whole."""
    parameters = list(inspect.signature(unwrapped(model).forward).parameters.values())
    named = [
        one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    if not named:
        return list(batch) if takes_any else None
    if named[0] not in batch and parameters[0].default is inspect.Parameter.empty:
        return None
    return [key for key in batch if takes_any or key in named] or None


def targets_in(batch: Any) -> Any:
    """Those of a mapping or a dataclass, by their usual names."""
    named = batch if isinstance(batch, Mapping) else dict(items_or_fields_of(batch) or ())
    return next((named[key] for key in _TARGET_KEYS if key in named), NOTHING)


def own_loss(output: Any) -> Any:
    """The loss that a model has computed itself, or NOTHING."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, (tuple, list)) and loss:
        loss = loss[0]
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else NOTHING


def predictions_in(output: Any) -> Any:
    """Without a loss, or a cache of keys and values: neither has a row for each sample."""
    if type(output) in (tuple, list) and len(output) > 1 and own_loss(output) is not NOTHING:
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
    for candidate in candidates:
        if type(candidate) is Tensor and candidate.ndim:
            return candidate.size(0)
        for _, leaf, _ in walk(candidate, items_or_fields_of):
            if len(getattr(leaf, "shape", ())):
                return len(leaf)
    return 1
