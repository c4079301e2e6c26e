"""The parts of a run that have a state, under the names that they have in a checkpoint."""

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
    """A state can be loaded only into a part of the same."""
    names = {name: type(part).__name__ for name, part in stateful_parts(ctx).items()}
    if ctx._run_state.fsdp1_units and "optimizer" in names:
        names["optimizer"] += " under FSDP1"
    return names


def stateful_callbacks(ctx: Context) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    found = {}
    for callback in ctx.run.callbacks.flattened():
        if hasattr(callback, "state_dict"):
            seen[name := type(callback).__name__] += 1
            found[f"{name}-{seen[name]}"] = callback
    return found
