"""A trace runs straight through activation checkpointing, so a sharded model loses it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils import checkpoint

from pystate._common.patching import replaced


def asks_for_checkpointing(model: nn.Module) -> bool:
    """By transformers' switch, or torch's wrapper. A bare call shows only when the model runs."""
    return any(
        vars(one).get("gradient_checkpointing") is True or type(one).__name__ == "CheckpointWrapper"
        for one in model.modules()
    )


@contextmanager
def noticing_checkpoints() -> Iterator[list[Any]]:
    """The list gets an entry for each call of torch's `checkpoint`."""
    frames, make_frame = [], checkpoint._CheckpointFrame

    def note(*args: Any, **kwargs: Any) -> Any:
        frames.append(frame := make_frame(*args, **kwargs))
        return frame

    with replaced(checkpoint, "_CheckpointFrame", note):
        yield frames


def warn_of_lost_checkpointing(model: nn.Module) -> None:
    warnings.warn(
        f"{type(model).__name__} uses activation checkpointing, which a sharded model drops: it "
        "keeps all activations, and the plan's memory counts them. Pass plan() a memory_limit, or "
        "use FSDP2, which keeps it.",
        stacklevel=4,
    )
