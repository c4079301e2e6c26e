"""Takes the size of each row of the batch from the live backward pass, for a spike to look at.

It is the norm of that row in one gradient: that of the model's output if this has rows, or else
that of the last hidden state that has.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pystate.kernels._unwrap import has_storage
from pystate.monitor._records.outputs import GradientHook, add_gradient_hook, gradient_anchor

MAX_ROW_SOURCE_BYTES = 16 << 20  # A larger output, such as logits, is dear to read.


class RowSource(NamedTuple):
    """The inner module to take rows from, if one is needed, and where the batch has them."""

    module: nn.Module | None
    is_time_first: bool


class RowGradient(NamedTuple):
    """A small gradient, or the norms of a larger one's rows."""

    values: Tensor
    shape: tuple[int, ...]
    """It begins like the batch's first tensor."""
    is_time_first: bool
    module: str | None
    """The outermost call's module."""
    call: int
    """That call's number in its step."""

    def reduced(self) -> "RowGradient":
        """The same, with only a norm for each row. Call this under `unobserved`."""
        values, rows = self.values.detach(), self.shape[self.is_time_first]
        if self.is_time_first:
            values = values.reshape(self.shape[0], rows, -1).transpose(0, 1)
        elif values.ndim < 2 or len(values) != rows:
            values = values.reshape(rows, -1)
        wide = torch.promote_types(values.dtype, torch.float32)
        norms = torch.linalg.vector_norm(values, dim=list(range(1, values.ndim)), dtype=wide)
        return RowGradient(norms, (rows,), False, self.module, self.call)


def has_rows(output: Tensor, anchor: Tensor, shape: Any, is_time_first: bool) -> bool:
    """Whether the gradient of an output's anchor holds the rows of a batch of this shape."""
    depth = 1 + is_time_first
    return (
        len(shape) >= depth
        and output.shape[:depth] == shape[:depth]
        and has_storage(output)
        and output.numel() > 0
        and (
            anchor is output
            or (
                anchor.numel() == output.numel()
                and anchor.is_contiguous()
                and output.is_contiguous()
            )
        )
    )


class RowSurvey:
    """Looks at each module's output in a sampled step, to find the `RowSource`."""

    def __init__(self) -> None:
        self.is_time_first = False
        self._reached: list[tuple[int, nn.Module]] = []

    def after_module(self, module: nn.Module, outputs: list[Tensor], shape: Any) -> None:
        if not outputs or (anchor := gradient_anchor(output := outputs[0])) is None:
            return
        # With as many time steps as rows, nothing shows whether the model has swapped them.
        if vars(module).get("batch_first") is False and len(set(shape[:2])) == 2:
            self.is_time_first |= output.shape[:2] == shape[:2]
        if has_rows(output, anchor, shape, False):
            add_gradient_hook(anchor, GradientHook(self._reach, output.nbytes, module))

    def source(self, outputs_have_rows: bool) -> RowSource:
        """Backward reaches the last hidden state first. If all are large, the smallest will do."""
        best = min(self._reached, key=lambda one: max(one[0], MAX_ROW_SOURCE_BYTES), default=None)
        return RowSource(None if outputs_have_rows or not best else best[1], self.is_time_first)

    def _reach(self, nbytes: int, module: nn.Module, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._reached.append((nbytes, module))
