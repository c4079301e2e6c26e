"""`watch` in Lightning: `Trainer(callbacks=[WatchCallback()])`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pystate._common.patching import replaced
from pystate._common.tracing import is_replaying
from pystate.integrations._watching import Watching

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback

__all__ = ["WatchCallback"]


class WatchCallback(Watching, Callback):
    """Takes the options of `pystate.watch`. Incidents go under the Trainer's `default_root_dir`."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        out = Path(trainer.default_root_dir, "incidents")
        self._start(pl_module, trainer.optimizers, scaler, out, trainer.global_step)
        assert self.watch is not None
        watch, own = self.watch, trainer.strategy.training_step

        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            def step(batch: Any) -> Any:  # so that any step(batch) can replay an incident
                with _without_logging(pl_module) if is_replaying() else nullcontext():
                    return own(batch, *args, **kwargs)

            return watch.run(step, batch)

        # The optimizer's closure takes no batch, and it would run Lightning's hooks again.
        watch._monitor.replays_closures = False
        watch._monitor.hooks.enter_context(
            replaced(trainer.strategy, "training_step", training_step)
        )

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self.watch is not None:
            self.watch.check(loss)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # Lightning numbers and times its own metrics by these two.
        loop = trainer.fit_loop
        if trainer._logger_connector.should_update_logs and not loop._should_accumulate():
            for logger in trainer.loggers:
                logger.log_metrics(self._logs(), step=loop.epoch_loop._batches_that_stepped)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._abandon(exception)


def _without_logging(pl_module: Any) -> AbstractContextManager[None]:
    """A replay must not add to the metrics."""
    return replaced(pl_module, "log", lambda *_, **__: None)
