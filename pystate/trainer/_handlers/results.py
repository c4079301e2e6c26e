"""The handlers that turn batches into means, metrics and predictions."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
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
from pystate.kernels._unwrap import has_storage
from pystate.monitor._watch import Host
from pystate.trainer._core.context import Context
from pystate.trainer._core.handler import Handler
from pystate.trainer._data.batches import IGNORED, predictions_in, sample_count
from pystate.trainer._data.weighting import is_summed, weight_of_step
from pystate.trainer._torch_lib.base import NOTHING

INNER_KEY = "means"


class MetricsHandler(Handler):
    """Computes each batch's metrics into `ctx.step.metrics`.

    Outside training, it also collects the predictions and the targets of all ranks for each
    `DatasetMetric`, and computes those when the pass ends.
    """

    _collected: EvalLoopContainer | None = None

    def start_pass(self, ctx: Context) -> None:
        """Start collecting, if `ctx` has a `DatasetMetric` and is not training."""
        wanted = str(ctx.status) != "TRAIN" and _dataset_metrics(ctx)
        self._collected = EvalLoopContainer() if wanted else None

    def handle(self, ctx: Context) -> None:
        """Compute the metrics of the batch in `ctx.step`, and collect its predictions if needed."""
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
            self._collected.add(_gathered(ctx, (predictions, labels)))

    def end_pass(self, ctx: Context) -> None:
        """Compute each `DatasetMetric` of `ctx` from the collected predictions."""
        collected, self._collected = self._collected, None
        if collected is not None:
            prediction = EvalPrediction(*collected.get_arrays())
            ctx.status.init_avg_inner_ctx(ctx, INNER_KEY)
            dataset_results = ctx.status.get_avg_inner_ctx(ctx, INNER_KEY).setdefault("whole", {})
            for metric in _dataset_metrics(ctx):
                dataset_results |= metric._named(metric.compute(prediction))


class AverageHandler(Handler):
    """Keeps the running means of the loss and the metrics in `ctx.epoch`.

    The loss is weighted by `ctx.step.weight`, and the metrics by the number of samples. The means
    cover this rank's batches until the pass ends, and then those of all ranks.

    Args:
        type: "avg" adds each batch to the means, and "clear" resets them.
    """

    INNER_KEY = INNER_KEY

    def __init__(self, type: str = "avg") -> None:
        one_of(type, "AverageHandler: type", ("avg", "clear"))
        self.type = type
        self._sums: Any = None

    def start_pass(self, ctx: Context) -> None:
        """Look up the running sums of `ctx.status`, and create them if needed."""
        ctx.status.init_avg_inner_ctx(ctx, INNER_KEY)
        self._sums = ctx.status.get_avg_inner_ctx(ctx, INNER_KEY)

    def handle(self, ctx: Context) -> None:
        """Call `average(ctx)` or `clear(ctx)`, as `type` says."""
        if self.type == "clear":
            self.clear(ctx)
        else:
            self.average(ctx)

    def clear(self, ctx: Context) -> None:
        """Reset the running sums and the means of `ctx.status`."""
        ctx.status.clear_avg_info(ctx, INNER_KEY)

    def average(self, ctx: Context) -> None:
        """Add the batch in `ctx.step` to the means, unless it is a filler."""
        if self._sums is None:  # A custom Iteration handler has not called start_pass.
            ctx.status.init_avg_inner_ctx(ctx, INNER_KEY)
        step = ctx.step
        sums = self._sums or ctx.status.get_avg_inner_ctx(ctx, INNER_KEY)
        if step.filler:
            return
        if step.metrics is not NOTHING:
            counts = sums["count"]
            samples = sample_count(step.y_true, step.x)
            for name, value in step.metrics.items():
                sums["metrics"][name] = sums["metrics"].get(name, 0) + value * samples
                counts[name] = counts.get(name, 0) + samples
        with_weighted_loss(ctx, _add_loss, ctx, ctx.status, sums)

    def end_pass(self, ctx: Context) -> None:
        """Replace this rank's means in `ctx.epoch` with the means over all ranks."""
        sums = self._sums
        self._sums = None
        ranks = ctx._run_state.ranks
        if self.type == "clear":
            return
        ctx.epoch._unread.read()
        if ranks.shares > 1:
            sums = sums | merged_sums(ranks.all_gather(sums))
        _publish(ctx, ctx.status, sums)


class CollectHandler(Handler):
    """Gathers the model's outputs, for `predict` to return."""

    def __init__(self, padding_index: Any = IGNORED) -> None:
        self._padding = padding_index
        self._collected: EvalLoopContainer | None = EvalLoopContainer(padding_index=padding_index)

    def handle(self, ctx: Context) -> None:
        if self._collected is None:
            return
        try:
            self._collected.add(_gathered(ctx, predictions_in(ctx.step.y_pred), self._padding))
            self._collected.to_cpu_and_numpy()
        except (TypeError, ValueError, DistributedOperationException) as error:
            # This is not an error, since a script may only want to read the outputs in step_end.
            self._collected = None
            warnings.warn(
                f"predict returns None, as the outputs cannot be concatenated: {error}",
                stacklevel=2,
            )

    def outputs(self) -> Any:
        arrays = self._collected and self._collected.get_arrays()
        return map_leaves(lambda _, leaf: _as_tensor(leaf), arrays)


def merged_sums(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Add up the running sums of several ranks."""
    sums: dict[str, Any] = {"count": {}, "loss": sum(part["loss"] for part in parts), "metrics": {}}
    for key in ("count", "metrics"):
        for name, value in (item for part in parts for item in part[key].items()):
            sums[key][name] = sums[key].get(name, 0) + value
    return sums


def with_weighted_loss(ctx: Context, use: Callable[..., None], *args: Any) -> None:
    """Call `use(*args, weighted loss, weight)` for this batch. On a GPU that happens later."""
    step = ctx.step
    loss = step.loss
    if loss is NOTHING or not (weight := weight_of_step(step)):
        return use(*args, 0, 0)
    factor = 1 if is_summed(ctx.run.loss) else weight
    if not loss.is_cpu:
        # Metrics are published with the mean loss, and have waited for the GPU already.
        if step.metrics is NOTHING and has_storage(loss):
            later = partial(_weigh, ctx, ctx.status, use, args, factor, weight)
            return ctx.epoch._unread.add(loss, later)
        ctx.epoch._unread.read()
    _weigh(ctx, ctx.status, use, args, factor, weight, loss.item())


def _weigh(
    ctx: Context, status: Any, use: Any, args: Any, factor: float, weight: float, loss: float
) -> None:
    # A step that the scaler skips or a watch drops must not make the mean non-finite.
    if math.isfinite(loss) or not (str(status) == "TRAIN" and _drops_bad_steps(ctx)):
        use(*args, loss * factor, weight)
    else:
        use(*args, 0, 0)


def _add_loss(ctx: Context, status: Any, sums: dict[str, Any], loss: float, weight: float) -> None:
    if weight:
        sums["loss"] += loss
        counts = sums["count"]
        counts[None] = counts.get(None, 0) + weight
    _publish(ctx, status, sums)


def _publish(ctx: Context, status: Any, sums: dict[str, Any]) -> None:
    """Turn running sums into means, and store those in `ctx.epoch`."""
    counts = sums["count"]
    metrics = sums["metrics"]
    loss = sums["loss"] / counts[None] if None in counts else NOTHING
    metrics = {name: total / counts[name] for name, total in metrics.items()} if metrics else {}
    if "whole" in sums:  # This key holds the results of each DatasetMetric.
        metrics |= sums["whole"]
    status.set_avg_loss_and_metrics(ctx, loss, metrics)


def _drops_bad_steps(ctx: Context) -> bool:
    return ctx.run.scaler is not NOTHING or Host(ctx.run.watch).skips_faults


def _dataset_metrics(ctx: Context) -> Any:
    return getattr(ctx.run.metrics, "over_datasets", list)()


def _gathered(ctx: Context, data: Any, padding: Any = IGNORED) -> Any:
    """Concatenate a batch's data over the ranks. A filler contributes no rows."""
    if ctx._run_state.ranks.shares == 1:
        return data
    return gather(nested_truncate(data, 0) if ctx.step.filler else data, padding)


def _as_tensor(leaf: Any) -> Any:
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    return torch.from_numpy(leaf) if numeric else leaf
