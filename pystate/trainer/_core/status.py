"""What differs between training, validation, evaluation and prediction."""

from typing import Any

from pystate.trainer._core.context import Context
from pystate.trainer._torch_lib.base import NOTHING
from pystate.trainer._torch_lib.registry import Registry

proxy_status = Registry("proxy_status")


class Status:
    def set_model_mode(self, ctx: Context) -> None:
        pass

    def get_dataset(self, ctx: Context) -> None:
        """Put this phase's loader in `ctx.dataset`."""

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        """The running means, as text to show."""
        return []

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        pass

    def init_avg_inner_ctx(self, ctx: Context, INNER_KEY: str) -> None:
        if ctx.inner[INNER_KEY] is NOTHING:
            ctx.inner[INNER_KEY] = {}
        ctx.inner[INNER_KEY].setdefault(str(self), {"count": {}, "loss": 0.0, "metrics": {}})

    def get_avg_inner_ctx(self, ctx: Context, INNER_KEY: str) -> Any:
        """The weighted sums of "loss" and "metrics", and under "count" their weights."""
        return ctx.inner[INNER_KEY][str(self)]

    def clear_avg_info(self, ctx: Context, INNER_KEY: str) -> None:
        ctx.inner[INNER_KEY].pop(str(self), None)
        self.init_avg_inner_ctx(ctx, INNER_KEY)
        self.set_avg_loss_and_metrics(ctx, NOTHING, NOTHING)

    def __str__(self) -> str:
        return "BASE"


@proxy_status.register("train")
class TrainStatus(Status):
    def set_model_mode(self, ctx: Context) -> None:
        """Parts that the user has put in eval mode, such as a frozen batch norm, stay in it."""
        restore_training_modes(ctx)
        ctx.inner.training_modes = NOTHING

    def get_dataset(self, ctx: Context) -> None:
        ctx.dataset = ctx.run.train_provider(ctx)

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        return _as_text("loss", ctx.epoch.train_loss, ctx.epoch.train_metrics)

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        epoch = ctx.epoch
        epoch.train_loss, epoch.train_metrics = loss, metrics

    def __str__(self) -> str:
        return "TRAIN"


@proxy_status.register("eval")
class EvalStatus(Status):
    def set_model_mode(self, ctx: Context) -> None:
        if ctx.model.training:
            ctx.inner.training_modes = [one for one in ctx.model.modules() if not one.training]
        ctx.model.eval()

    def get_dataset(self, ctx: Context) -> None:
        ctx.dataset = ctx.run.eval_provider(ctx)

    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        return _as_text("loss", ctx.epoch.eval_loss, ctx.epoch.eval_metrics)

    def set_avg_loss_and_metrics(self, ctx: Context, loss: Any, metrics: Any) -> None:
        ctx.epoch.eval_loss, ctx.epoch.eval_metrics = loss, metrics

    def __str__(self) -> str:
        return "EVAL"


@proxy_status.register("val")
class ValStatus(EvalStatus):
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
    def get_avg_loss_and_metrics(self, ctx: Context) -> list[str]:
        return []

    def __str__(self) -> str:
        return "PREDICT"


def restore_training_modes(ctx: Context) -> None:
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
