"""How much gradient each row of a batch brings, from one backward.

A layer's weight gradient for one row is the sum over its positions of (output gradient) x (input).
The input's mean adds up in step, and its deviations as if at random. That estimate needs two
numbers of each row's input, and so keeps no activation alive.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pystate._common.nested import tensors_in
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.outputs import float_outputs, gradient_anchor, is_inexact

_GAP = 2.5  # Rows stand out by themselves if they have this many times the norm of the next.
_SLIGHTEST = 0.1  # A row with less than this share of the largest norm carries nothing.
_ABOVE_THE_MEDIAN, _ABOVE_A_HEALTHY_BATCH = 1.5, 1.2


@dataclass
class BatchRows:
    batch: tuple[Any, Any]
    module: str | None
    size: int
    shape: tuple[int, ...]
    """The first two sizes of its first tensor."""
    squares: dict[bool, Any] = field(default_factory=dict)
    """By whether the layers had the rows as their first dimension, and not flattened tokens."""

    @property
    def norms(self) -> NDArray[np.float64]:
        squares = self.squares.get(True, self.squares.get(False))
        return np.zeros(0) if squares is None else np.nan_to_num(squares.sqrt().cpu().numpy())


class SpikeRows(NamedTuple):
    batch: BatchRows
    place: str
    """As in "the batch of call 2 of 4", or "the batch"."""
    rows: list[int]
    stand_out: bool
    """A clear gap lies between them and the others."""


class RowMeter:
    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        self.batches: list[BatchRows] = []
        self.is_time_first = self.saw_time_first = False
        """The rows are the batch's second dimension, as torch's own sequence modules take them."""
        self._layers = {id(one) for one in names if any(map(_is_matrix, one._parameters.values()))}

    def begin_batch(self, batch: tuple[Any, Any], module: str | None = None) -> None:
        with unobserved():
            shape = next((tuple(one.shape[:2]) for one in tensors_in(batch) if one.ndim), (0,))
        self.batches.append(BatchRows(batch, module, shape[-1 if self.is_time_first else 0], shape))

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) not in self._layers or not self.batches or not self.batches[-1].size:
            return
        batch = self.batches[-1]
        with unobserved():
            result, given = next(iter(float_outputs(output)), None), tensors_in(args)
            anchor = None if result is None else gradient_anchor(result)
            if result is None or anchor is None or anchor.numel() != result.numel():
                return
            first, shape = next(iter(given), None), result.shape
            # With as many time steps as rows, nothing shows whether the model has swapped them.
            has_both = shape[:2] == batch.shape and len(set(batch.shape)) == 2
            self.saw_time_first |= has_both and vars(module).get("batch_first") is False
            if is_swapped := has_both and self.is_time_first:
                result = result.transpose(0, 1)
                first = first.transpose(0, 1) if first is not None and first.ndim > 1 else None
            if result.ndim and result.numel() and len(result) % batch.size == 0:
                features = 1 if isinstance(module, nn.modules.conv._ConvNd) else -1
                spread = _spread_of(first, len(result), batch.size, features)
                anchor.register_hook(partial(_add, batch, shape, is_swapped, features, *spread))


def find_spike_rows(batches: list[BatchRows], healthy: float | None) -> SpikeRows | None:
    """`healthy` is the largest norm of a row in a batch that made no spike, if that is known."""
    if not (batches := [one for one in batches if one.norms.any()]):
        return None
    worst = max(batches, key=lambda one: one.norms.max())
    peers = [one for one in batches if one.module == worst.module]
    norms = np.sort(np.concatenate([one.norms for one in peers]))[::-1]
    most = min(len(norms) // 2, int(np.count_nonzero(norms >= _SLIGHTEST * norms[0])))
    gaps = [count for count in range(1, most + 1) if norms[count - 1] >= _GAP * norms[count]]
    usual = _ABOVE_THE_MEDIAN * np.median(norms)
    usual = usual if healthy is None else _ABOVE_A_HEALTHY_BATCH * healthy
    least = norms[gaps[-1] - 1] if gaps else max(usual, _SLIGHTEST * norms[0])
    number = next(n for n, one in enumerate(peers, 1) if one is worst)
    place = f"the batch of call {number} of {len(peers)}" if peers[1:] else "the batch"
    return SpikeRows(worst, place, np.flatnonzero(worst.norms >= least).tolist(), bool(gaps))


def _is_matrix(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad and parameter.ndim > 1


def _by_row(tensor: Tensor, rows: int, features: int) -> Tensor:
    """Shaped as rows, positions and features."""
    tensor = tensor.detach()[:, None] if tensor.ndim == 1 else tensor.detach().movedim(features, -1)
    return tensor.reshape(rows, -1, tensor.shape[-1])


def _squares(tensor: Tensor, *dimensions: int) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(tensor, dim=dimensions, dtype=wide)
    return norms.cpu().double().square()


def _spread_of(given: Tensor | None, length: int, rows: int, features: int) -> tuple[Any, Any]:
    """The squared norm of each row's mean input, and the variance around that mean."""
    if given is None or not (has_memory(given) and given.ndim and len(given) == length):
        return 0.0, 1.0
    if not is_inexact(given):  # An index stands for a vector with a single 1.
        indices = given.reshape(rows, -1)
        repeats = [(x.unique(return_counts=True)[1].cpu() / len(x)).square().sum() for x in indices]
        return (mean := torch.stack(repeats).double()), 1 - mean
    inputs = _by_row(given, rows, features)
    mean = _squares(inputs.mean(1), 1)
    return mean, (_squares(inputs, 1, 2) / inputs.shape[1] - mean).clamp(min=0)


def _add(
    batch: BatchRows,
    shape: Any,
    is_swapped: bool,
    features: int,
    mean: Any,
    variance: Any,
    gradient: Tensor | None,
) -> None:
    with unobserved():
        if gradient is not None and has_memory(gradient):
            gradient = gradient.reshape(shape).transpose(0, 1 if is_swapped else 0)
            rows = _by_row(gradient, batch.size, features)
            squares = _squares(rows.sum(1), 1) * mean + _squares(rows, 1, 2) * variance
            is_exact = len(gradient) == batch.size
            batch.squares[is_exact] = batch.squares.get(is_exact, 0) + squares
