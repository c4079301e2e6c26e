"""The state that a training loop shows its callbacks, and the flags that they set in return."""

import json
import math
import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pystate._common.files import write_text


@dataclass
class TrainerState:
    """The progress of a training run, with the fields of transformers' class of this name.

    The training loop keeps the fields up to date. A step always means one optimizer step.

    Attributes:
        epoch: The epochs done so far. The fraction is the progress within the current one.
        global_step: The steps done so far.
        max_steps: The total number of steps to run.
        logging_steps: The number of steps between logs.
        eval_steps: The number of steps between evaluations.
        save_steps: The number of steps between checkpoints.
        train_batch_size: The batch size of the training loader, if known.
        num_train_epochs: The total number of epochs to run.
        num_input_tokens_seen: The input tokens so far, if the loop counts them.
        total_flos: The floating-point operations so far.
        log_history: The dicts that have been logged, oldest first.
        best_metric: The best value of the tracked metric so far, or None.
        best_global_step: The step at which that value was reached, or None.
        best_model_checkpoint: The path of that step's checkpoint, or None.
        is_local_process_zero: Whether this is the main process of its machine.
        is_world_process_zero: Whether this is the main process of all machines.
        is_hyper_param_search: Whether the run is a trial of a hyperparameter search.
        trial_name: The name of that trial, or None.
        trial_params: The hyperparameters of that trial, or None.
        stateful_callbacks: Pass callbacks that have a `state()` method, and the field becomes a
            dict of their states by class name. Several of one class give a list. A dict is kept as
            it is, and None becomes an empty dict.

    Raises:
        TypeError: One of `stateful_callbacks` has no `state()` method.
    """

    epoch: float = 0
    global_step: int = 0
    max_steps: int = 0
    logging_steps: int = 500
    eval_steps: int = 500
    save_steps: int = 500
    train_batch_size: int | None = None
    num_train_epochs: int = 0
    num_input_tokens_seen: int = 0
    total_flos: float = 0
    log_history: list[dict[str, Any]] = field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False
    trial_name: str | None = None
    trial_params: dict[str, Any] | None = None
    stateful_callbacks: Any = None

    def __post_init__(self) -> None:
        if self.log_history is None:
            self.log_history = []
        if not isinstance(self.stateful_callbacks, dict):
            self.stateful_callbacks = _states_of(self.stateful_callbacks or ())

    def compute_steps(self, args: Any, max_steps: int) -> None:
        """Set `logging_steps`, `eval_steps` and `save_steps` from the same attributes of `args`.

        A value below 1 is a fraction of `max_steps`, and is rounded up. None leaves a field as it
        is.
        """
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if (interval := getattr(args, name)) is not None:
                setattr(self, name, math.ceil(interval * max_steps) if interval < 1 else interval)

    def save_to_json(self, json_path: str | os.PathLike[str]) -> None:
        """Write the state to `json_path` atomically, in transformers' `trainer_state.json` format.

        Raises:
            TypeError: A field holds a value that JSON cannot store. Tensors and NumPy values are
                converted.
        """
        text = json.dumps(asdict(self), indent=2, sort_keys=True, default=_to_python)
        write_text(json_path, text + "\n")

    @classmethod
    def load_from_json(cls, json_path: str | os.PathLike[str]) -> "TrainerState":
        """Read a state from `json_path`, a file that `save_to_json` or transformers wrote.

        Raises:
            ValueError: The file is not JSON, or does not hold the fields of a TrainerState.
        """
        try:
            return cls(**json.loads(Path(json_path).read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{json_path} does not hold a TrainerState: {error}") from None


@dataclass
class TrainerControl:
    """The flags that callbacks set to steer the training loop.

    Attributes:
        should_training_stop: End training.
        should_epoch_stop: End the current epoch.
        should_save: Save a checkpoint at this step.
        should_evaluate: Evaluate at this step.
        should_log: Log at this step.
    """

    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False

    def state(self) -> dict[str, Any]:
        """Return the flags as a dict for a checkpoint, which `from_state` reads."""
        return {"args": asdict(self), "attributes": {}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TrainerControl":
        """Make a control from `state`, a dict that the `state()` method returned."""
        control = cls(**state["args"])
        vars(control).update(state["attributes"])
        return control


def _states_of(callbacks: Any) -> dict[str, Any]:
    states = defaultdict(list)
    for callback in callbacks:
        name = type(callback).__name__
        if not callable(getattr(callback, "state", None)):
            raise TypeError(f"stateful_callbacks holds a {name}, which has no state() method.")
        states[name].append(callback.state())
    return {
        name: of_class if len(of_class) > 1 else of_class[0] for name, of_class in states.items()
    }


def _to_python(value: Any) -> Any:
    """Convert a value for JSON. Metrics often come as tensors or NumPy numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"TrainerState holds a {type(value).__name__}, which JSON cannot store.")
    return value.tolist()
