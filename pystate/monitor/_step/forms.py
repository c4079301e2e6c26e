"""Remembers what the batches have looked like, so that a crash can say how its own differs."""

from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.nested import Path, walk
from pystate._instrument.containers import Attribute, stored_children

_MAX_SAMPLES, _MAX_SHAPES, _MAX_VALUES = 32, 4096, 256


class Form(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]


class SampledCall(NamedTuple):
    number: int
    module: str | None
    """It is None for a step function."""
    forms: dict[Path, Form]


class Forms:
    """Calls are known by the numbers that all watches share."""

    def __init__(self) -> None:
        self.first_calls: dict[tuple[Hashable, bool, tuple[int, ...]], int] = {}
        """By the module, the grad mode and the shape of the batch's first tensor."""
        self.samples: deque[SampledCall] = deque(maxlen=_MAX_SAMPLES)
        self.output_shapes: list[tuple[int, ...]] = []
        """Those of the latest sampled call of the model."""

    def sample(self, number: int, module: str | None, args: Any, kwargs: Any) -> None:
        """Call this under `unobserved`."""
        if len(self.first_calls) > _MAX_SHAPES:  # The largest matter most.
            by_size = sorted(self.first_calls.items(), key=lambda x: torch.Size(x[0][2]).numel())
            self.first_calls = dict(by_size[-_MAX_SHAPES // 2 :])
        with suppress(Exception):  # An unknown batch must not end the run.
            forms = {path: form_of(x) for path, x in tensors_by_path((args, kwargs)).items()}
            self.samples.append(SampledCall(number, module, forms))


def form_of(tensor: Tensor) -> Form:
    return Form(tensor.dtype, tensor.device, tuple(tensor.shape))


def tensors_by_path(batch: Any) -> dict[Path, Tensor]:
    """It runs none of the script's code. A UserDict's `data` is left out of the paths."""
    return {
        tuple(key for key in path if not (type(key) is Attribute and key == "data")): value
        for (path, value, _), _ in zip(
            walk(batch, stored_children), range(_MAX_VALUES), strict=False
        )
        if isinstance(value, Tensor) and not value.is_nested
    }
