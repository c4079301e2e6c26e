"""`watch` in Lightning: `Trainer(callbacks=[WatchCallback()])`."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pystate._common.patches import replaced
from pystate._common.tracing import is_replaying
from pystate.integrations._watching import WatchCallbackBase
from pystate.monitor._watch import Host

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback

__all__ = ["WatchCallback"]


class WatchCallback(WatchCallbackBase, Callback):
    """A Lightning callback that runs `pystate.watch` during `Trainer.fit`.

    Use it as `Trainer(callbacks=[WatchCallback(on_fault="skip")])`. All of `training_step` can be
    blamed for a fault. The trainer's loggers get `watch/loss`, `watch/grad_norm`, `watch/lr`,
    `watch/faults` and `watch/alerts`.

    Args:
        **options: Keyword arguments for `pystate.watch`, from `out` on. `out` defaults to
            "incidents" inside the trainer's `default_root_dir`.

    Attributes:
        watch: The `Watch` of the current or the last training run, or None before the first.

    Raises:
        TypeError: An option is not one of `pystate.watch`.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start watching `pl_module` and the optimizers of `trainer`."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        out = Path(trainer.default_root_dir, "incidents")
        host = self._start(pl_module, trainer.optimizers, scaler, out)
        assert self.watch is not None
        watch = self.watch
        original_step = trainer.strategy.training_step

        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            # Only the batch is an argument, so that any step(batch) can replay a saved incident.
            def step(batch: Any) -> Any:
                with _without_logging(pl_module) if is_replaying() else nullcontext():
                    return original_step(batch, *args, **kwargs)

            return watch.run(step, batch)

        # The optimizer's closure is not replayed: it has no batch to save, and it would run
        # Lightning's hooks again.
        host.start(trainer.global_step, runs_closure=True)
        host.until_closed(replaced(trainer.strategy, "training_step", training_step))

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Number the step as `trainer` does, which also counts those that a GradScaler skips."""
        if self.watch is not None:
            self.watch.step = trainer.global_step

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        """Have `loss` checked with the current step of `trainer`. `pl_module` is unused."""
        if self.watch is None or is_replaying():
            return
        # Lightning has scaled the loss already. `get_scale()` would wait for the GPU.
        scale = getattr(getattr(trainer.precision_plugin, "scaler", None), "_scale", None)
        self.watch.check(loss if scale is None else loss / scale.to(loss.device))

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Send the watch's metrics to the loggers, in the steps in which `trainer` logs."""
        # Lightning uses the same private attributes to decide when, and under which step, it logs.
        loop = trainer.fit_loop
        if trainer._logger_connector.should_update_logs and not loop._should_accumulate():
            for logger in trainer.loggers:
                logger.log_metrics(self._logs(), step=loop.epoch_loop._batches_that_stepped)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        """Check the losses among `outputs`, and among what `trainer` has logged of `pl_module`."""
        if self.watch is None:
            return
        named = list(outputs.items()) if isinstance(outputs, Mapping) else [("loss", outputs)]
        # Each of these is a running sum, so it first turns NaN in the batch that is to blame.
        named += [
            (logged.meta.name, logged.value)
            for logged in trainer._results.result_metrics
            if logged.meta.fx == "validation_step" and not logged.has_reset
        ]
        for name, value in named:
            words = set(re.split(r"[^a-z]", str(name).lower()))
            if (
                "loss" in words
                and words.isdisjoint(("best", "min"))
                and not getattr(value, "ndim", 0)
            ):
                Host(self.watch).check_validation_loss(value)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Run the last check and close the watch. `trainer` and `pl_module` are unused."""
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Look for a non-finite value behind `exception`, and stop watching.

        `trainer` and `pl_module` are unused.
        """
        self._detach_watch(exception)


def _without_logging(pl_module: Any) -> AbstractContextManager[None]:
    """Silence `pl_module.log`, since a replay must not add to the metrics."""
    return replaced(pl_module, "log", lambda *_, **__: None)
