"""`watch` in transformers' Trainer: `trainer.add_callback(WatchCallback(trainer))`."""

import sys
import traceback
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from pystate._common.patches import replaced
from pystate.integrations._watching import WatchCallbackBase
from pystate.monitor._watch import Host

__all__ = ["WatchCallback"]


class WatchCallback(WatchCallbackBase, TrainerCallback):
    """A callback that runs `pystate.watch` while transformers' Trainer trains.

    Use it as `trainer.add_callback(WatchCallback(trainer, on_fault="skip"))`. The training logs get
    `watch/loss`, `watch/grad_norm`, `watch/lr`, `watch/faults` and `watch/alerts`.

    Args:
        trainer: The Trainer. Its `training_step` is wrapped, so that a loss that is computed
            outside the model, as with label smoothing or `compute_loss_func`, is checked and
            replayed too. With None, such a loss is not seen.
        **options: Keyword arguments for `pystate.watch`, from `out` on. `out` defaults to
            "incidents" inside the trainer's `output_dir`.

    Attributes:
        watch: The `Watch` of the current or the last training run, or None before the first.

    Raises:
        TypeError: `trainer` has no `training_step`, or an option is not one of `pystate.watch`.
    """

    def __init__(self, trainer: Any = None, **options: Any) -> None:
        super().__init__(**options)
        if trainer is None:
            return
        original_step = getattr(trainer, "training_step", None)
        if not callable(original_step):
            raise TypeError(f"WatchCallback: trainer is a {type(trainer).__name__}, not a Trainer.")

        @wraps(original_step)
        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # Only the batch is an argument, so that any step(batch) can replay a saved incident.
            def step(batch: Any) -> Any:
                return original_step(model, batch, *args, **kwargs)

            return step(inputs) if self.watch is None else self.watch.run(step, inputs)

        trainer.training_step = training_step
        if original_prediction_step := getattr(trainer, "prediction_step", None):

            @wraps(original_prediction_step)
            def prediction_step(*args: Any, **kwargs: Any) -> Any:
                result = original_prediction_step(*args, **kwargs)
                if self.watch is not None:
                    Host(self.watch).check_validation_loss(result[0])
                return result

            trainer.prediction_step = prediction_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start watching the model and the optimizer, which the Trainer passes in `kwargs`.

        `args` gives the output folder and `state` the first step's number. `control` is unused.
        """
        out = Path(args.output_dir, "incidents")
        host = self._start(kwargs["model"], kwargs["optimizer"], None, out)
        host.start(state.global_step, adds_up_losses=True)
        if (handler := _calling_handler()) is not None:
            on_log = partial(self._add_to_logs, handler.on_log)
            host.until_closed(replaced(handler, "on_log", on_log))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Number the step as `state` does, which also counts those that a GradScaler has skipped.

        `args`, `control` and `kwargs` are unused.
        """
        if self.watch is not None:
            self.watch.step = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Run the last check and close the watch.

        `args`, `state`, `control` and `kwargs` are unused.
        """
        self._finish()

    def _add_to_logs(self, on_log: Any, args: Any, state: Any, control: Any, logs: Any) -> Any:
        """Add the watch's metrics to `logs`, and then call the handler's `on_log`.

        An `on_log` of this callback would come too late, as the loggers run before user callbacks.
        """
        if "loss" in logs:
            metrics = self._logs()
            logs.update(metrics)
            for entry in state.log_history[-1:]:
                entry.update(metrics)
        return on_log(args, state, control, logs)


def _calling_handler() -> CallbackHandler | None:
    """Find the calling handler on the stack, since transformers does not pass it to a callback."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((caller for caller in callers if isinstance(caller, CallbackHandler)), None)
