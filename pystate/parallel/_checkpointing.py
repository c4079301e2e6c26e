"""Warns that a sharded model drops activation checkpointing, which a trace does not preserve."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils import checkpoint

from pystate._common.patching import replaced


def asks_for_checkpointing(model: nn.Module) -> bool:
    """Whether a module has transformers' checkpointing flag, or torch's CheckpointWrapper.

    A direct call of `checkpoint` shows only when the model runs: see `recording_checkpoints`.
    """
    return any(
        vars(module).get("gradient_checkpointing") is True
        or type(module).__name__ == "CheckpointWrapper"
        for module in model.modules()
    )


@contextmanager
def recording_checkpoints() -> Iterator[list[Any]]:
    """Yield a list that gets an entry for each call of `torch.utils.checkpoint.checkpoint`."""
    frames = []
    make_frame = checkpoint._CheckpointFrame

    def record_frame(*args: Any, **kwargs: Any) -> Any:
        frame = make_frame(*args, **kwargs)
        frames.append(frame)
        return frame

    with replaced(checkpoint, "_CheckpointFrame", record_frame):
        yield frames


def warn_of_lost_checkpointing(model: nn.Module) -> None:
    warnings.warn(
        f"{type(model).__name__} uses activation checkpointing, which a sharded model drops: it "
        "keeps all activations, and the plan's memory counts them. Pass plan() a memory_limit, or "
        "use FSDP2, which supports checkpointing.",
        stacklevel=4,
    )
