"""Warns that a sharded model drops activation checkpointing, which a trace does not preserve."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from pystate._common.patches import patched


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

    def record_frame(make_frame: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = make_frame(*args, **kwargs)
        frames.append(frame)
        return frame

    with patched(
        "torch.utils.checkpoint:_CheckpointFrame", lambda make: partial(record_frame, make)
    ):
        yield frames


def warn_of_lost_checkpointing(model: nn.Module) -> None:
    warnings.warn(
        f"{type(model).__name__} uses activation checkpointing, which a sharded model drops: it "
        "keeps all activations, and the plan's memory counts them. Pass plan() a memory_limit, or "
        "use FSDP2, which supports checkpointing.",
        stacklevel=4,
    )
