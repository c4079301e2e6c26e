"""`watch` in transformers' Trainer: `trainer.add_callback(WatchCallback(trainer))`."""

import sys
import traceback
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from pystate._common.patching import replaced
from pystate.integrations._watching import Watching

__all__ = ["WatchCallback"]


class WatchCallback(Watching, TrainerCallback):
    """Takes the options of `pystate.watch`. Incidents go under the Trainer's `output_dir`.

    Given the `trainer`, it also watches and replays a loss that is computed outside the model.
    """

    def __init__(self, trainer: Any = None, **options: Any) -> None:
        super().__init__(**options)
        if trainer is None:
            return
        if not callable(own := getattr(trainer, "training_step", None)):
            raise TypeError(f"WatchCallback: trainer is a {type(trainer).__name__}, not a Trainer.")

        @wraps(own)
        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            def step(batch: Any) -> Any:  # so that any step(batch) can replay an incident
                return own(model, batch, *args, **kwargs)

            return step(inputs) if self.watch is None else self.watch.run(step, inputs)

        trainer.training_step = training_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        out = Path(args.output_dir, "incidents")
        self._start(kwargs["model"], kwargs["optimizer"], None, out, state.global_step)
        assert self.watch is not None
        self.watch._monitor.add_up_step_losses()
        if (handler := _calling_handler()) is not None:
            on_log = partial(self._add_to_logs, handler.on_log)
            self.watch._monitor.hooks.enter_context(replaced(handler, "on_log", on_log))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()

    def _add_to_logs(self, on_log: Any, args: Any, state: Any, control: Any, logs: Any) -> Any:
        """Our own `on_log` would come too late, as the loggers' callbacks stand before a user's."""
        if "loss" in logs:
            logs.update(own := self._logs())
            for entry in state.log_history[-1:]:
                entry.update(own)
        return on_log(args, state, control, logs)


def _calling_handler() -> CallbackHandler | None:
    """A callback is not told which handler calls it."""
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((one for one in selves if isinstance(one, CallbackHandler)), None)
