"""Lists the stateful parts of a run, under the names that they have in a checkpoint."""

from collections import Counter
from typing import Any

from torch import nn

from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import NOTHING


def stateful_parts(ctx: Context) -> dict[str, Any]:
    run = ctx.run
    parts = {"optimizer": run.optimizer, "schedule": run.lr_decay, "scaler": run.scaler}
    if isinstance(run.loss, nn.Module) and list(run.loss.parameters()):
        parts["loss"] = run.loss
    return {name: part for name, part in parts.items() if part is not NOTHING}


def class_names(ctx: Context) -> dict[str, str]:
    """The class name of each part. A saved state loads only into a part of the same class."""
    names = {name: type(part).__name__ for name, part in stateful_parts(ctx).items()}
    if ctx._run_state.fsdp1_units and "optimizer" in names:
        names["optimizer"] += " under FSDP1"
    return names


def stateful_callbacks(ctx: Context) -> dict[str, Any]:
    """The callbacks that have a state, keyed by class name and number, as in "EarlyStopping-1"."""
    seen: Counter[str] = Counter()
    callbacks = {}
    for callback in ctx.run.callbacks.flattened():
        if hasattr(callback, "state_dict"):
            name = type(callback).__name__
            seen[name] += 1
            callbacks[f"{name}-{seen[name]}"] = callback
    return callbacks
