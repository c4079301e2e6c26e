"""Runs one rank's share of an operation.

Most operations run unchanged on their local shards. This module implements those that cannot.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.tracing import named_arguments
from pystate.parallel import _randomness
from pystate.parallel._collectives import Grid
from pystate.parallel._graph import Op, is_random
from pystate.parallel._layouts import (
    PARTIAL,
    REPLICATED,
    Layout,
    Port,
    axes_of,
    devices_along,
    local_shape,
)
from pystate.parallel._rewrites import op_name
from pystate.parallel._strategies import Choice

_NONE, _MEAN, _SUM = range(3)  # aten's numbers for a loss's reduction
_IGNORED_CLASS = -(1 << 62)  # an ignore_index that no real target can equal


@dataclass(frozen=True)
class LocalOp:
    """An operation with its chosen sharding, as this rank runs it."""

    op: Op
    node: Any
    choice: Choice
    layout: Layout  # the result's layout
    grid: Grid

    @property
    def sharded_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, label in enumerate(self.choice) if label >= 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard of the result."""
        return local_shape(self.op.shape or (), self.layout, self.grid.mesh)

    def run(self, args: Any, kwargs: Any) -> Any:
        family = self.op.rule and self.op.rule.family
        target = self.node.target
        if family == "reshape":  # `view` could fail, since a converted tensor has other strides.
            return args[0].reshape(self.shape)
        if not self.sharded_axes:
            return target(*args, **kwargs)
        if family in ("dropout", "attention") and is_random(self.node):
            if not _randomness.draws_full_masks(self.grid.device):
                with _randomness.drawing_for_shard(self.grid.device, self._mask_index()):
                    return target(*args, **kwargs)
            with_full_mask = _dropout if family == "dropout" else _attention_with_dropout
            return with_full_mask(self, named_arguments(target, args, kwargs))
        if family in _SHARDED_VERSIONS:
            return _SHARDED_VERSIONS[family](self, named_arguments(target, args, kwargs))
        return target(*args, **kwargs)

    def _mask_index(self) -> int:
        """A number that is equal on the ranks that must draw the same dropout mask."""
        by_channel = op_name(self.node) == "feature_dropout"  # It draws once per channel.
        axes = tuple(axis for axis in self.sharded_axes if not by_channel or self.layout[axis] < 2)
        return self.grid.position(axes)


def _dropout(local_op: LocalOp, arguments: dict[str, Any]) -> Tensor:
    """Draw the full mask as a single process would, and apply this rank's shard of it."""
    x = arguments["input"]
    traced = local_op.node.args[0].meta["val"]
    # A mask is drawn in memory order, so the strides must be those of an unsharded run.
    ones = torch.empty_permuted(traced.shape, traced.dim_order(), dtype=x.dtype, device=x.device)
    mask = local_op.node.target(ones.fill_(1), arguments["p"], True)
    result: Tensor = x * local_op.grid.local_shard(mask, local_op.layout)
    return result


def _attention_with_dropout(local_op: LocalOp, arguments: dict[str, Any]) -> Tensor:
    """Unfused attention, so that the dropout mask can be a shard of the full mask."""
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    mask = arguments["attn_mask"]
    dtype = query.dtype
    query, key, value = (x.to(torch.promote_types(dtype, torch.float)) for x in (query, key, value))
    if arguments["enable_gqa"]:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scale = query.size(-1) ** -0.5 if arguments["scale"] is None else arguments["scale"]
    scores = query @ key.mT * scale
    if arguments["is_causal"]:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch_internals.safe_softmax(scores, -1)  # A fully masked row gives zeros.
    ones = weights.new_ones((*(local_op.op.shape or ())[:-1], key.size(-2)))
    full_mask = F.dropout(ones, arguments["dropout_p"])
    result: Tensor = (weights * local_op.grid.local_shard(full_mask, local_op.layout)) @ value
    return result.to(local_op.node.meta["val"].dtype)


def _expand(local_op: LocalOp, arguments: dict[str, Any]) -> Any:
    return arguments["self"].expand(local_op.shape)


def _reduction(local_op: LocalOp, arguments: dict[str, Any]) -> Any:
    """A local sum or mean, scaled so that the ranks' partial results add up."""
    result = local_op.node.target(**arguments)
    shards = devices_along(axes_of(local_op.layout, PARTIAL), local_op.grid.mesh)
    return result / shards if op_name(local_op.node) == "mean" else result


def _embedding(local_op: LocalOp, arguments: dict[str, Any]) -> Any:
    """With the table sharded by rows, each rank gives zeros for the other ranks' rows."""
    axes = axes_of(local_op.layout, PARTIAL)
    if not axes:
        return local_op.node.target(**arguments)
    weight = arguments["weight"]
    first, local_indices, elsewhere = _find_rows(local_op, arguments["indices"], len(weight), axes)
    padding = arguments["padding_idx"] - first
    local_indices = local_indices.masked_fill(elsewhere, 0)
    vectors = F.embedding(local_indices, weight, padding if 0 <= padding < len(weight) else None)
    return vectors.masked_fill(elsewhere.unsqueeze(-1), 0)


def _cross_entropy(local_op: LocalOp, arguments: dict[str, Any]) -> Any:
    """Cross-entropy sharded by rows (label 0), by classes (label 1), or by both."""
    targets = arguments["target"]
    is_mean = arguments["reduction"] == _MEAN
    row_layout = tuple(0 if label == 0 else REPLICATED for label in local_op.choice)
    local_arguments = arguments | {"target": local_op.grid.local_shard(targets, row_layout)}
    if is_mean:
        local_arguments["reduction"] = _SUM
    if 1 in local_op.choice:
        loss = _cross_entropy_by_class(local_op, local_arguments)
    else:
        loss = local_op.node.target(**local_arguments)
    if not is_mean:
        return loss
    counted = targets != arguments["ignore_index"]
    if arguments["weight"] is None:
        return loss / counted.sum()
    return loss / (arguments["weight"][targets * counted] * counted).sum()


def _cross_entropy_by_class(local_op: LocalOp, arguments: dict[str, Any]) -> Tensor:
    """The loss of the rows whose target class this rank holds.

    The ranks exchange only each row's logsumexp.
    """
    axes = axes_of(local_op.choice, 1)
    targets, weight = arguments["target"], arguments["weight"]
    scores = arguments["self"].to(torch.promote_types(arguments["self"].dtype, torch.float))
    # The clamp keeps the gradient finite when all of a row's local classes are masked with -inf.
    local_normalisers = scores.clamp_min(torch.finfo(scores.dtype).min).logsumexp(1)
    normalisers = _gather_statistics(local_op, local_normalisers, axes).logsumexp(0)
    first, local_indices, elsewhere = _find_rows(local_op, targets, scores.size(1), axes)
    skipped = elsewhere | (targets == arguments["ignore_index"])
    loss = F.nll_loss(
        scores - normalisers[:, None],
        local_indices.masked_fill(skipped, _IGNORED_CLASS),
        None if weight is None else weight[first : first + scores.size(1)].to(scores.dtype),
        ignore_index=_IGNORED_CLASS,
        reduction="none" if arguments["reduction"] == _NONE else "sum",
    )
    return loss.to(local_op.node.meta["val"].dtype)


def _find_rows(
    local_op: LocalOp, indices: Tensor, count: int, axes: tuple[int, ...]
) -> tuple[int, Tensor, Tensor]:
    """Locate `indices` in a sharded table, of which each rank holds `count` rows.

    Return this rank's first row, the indices relative to that row, and a mask of the indices that
    other ranks hold. An index outside the table is not masked, so every rank raises for it as a
    single process would.
    """
    first = local_op.grid.position(axes) * count
    total = count * devices_along(axes, local_op.grid.mesh)
    local = indices.long() - first
    return first, local, ((local < 0) | (local >= count)) & (indices >= 0) & (indices < total)


def _gather_statistics(local_op: LocalOp, statistics: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Stack the statistics of the ranks along `axes`, with a differentiable all-gather."""
    sharded = tuple(0 if axis in axes else REPLICATED for axis in range(len(local_op.choice)))
    gradient_layout = tuple(PARTIAL if dim == 0 else dim for dim in sharded)
    replicated = Port((REPLICATED,) * len(sharded), gradient_layout)
    stacked: Tensor = local_op.grid.convert(statistics[None], Port(sharded, sharded), replicated)
    return stacked


def _batch_norm(local_op: LocalOp, arguments: dict[str, Any]) -> Any:
    """Batch norm over a sharded batch. In training it uses the full batch's statistics."""
    if not arguments["training"]:
        return local_op.node.target(**arguments)
    x = arguments["input"].to(torch.promote_types(arguments["input"].dtype, torch.float))
    # Ranks exchange means and variances, since sums of squares cancel when the mean is large.
    local_statistics = torch.stack(torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
    per_rank = _gather_statistics(local_op, local_statistics, local_op.sharded_axes)
    variance_of_means, mean = torch.var_mean(per_rank[:, 1], 0, correction=0)
    variance = per_rank[:, 0].mean(0) + variance_of_means
    if arguments["running_mean"] is not None:
        count = len(per_rank) * x.numel() // x.size(1)
        updates = {"running_mean": mean, "running_var": variance * count / (count - 1)}
        for name, new in updates.items():
            # Writing through .data leaves the version counter alone, as torch's own kernel does.
            running = arguments[name].data
            running.lerp_(new.detach().to(running.dtype), arguments["momentum"])
    by_channel = (-1, *(1,) * (x.ndim - 2))
    result = (x - mean.view(by_channel)) * torch.rsqrt(variance + arguments["eps"]).view(by_channel)
    if arguments["weight"] is not None:
        result = result * arguments["weight"].view(by_channel)
    if arguments["bias"] is not None:
        result = result + arguments["bias"].view(by_channel)
    return result.to(arguments["input"].dtype)


_SHARDED_VERSIONS: dict[str | None, Callable[[LocalOp, dict[str, Any]], Any]] = {
    "expand": _expand,
    "reduction": _reduction,
    "embedding": _embedding,
    "cross_entropy": _cross_entropy,
    "batch_norm": _batch_norm,
}
