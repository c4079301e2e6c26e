"""`watch` in transformers' Trainer: `trainer.add_callback(WatchCallback(trainer))`."""

from functools import wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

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

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()
