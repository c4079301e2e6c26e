"""The handlers that turn batches into means, metrics and predictions."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pystate._common.checks import one_of
from pystate._common.nested import map_leaves
from pystate.callbacks import EvalPrediction
from pystate.gathering import (
    DistributedOperationException,
    EvalLoopContainer,
    gather,
    nested_truncate,
)
from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler
from pystate.trainer._data.batches import IGNORED, predictions_in, sample_count
from pystate.trainer._data.weighting import is_summed, weight_of_step
from pystate.trainer._torch_lib.base import NOTHING

INNER_KEY = "means"


class MetricsHandler(Handler):
    _collected: EvalLoopContainer | None = None

    def start_pass(self, ctx: Context) -> None:
        wanted = str(ctx.status) != "TRAIN" and _dataset_metrics(ctx)
        self._collected = EvalLoopContainer() if wanted else None

    def handle(self, ctx: Context) -> None:
        if (metrics := ctx.run.metrics) is NOTHING:
            return
        step = ctx.step
        step.metrics = metrics(ctx)
        if self._collected is not None:
            predictions = predictions_in(step.y_pred)
            if isinstance(predictions, Mapping) and list(predictions) == ["logits"]:
                predictions = predictions["logits"]
            elif type(predictions) is tuple and len(predictions) == 1:
                (predictions,) = predictions
            labels = None if step.y_true is NOTHING else step.y_true
            self._collected.add(_of_all_ranks(ctx, (predictions, labels)))

    def end_pass(self, ctx: Context) -> None:
        collected, self._collected = self._collected, None
        if collected is not None:
            prediction = EvalPrediction(*collected.get_arrays())
            ctx.status.init_avg_inner_ctx(ctx, INNER_KEY)
            whole = ctx.status.get_avg_inner_ctx(ctx, INNER_KEY).setdefault("whole", {})
            for metric in _dataset_metrics(ctx):
                whole |= metric._named(metric.compute(prediction))


class AverageHandler(Handler):
    """Keeps the running means. The loss is weighted by `step.weight`, and metrics by samples.

    They are this rank's until the pass ends, and then those of all ranks.
    """

    INNER_KEY = INNER_KEY

    def __init__(self, type: str = "avg") -> None:
        one_of(type, "AverageHandler: type", ("avg", "clear"))
        self.type = type
        self._sums: Any = None

    def start_pass(self, ctx: Context) -> None:
        ctx.status.init_avg_inner_ctx(ctx, INNER_KEY)
        self._sums = ctx.status.get_avg_inner_ctx(ctx, INNER_KEY)

    def handle(self, ctx: Context) -> None:
        (self.clear if self.type == "clear" else self.average)(ctx)

    def clear(self, ctx: Context) -> None:
        ctx.status.clear_avg_info(ctx, INNER_KEY)

    def average(self, ctx: Context) -> None:
        if self._sums is None:  # under an Iteration of the user's own
            ctx.status.init_avg_inner_ctx(ctx, INNER_KEY)
        step, sums = ctx.step, self._sums or ctx.status.get_avg_inner_ctx(ctx, INNER_KEY)
        if step.filler:
            return
        counts = sums["count"]
        loss, weight = weighted_loss(ctx)
        if weight:
            sums["loss"] += loss
            counts[None] = counts.get(None, 0) + weight
        if step.metrics is not NOTHING:
            samples = sample_count(step.y_true, step.x)
            for name, value in step.metrics.items():
                sums["metrics"][name] = sums["metrics"].get(name, 0) + value * samples
                counts[name] = counts.get(name, 0) + samples
        _publish(ctx, sums)

    def end_pass(self, ctx: Context) -> None:
        sums, self._sums, ranks = self._sums, None, ctx._run_state.ranks
        if self.type == "clear":
            return
        _publish(ctx, sums | added_up(ranks.each(sums)) if ranks.shares > 1 else sums)


class CollectHandler(Handler):
    """Gathers the model's outputs, for `predict` to return."""

    def __init__(self, padding_index: Any = IGNORED) -> None:
        self._padding = padding_index
        self._collected: EvalLoopContainer | None = EvalLoopContainer(padding_index=padding_index)

    def handle(self, ctx: Context) -> None:
        if self._collected is None:
            return
        try:
            self._collected.add(_of_all_ranks(ctx, predictions_in(ctx.step.y_pred), self._padding))
            self._collected.to_cpu_and_numpy()
        except (TypeError, ValueError, DistributedOperationException) as error:
            # A script may read such outputs in step_end, and not want them returned.
            self._collected = None
            warnings.warn(
                f"predict returns None, as the outputs do not join: {error}", stacklevel=2
            )

    def outputs(self) -> Any:
        arrays = self._collected and self._collected.get_arrays()
        return map_leaves(lambda _, leaf: _as_tensor(leaf), arrays)


def added_up(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The running sums of several ranks as one."""
    sums: dict[str, Any] = {"count": {}, "loss": sum(part["loss"] for part in parts), "metrics": {}}
    for key in ("count", "metrics"):
        for name, value in (item for part in parts for item in part[key].items()):
            sums[key][name] = sums[key].get(name, 0) + value
    return sums


def weighted_loss(ctx: Context) -> tuple[float, float]:
    """What this batch adds to the sum of a mean loss, and to its divisor."""
    step = ctx.step
    if step.loss is NOTHING or not (weight := weight_of_step(step)):
        return 0, 0
    loss = step.loss.item()
    # A step that the scaler skips, or that watch drops, should not spoil the mean.
    if not math.isfinite(loss) and _drops_bad_steps(ctx):
        return 0, 0
    return loss if is_summed(ctx.run.loss) else loss * weight, weight


def _publish(ctx: Context, sums: dict[str, Any]) -> None:
    counts, metrics = sums["count"], sums["metrics"]
    loss = sums["loss"] / counts[None] if None in counts else NOTHING
    metrics = {name: total / counts[name] for name, total in metrics.items()} if metrics else {}
    ctx.status.set_avg_loss_and_metrics(
        ctx, loss, metrics | sums["whole"] if "whole" in sums else metrics
    )


def _drops_bad_steps(ctx: Context) -> bool:
    skipping = ctx.run.scaler is not NOTHING or ctx.run.watch._monitor.options.on_fault == "skip"
    return skipping and str(ctx.status) == "TRAIN"


def _dataset_metrics(ctx: Context) -> Any:
    return getattr(ctx.run.metrics, "over_datasets", list)()


def _of_all_ranks(ctx: Context, data: Any, padding: Any = IGNORED) -> Any:
    if ctx._run_state.ranks.shares == 1:
        return data
    return gather(nested_truncate(data, 0) if ctx.step.filler else data, padding)


def _as_tensor(leaf: Any) -> Any:
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return torch.from_numpy(leaf) if numeric else leaf
