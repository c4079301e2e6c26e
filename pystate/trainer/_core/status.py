"""The statuses, which hold what differs between training, validation, evaluation and prediction."""

from typing import Any

from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import NOTHING
from pystate.trainer._torch_lib.registry import Registry

proxy_status = Registry("proxy_status")
"""The Status classes, under the names that StatusHandler takes."""


class Status:
    """The behaviour of one phase of a run: its model mode, its data, and where its means go.

    The current status is `ctx.status`, and its `str` names the phase. To add a phase, register a
    subclass in `proxy_status` and select it with a `StatusHandler`.
    """

    def set_model_mode(self, ctx: Context) -> None:
        """Put `ctx.model` in training or eval mode, as this phase needs."""

    def get_dataset(self, ctx: Context) -> None:
        """Put this phase's loader in `ctx.dataset`."""

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        """Return the running means in `ctx.epoch` as text for display, such as "loss: 0.12345"."""
        return []

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        """Store the mean `loss` and the dict of mean `metrics` in `ctx.epoch`."""

    def init_avg_inner_ctx(self, ctx: Context, INNER_KEY: str) -> None:
        """Create this phase's running sums in `ctx.inner[INNER_KEY]`, unless they exist."""
        if ctx.inner[INNER_KEY] is NOTHING:
            ctx.inner[INNER_KEY] = {}
        ctx.inner[INNER_KEY].setdefault(str(self), {"count": {}, "loss": 0.0, "metrics": {}})

    def get_avg_inner_ctx(self, ctx: Context, INNER_KEY: str) -> Any:
        """Return this phase's running sums from `ctx.inner[INNER_KEY]`.

        The dict holds the weighted sums under "loss" and "metrics". Its "count" holds the total
        weights by metric name, with the weight of the loss under None.
        """
        ctx.epoch._unread.read()
        return ctx.inner[INNER_KEY][str(self)]

    def clear_avg_info(self, ctx: Context, INNER_KEY: str) -> None:
        """Reset this phase's sums in `ctx.inner[INNER_KEY]`, and its means in `ctx.epoch`."""
        ctx.inner[INNER_KEY].pop(str(self), None)
        self.init_avg_inner_ctx(ctx, INNER_KEY)
        self.set_avg_loss_and_metrics(ctx, NOTHING, NOTHING)

    def __str__(self) -> str:
        return "BASE"


@proxy_status.register("train")
class TrainStatus(Status):
    """The training phase, "TRAIN". Its means are `ctx.epoch.train_loss` and `train_metrics`."""

    def set_model_mode(self, ctx: Context) -> None:
        """Put `ctx.model` in training mode.

        Modules that the user put in eval mode while the model was in training mode, such as a
        frozen batch norm, stay in eval mode.
        """
        restore_training_modes(ctx)
        ctx.inner.training_modes = NOTHING

    def get_dataset(self, ctx: Context) -> None:
        ctx.dataset = ctx.run.train_provider(ctx)

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        return _as_text("loss", ctx.epoch.train_loss, ctx.epoch.train_metrics)

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        epoch = ctx.epoch
        epoch.train_loss = loss
        epoch.train_metrics = metrics

    def __str__(self) -> str:
        return "TRAIN"


@proxy_status.register("eval")
class EvalStatus(Status):
    """The phase of `Proxy.eval`, "EVAL". Its means are `ctx.epoch.eval_loss` and `eval_metrics`."""

    def set_model_mode(self, ctx: Context) -> None:
        """Put `ctx.model` in eval mode, and remember which modules were in it already."""
        if ctx.model.training:
            ctx.inner.training_modes = [
                module for module in ctx.model.modules() if not module.training
            ]
        ctx.model.eval()

    def get_dataset(self, ctx: Context) -> None:
        ctx.dataset = ctx.run.eval_provider(ctx)

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        return _as_text("loss", ctx.epoch.eval_loss, ctx.epoch.eval_metrics)

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        ctx.epoch.eval_loss = loss
        ctx.epoch.eval_metrics = metrics

    def __str__(self) -> str:
        return "EVAL"


@proxy_status.register("val")
class ValStatus(EvalStatus):
    """Validation during training, "VAL". It is like `EvalStatus`, with "val_" before each name."""

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        return _as_text("val_loss", ctx.epoch.eval_loss, ctx.epoch.eval_metrics)

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        if metrics is not NOTHING:
            metrics = {f"val_{name}": value for name, value in metrics.items()}
        super().set_avg_loss_and_metrics(ctx, loss, metrics)

    def __str__(self) -> str:
        return "VAL"


@proxy_status.register("predict")
class PredictStatus(EvalStatus):
    """The phase of `Proxy.predict`, "PREDICT". It uses eval mode, and shows no means."""

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        """Ignore `ctx` and return an empty list, since prediction has no means."""
        return []

    def __str__(self) -> str:
        return "PREDICT"


def restore_training_modes(ctx: Context) -> None:
    """Return to training mode, except for the modules that the user had put in eval mode."""
    if not ctx.model.training:
        ctx.model.train()
        for module in ctx.inner.training_modes:
            module.training = False


def named_results(loss_name: str, loss: Any, metrics: Any) -> dict[str, float]:
    return ({} if loss is NOTHING else {loss_name: loss}) | dict(metrics or {})


def epoch_results(ctx: Context, train: bool = True, validation: bool = True) -> dict[str, float]:
    epoch = ctx.epoch
    results: dict[str, float] = {}
    if train:
        results |= named_results("loss", epoch.train_loss, epoch.train_metrics)
    if validation:
        results |= named_results("val_loss", epoch.eval_loss, epoch.eval_metrics)
    return results


def _as_text(loss_name: str, loss: Any, metrics: Any) -> list[str]:
    return [
        f"{name}: {value:.5f}" for name, value in named_results(loss_name, loss, metrics).items()
    ]
