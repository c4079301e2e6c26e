"""Estimates the gradient norm of each row of a batch, from a single backward.

A layer's weight gradient for one row is the sum over its positions of (output gradient) x (input).
Split the input into its mean over the positions and the deviations from that mean. The terms with
the mean add up coherently, and those with the deviations are taken to be independent:

    squared norm = |sum of gradients|^2 * |mean|^2 + (sum of |gradient|^2) * variance

That needs only two numbers from each row's input, so no activation is kept alive.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.nested import tensors_in
from pystate._common.text import listing
from pystate._instrument.copies import is_inexact
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._records.outputs import float_outputs, gradient_anchor

# Rows are clear outliers if they have this many times the norm of the next row.
_OUTLIER_FACTOR = 2.5
# Among fewer rows than this, a gap that wide comes by chance, and it takes the second factor.
FEW_ROWS, _FACTOR_AMONG_FEW = 4, 10
_NEGLIGIBLE = 0.1  # A row with less than this fraction of the largest norm is never blamed.
# Without clear outliers, a row is blamed if its norm is this many times the baseline.
_ABOVE_THE_MEDIAN, _ABOVE_A_HEALTHY_BATCH = 1.5, 1.2


@dataclass
class BatchRows:
    """One call's batch, and the estimates for its rows."""

    module: str | None
    size: int
    """The number of rows."""
    shape: tuple[int, ...]
    """The first two sizes of the batch's first tensor."""
    squares: dict[bool, Any] = field(default_factory=dict)
    """The rows' squared norms, summed over layers.

    The key is True for the layers whose first dimension was the rows, and False for those that got
    flattened tokens. The latter are used only if there are none of the former.
    """

    @property
    def norms(self) -> NDArray[np.float64]:
        squares = self.squares.get(True, self.squares.get(False))
        return np.zeros(0) if squares is None else np.nan_to_num(squares.sqrt().cpu().numpy())


class SpikeRows(NamedTuple):
    """The rows that are blamed for a spike."""

    batch: BatchRows
    place: str
    """The report's name for the batch: "the batch of call 2 of 4", or just "the batch"."""
    rows: list[int]
    stand_out: bool
    """Whether a clear gap separates the norms of these rows from those of the others."""

    def describe(self, rank: int | None = None) -> str:
        place = self.place + ("" if rank is None else f" of rank {rank}")
        if not self.rows:
            return f"No row of {place} stands out. Look at the batch, and at the last updates."
        if len(self.rows) == self.batch.size > 1:
            return f"All rows of {place} caused it. Look at their inputs and labels."
        if len(self.rows) == 1:
            return f"Row {self.rows[0]} of {place} caused it. Look at its input and label."
        return (
            f"Rows {listing(self.rows, 12)} of {place} caused it. Look at their inputs and labels."
        )


class RowMeter:
    """Hooks the output of each layer with a weight matrix, and adds up the rows' estimates."""

    def __init__(self, names: Mapping[nn.Module, str], is_time_first: bool) -> None:
        self.batches: list[BatchRows] = []
        self.is_time_first = is_time_first
        """Whether the rows are the batch's second dimension, as with `batch_first=False`."""
        self.saw_time_first = False
        """Whether a module with `batch_first=False` has returned the batch's layout unchanged."""
        self._layers = {
            id(module) for module in names if any(map(_is_matrix, module._parameters.values()))
        }

    def begin_batch(self, batch: tuple[Any, Any], module: str | None = None) -> None:
        with unobserved():
            shapes = (tuple(tensor.shape[:2]) for tensor in tensors_in(batch) if tensor.ndim)
            shape = next(shapes, (0,))
        size = shape[-1] if self.is_time_first else shape[0]
        self.batches.append(BatchRows(module, size, shape))

    def after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) not in self._layers or not self.batches or not self.batches[-1].size:
            return
        batch = self.batches[-1]
        with unobserved():
            result = next(iter(float_outputs(output)), None)
            anchor = None if result is None else gradient_anchor(result)
            if result is None or anchor is None or anchor.numel() != result.numel():
                return
            first = next(iter(tensors_in(args)), None)
            shape = result.shape
            # With as many time steps as rows, nothing shows whether the model has swapped them.
            has_batch_layout = shape[:2] == batch.shape and len(set(batch.shape)) == 2
            if has_batch_layout and vars(module).get("batch_first") is False:
                self.saw_time_first = True
            is_swapped = has_batch_layout and self.is_time_first
            if is_swapped:
                result = result.transpose(0, 1)
                first = first.transpose(0, 1) if first is not None and first.ndim > 1 else None
            if result.ndim and result.numel() and len(result) % batch.size == 0:
                feature_dim = 1 if isinstance(module, torch_internals.ConvNd) else -1
                mean, variance = _input_moments(first, len(result), batch.size, feature_dim)
                hook = partial(_add_estimate, batch, shape, is_swapped, feature_dim, mean, variance)
                anchor.register_hook(hook)


def find_spike_rows(batches: list[BatchRows], healthy: float | None) -> SpikeRows | None:
    """Finds the batch with the largest row norm, and its rows with unusually large norms.

    `healthy` is the largest norm of a row in a batch that caused no spike, if that is known.
    """
    batches = [batch for batch in batches if batch.norms.any()]
    if not batches:
        return None
    worst = max(batches, key=lambda batch: batch.norms.max())
    peers = [batch for batch in batches if batch.module == worst.module]
    norms = np.sort(np.concatenate([batch.norms for batch in peers]))[::-1]
    negligible = _NEGLIGIBLE * norms[0]
    max_count = min(len(norms) // 2, int(np.count_nonzero(norms >= negligible)))
    gaps = [
        count
        for count in range(1, max_count + 1)
        if norms[count - 1] >= _OUTLIER_FACTOR * norms[count]
    ]
    if len(norms) < FEW_ROWS:
        known = healthy if healthy is not None and healthy < np.inf else None
        gaps = [1] * bool(
            norms[1:].size and norms[0] >= _FACTOR_AMONG_FEW * max(norms[1], known or 0)
        )
        threshold = norms[0] if gaps else np.inf if known is None else _FACTOR_AMONG_FEW * known
    elif gaps:
        threshold = norms[gaps[-1] - 1]
    elif healthy is None:
        threshold = max(_ABOVE_THE_MEDIAN * np.median(norms), negligible)
    else:
        threshold = max(_ABOVE_A_HEALTHY_BATCH * healthy, negligible)
    number = next(number for number, batch in enumerate(peers, 1) if batch is worst)
    place = f"the batch of call {number} of {len(peers)}" if len(peers) > 1 else "the batch"
    return SpikeRows(worst, place, np.flatnonzero(worst.norms >= threshold).tolist(), bool(gaps))


def _is_matrix(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad and parameter.ndim > 1


def _by_row(tensor: Tensor, rows: int, feature_dim: int) -> Tensor:
    """Reshapes a tensor to [rows, positions, features]."""
    tensor = (
        tensor.detach()[:, None] if tensor.ndim == 1 else tensor.detach().movedim(feature_dim, -1)
    )
    return tensor.reshape(rows, -1, tensor.shape[-1])


def _squared_norms(tensor: Tensor, *dimensions: int) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(tensor, dim=dimensions, dtype=wide)
    return norms.cpu().double().square()


def _input_moments(
    layer_input: Tensor | None, length: int, rows: int, feature_dim: int
) -> tuple[Any, Any]:
    """The squared norm of each row's mean input, and the variance around that mean."""
    if layer_input is None or not (
        has_storage(layer_input) and layer_input.ndim and len(layer_input) == length
    ):
        return 0.0, 1.0
    if not is_inexact(layer_input):  # An index stands for a one-hot vector.
        frequencies = [
            row.unique(return_counts=True)[1].cpu() / len(row)
            for row in layer_input.reshape(rows, -1)
        ]
        mean = torch.stack([row.square().sum() for row in frequencies]).double()
        return mean, 1 - mean
    inputs = _by_row(layer_input, rows, feature_dim)
    mean = _squared_norms(inputs.mean(1), 1)
    return mean, (_squared_norms(inputs, 1, 2) / inputs.shape[1] - mean).clamp(min=0)


def _add_estimate(
    batch: BatchRows,
    shape: Any,
    is_swapped: bool,
    feature_dim: int,
    mean: Any,
    variance: Any,
    gradient: Tensor | None,
) -> None:
    """A gradient hook that adds one layer's estimate to `batch.squares`."""
    with unobserved():
        if gradient is not None and has_storage(gradient):
            gradient = gradient.reshape(shape)
            if is_swapped:
                gradient = gradient.transpose(0, 1)
            rows = _by_row(gradient, batch.size, feature_dim)
            squares = _squared_norms(rows.sum(1), 1) * mean + _squared_norms(rows, 1, 2) * variance
            has_rows_first = len(gradient) == batch.size
            batch.squares[has_rows_first] = batch.squares.get(has_rows_first, 0) + squares
