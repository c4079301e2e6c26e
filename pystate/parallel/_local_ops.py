"""Runs one rank's part of an operation. Most need nothing but smaller tensors; the rest is here."""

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
from pystate.parallel._layouts import PARTIAL, WHOLE, Layout, Port, axes_of, devices_along
from pystate.parallel._layouts import local_shape as shape_of_part
from pystate.parallel._rewrites import op_name
from pystate.parallel._strategies import Choice

_NONE, _MEAN, _SUM = range(3)  # aten's numbers for a loss's reduction
_NO_CLASS = -(1 << 62)


@dataclass(frozen=True)
class Part:
    op: Op
    node: Any
    choice: Choice
    layout: Layout  # of the result
    grid: Grid

    @property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, label in enumerate(self.choice) if label >= 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of_part(self.op.shape or (), self.layout, self.grid.mesh)

    def run(self, args: Any, kwargs: Any) -> Any:
        family, target = self.op.rule and self.op.rule.family, self.node.target
        if family == "reshape":  # never `view`: a converted tensor has other strides
            return args[0].reshape(self.shape)
        if not self.cut_axes:
            return target(*args, **kwargs)
        if family in ("dropout", "attention") and is_random(self.node):
            if not _randomness.draws_whole_masks(self.grid.device):
                with _randomness.drawing_for_part(self.grid.device, self._mask_number()):
                    return target(*args, **kwargs)
            special = _dropout if family == "dropout" else _attention_with_dropout
            return special(self, named_arguments(target, args, kwargs))
        if family in _SPECIAL:
            return _SPECIAL[family](self, named_arguments(target, args, kwargs))
        return target(*args, **kwargs)

    def _mask_number(self) -> int:
        by_channel = op_name(self.node) == "feature_dropout"  # one draw for all of a channel
        axes = tuple(axis for axis in self.cut_axes if not by_channel or self.layout[axis] < 2)
        return self.grid.position(axes)


def _dropout(part: Part, a: dict[str, Any]) -> Tensor:
    x, traced = a["input"], part.node.args[0].meta["val"]
    # Masks are drawn in the order of memory, so the strides must be those of one process.
    ones = torch.empty_permuted(traced.shape, traced.dim_order(), dtype=x.dtype, device=x.device)
    mask = part.node.target(ones.fill_(1), a["p"], True)
    result: Tensor = x * part.grid.own_part(mask, part.layout)
    return result


def _attention_with_dropout(part: Part, a: dict[str, Any]) -> Tensor:
    query, key, value, mask = a["query"], a["key"], a["value"], a["attn_mask"]
    dtype = query.dtype
    query, key, value = (x.to(torch.promote_types(dtype, torch.float)) for x in (query, key, value))
    if a["enable_gqa"]:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if a["scale"] is None else a["scale"])
    if a["is_causal"]:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch_internals.safe_softmax(scores, -1)  # a row that is all masked gives zeros
    ones = weights.new_ones((*(part.op.shape or ())[:-1], key.size(-2)))
    kept = part.grid.own_part(F.dropout(ones, a["dropout_p"]), part.layout)
    result: Tensor = (weights * kept) @ value
    return result.to(part.node.meta["val"].dtype)


def _expand(part: Part, a: dict[str, Any]) -> Any:
    return a["self"].expand(part.shape)


def _reduction(part: Part, a: dict[str, Any]) -> Any:
    result = part.node.target(**a)
    parts = devices_along(axes_of(part.layout, PARTIAL), part.grid.mesh)
    return result / parts if op_name(part.node) == "mean" else result


def _embedding(part: Part, a: dict[str, Any]) -> Any:
    axes = axes_of(part.layout, PARTIAL)
    if not axes:
        return part.node.target(**a)
    weight = a["weight"]
    first, local, elsewhere = _find_rows(part, a["indices"], len(weight), axes)
    padding = a["padding_idx"] - first
    local = local.masked_fill(elsewhere, 0)
    found = F.embedding(local, weight, padding if 0 <= padding < len(weight) else None)
    return found.masked_fill(elsewhere.unsqueeze(-1), 0)


def _cross_entropy(part: Part, a: dict[str, Any]) -> Any:
    targets, mean = a["target"], a["reduction"] == _MEAN
    rows = tuple(0 if label == 0 else WHOLE for label in part.choice)
    own = a | {"target": part.grid.own_part(targets, rows)} | ({"reduction": _SUM} if mean else {})
    loss = _cross_entropy_by_class(part, own) if 1 in part.choice else part.node.target(**own)
    if not mean:
        return loss
    counted = targets != a["ignore_index"]
    if a["weight"] is None:
        return loss / counted.sum()
    return loss / (a["weight"][targets * counted] * counted).sum()


def _cross_entropy_by_class(part: Part, a: dict[str, Any]) -> Tensor:
    """The loss of the rows whose class is here. Only each row's normaliser is exchanged."""
    axes, targets, weight = axes_of(part.choice, 1), a["target"], a["weight"]
    scores = a["self"].to(torch.promote_types(a["self"].dtype, torch.float))
    # The floor keeps the gradient finite where all of a row's classes here are masked with -inf.
    own = scores.clamp_min(torch.finfo(scores.dtype).min).logsumexp(1)
    normalisers = _of_each_part(part, own, axes).logsumexp(0)
    first, local, elsewhere = _find_rows(part, targets, scores.size(1), axes)
    skipped = elsewhere | (targets == a["ignore_index"])
    loss = F.nll_loss(
        scores - normalisers[:, None],
        local.masked_fill(skipped, _NO_CLASS),
        None if weight is None else weight[first : first + scores.size(1)].to(scores.dtype),
        ignore_index=_NO_CLASS,
        reduction="none" if a["reduction"] == _NONE else "sum",
    )
    return loss.to(part.node.meta["val"].dtype)


def _find_rows(
    part: Part, indices: Tensor, count: int, axes: tuple[int, ...]
) -> tuple[int, Tensor, Tensor]:
    """This rank's first row of a cut table, the indices from there, and which are another's.

    An index that is no rank's stays out of range on all, so that all raise as one process would.
    """
    first, total = part.grid.position(axes) * count, count * devices_along(axes, part.grid.mesh)
    local = indices.long() - first
    return first, local, ((local < 0) | (local >= count)) & (indices >= 0) & (indices < total)


def _of_each_part(part: Part, own: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Stacks the statistics of the ranks along these axes."""
    cut = tuple(0 if axis in axes else WHOLE for axis in range(len(part.choice)))
    everywhere = Port((WHOLE,) * len(cut), tuple(PARTIAL if dim == 0 else dim for dim in cut))
    each: Tensor = part.grid.convert(own[None], Port(cut, cut), everywhere)
    return each


def _batch_norm(part: Part, a: dict[str, Any]) -> Any:
    if not a["training"]:
        return part.node.target(**a)
    x = a["input"].to(torch.promote_types(a["input"].dtype, torch.float))
    # Means and variances, not sums of squares, which cancel when the mean is large.
    own = torch.stack(torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
    each = _of_each_part(part, own, part.cut_axes)
    between, mean = torch.var_mean(each[:, 1], 0, correction=0)
    variance = each[:, 0].mean(0) + between
    if a["running_mean"] is not None:
        count = len(each) * x.numel() // x.size(1)
        news = {"running_mean": mean, "running_var": variance * count / (count - 1)}
        for name, new in news.items():
            # Through .data, as torch's own kernel leaves the version alone too.
            a[name].data.lerp_(new.detach().to(a[name].dtype), a["momentum"])
    by_channel = (-1, *(1,) * (x.ndim - 2))
    result = (x - mean.view(by_channel)) * torch.rsqrt(variance + a["eps"]).view(by_channel)
    if a["weight"] is not None:
        result = result * a["weight"].view(by_channel)
    if a["bias"] is not None:
        result = result + a["bias"].view(by_channel)
    return result.to(a["input"].dtype)


_SPECIAL: dict[str | None, Callable[[Part, dict[str, Any]], Any]] = {
    "expand": _expand,
    "reduction": _reduction,
    "embedding": _embedding,
    "cross_entropy": _cross_entropy,
    "batch_norm": _batch_norm,
}
