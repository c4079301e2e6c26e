"""Following one result from validation to validation."""

import math

from pystate._common.checks import one_of
from pystate.trainer._core.context import Context
from pystate.trainer._core.status import epoch_results
from pystate.trainer._torch_lib.registry import unknown_name

_LOWER_IS_BETTER = "loss", "err", "perplexity", "ppl", "mse", "mae", "wer", "cer"


def monitored(ctx: Context, name: str | None, owner: str) -> float:
    """By default the validation loss, or without validation the training loss."""
    results = epoch_results(ctx)
    name = name or ("val_loss" if "val_loss" in results else "loss")
    if name not in results:
        raise ValueError(f"{owner}: {unknown_name('result', name, results)}")
    return results[name]


def check_monitor(ctx: Context, name: str | None, owner: str) -> None:
    """As far as that can be done before any metric has run."""
    if name and name.startswith("val_") and not ctx.run.eval_provider:
        raise ValueError(f"{owner} monitors {name!r}, but train() was given no eval_dataset.")
    if name not in (None, "loss", "val_loss") and not ctx.run.metrics:
        raise ValueError(f"{owner}: {unknown_name('result', name, ['loss', 'val_loss'])}")


def choose_mode(mode: str | None, name: str | None, owner: str) -> str:
    one_of(mode, f"{owner}: mode", ("min", "max", None))
    words = (name or "loss").lower().split("_")
    lower = any(
        word.startswith(_LOWER_IS_BETTER) or word.endswith(("loss", "mse")) for word in words
    )
    return mode or ("min" if lower else "max")


def improves(value: float, best: float | None, mode: str, margin: float = 0) -> bool:
    if best is None:
        return not math.isnan(value)
    return value < best - margin if mode == "min" else value > best + margin
