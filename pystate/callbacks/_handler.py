"""`TrainerCallback`, and the `CallbackHandler` that sends a loop's events to such callbacks."""

import logging
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger("pystate.callbacks")

# The handler passes these attributes to every event, by keyword.
_CONTEXT = (
    "model",
    "processing_class",
    "tokenizer",
    "optimizer",
    "lr_scheduler",
    "train_dataloader",
    "eval_dataloader",
)


class TrainerCallback:
    """A callback for transformers' Trainer or a `CallbackHandler`. Override the events you need.

    For `pystate.trainer.Proxy`, use `pystate.trainer.Callback` instead.

    Every event receives `args`, the loop's training arguments; `state`, a `TrainerState`; and
    `control`, a `TrainerControl`. Its `kwargs` hold `model`, `processing_class`, `optimizer`,
    `lr_scheduler`, `train_dataloader` and `eval_dataloader`, and a CallbackHandler adds
    `tokenizer`. An event may change `control` in place, or return a new one to replace it.

    Example:
        >>> from pystate import CallbackHandler, TrainerCallback, TrainerControl, TrainerState
        >>> class StopAtTen(TrainerCallback):
        ...     def on_step_end(self, args, state, control, **kwargs):
        ...         control.should_training_stop = state.global_step >= 10
        >>> handler = CallbackHandler([StopAtTen])
        >>> control = handler.on_step_end(None, TrainerState(global_step=10), TrainerControl())
        >>> control.should_training_stop
        True
    """

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called once the trainer has been constructed.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called at the start of training.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called at the end of training.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called at the start of each epoch.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called at the end of each epoch.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called at the start of each optimizer step, which may span several batches.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after each accumulated batch that is not the last of its step.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after the gradients are clipped, just before the optimizer steps.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after the optimizer has stepped, before the gradients are cleared.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called at the end of each optimizer step.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after an evaluation, with its results in the keyword argument `metrics`.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> Any:
        """Called after a prediction, with its results in `metrics`.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after each batch of an evaluation or a prediction.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after a checkpoint has been saved.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called after logging, with the logged values in the keyword argument `logs`.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """

    def on_push_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Called before the model is uploaded.

        `TrainerCallback` describes `args`, `state`, `control` and `kwargs`.
        """


def _relay(event: str, *, clears: tuple[str, ...] = (), carries: str | None = None) -> Any:
    """Make the CallbackHandler method for an event.

    The method first resets the control flags in `clears`. `carries` names the event's extra
    argument, if it has one.
    """

    def relay(
        self: "CallbackHandler", args: Any, state: Any, control: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        given = len(rest) + 1 if carries in kwargs else len(rest)
        expected = 0 if carries is None else 1
        if given != expected:
            last = f", {carries}" if carries else ""
            raise TypeError(f"{event} takes (args, state, control{last}), and more by keyword.")
        if carries and rest:
            kwargs[carries] = rest[0]
        for flag in clears:
            setattr(control, flag, False)
        return self.call_event(event, args, state, control, **kwargs)

    relay.__name__ = event
    relay.__doc__ = _describe_relay(event, clears, carries)
    return relay


def _describe_relay(event: str, clears: tuple[str, ...], carries: str | None) -> str:
    lines = [
        f"Call `{event}` on each callback, and return the resulting control.",
        "",
        "`args`, `state`, `control` and `kwargs` are passed on: see `TrainerCallback`.",
    ]
    if carries:
        lines.append(f"`{carries}` is required, either as the only item of `rest` or by keyword.")
    else:
        lines.append("`rest` must be empty.")
    if clears:
        lines.append(f"These flags of `control` are first set to False: {', '.join(clears)}.")
    return "\n".join(lines)


class CallbackHandler(TrainerCallback):
    """Sends each event of a training loop to its callbacks in order.

    Each `on_...` method returns the resulting `TrainerControl`. A callback that lacks an event is
    skipped. The model and the other objects below are passed to every event by keyword.

    Args:
        callbacks: Callback instances or classes, which may derive from transformers'
            TrainerCallback. None starts with no callbacks.
        model: The model that is trained.
        processing_class: The tokenizer or other preprocessor.
        optimizer: The optimizer.
        lr_scheduler: The learning-rate schedule.
        tokenizer: The older name of `processing_class`.

    Attributes:
        callbacks: The list of callback instances.
        train_dataloader: None until the loop sets it.
        eval_dataloader: None until the loop sets it.

    Raises:
        TypeError: Both `processing_class` and `tokenizer` are given, or a callback has no event.
    """

    def __init__(
        self,
        callbacks: Iterable[Any] | None,
        model: Any = None,
        processing_class: Any = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        if tokenizer is not None and processing_class is not None:
            raise TypeError("CallbackHandler takes processing_class or tokenizer, but not both.")
        self.model = model
        self.processing_class = tokenizer if processing_class is None else processing_class
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.train_dataloader: Any = None
        self.eval_dataloader: Any = None
        self.callbacks: list[Any] = []
        for callback in callbacks or ():
            self.add_callback(callback)

    @property
    def tokenizer(self) -> Any:
        """The older name of `processing_class`."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        self.processing_class = value

    @property
    def callback_list(self) -> str:
        """The class names of the callbacks, one per line."""
        return "\n".join(type(callback).__name__ for callback in self.callbacks)

    def add_callback(self, callback: Any) -> None:
        """Append `callback`, an instance or a class that is constructed without arguments.

        A second callback of the same class is added too, with a logged warning.

        Raises:
            TypeError: The callback has no `on_...` method.
        """
        instance = callback() if isinstance(callback, type) else callback
        if not any(name.startswith("on_") for name in dir(instance)):
            raise TypeError(
                f"{callback!r} handles no event. Derive it from TrainerCallback. "
                "A pystate.trainer.Callback is for Proxy.train alone."
            )
        if type(instance) in map(type, self.callbacks):
            logger.warning("There is a %s already; now both will run.", type(instance).__name__)
        self.callbacks.append(instance)

    def pop_callback(self, callback: Any) -> Any:
        """Remove and return `callback`, or if that is a class, the first instance of it.

        Returns None if there is no match.
        """
        for index, candidate in enumerate(self.callbacks):
            if (
                isinstance(candidate, callback)
                if isinstance(callback, type)
                else candidate == callback
            ):
                return self.callbacks.pop(index)
        return None

    def remove_callback(self, callback: Any) -> None:
        """Remove `callback`, or if that is a class, the first instance of it, if any.

        Raises:
            ValueError: `callback` is an instance that the handler does not have.
        """
        if self.pop_callback(callback) is None and not isinstance(callback, type):
            raise ValueError(f"{callback!r} is not among the handler's callbacks.")

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Call one event on each callback that has it, without resetting any flag.

        Args:
            event: The name of the method, such as "on_step_end".
            args: The loop's training arguments.
            state: The `TrainerState`.
            control: The `TrainerControl`. A callback that returns another one replaces it for the
                callbacks that follow.
            **kwargs: More keyword arguments for the event. They override the handler's own.

        Returns:
            The resulting control.
        """
        # Loop over a copy, so that no callback is skipped when another removes itself.
        for callback in list(self.callbacks):
            if (method := getattr(callback, event, None)) is None:
                continue  # The callback may be older than this event.
            context = {name: getattr(self, name) for name in _CONTEXT}
            result = method(args, state, control, **(context | kwargs))
            control = control if result is None else result
        return control

    on_init_end = _relay("on_init_end")
    on_train_begin = _relay("on_train_begin", clears=("should_training_stop",))
    on_train_end = _relay("on_train_end")
    on_epoch_begin = _relay("on_epoch_begin", clears=("should_epoch_stop",))
    on_epoch_end = _relay("on_epoch_end")
    on_step_begin = _relay("on_step_begin", clears=("should_log", "should_evaluate", "should_save"))
    on_substep_end = _relay("on_substep_end")
    on_pre_optimizer_step = _relay("on_pre_optimizer_step")
    on_optimizer_step = _relay("on_optimizer_step")
    on_step_end = _relay("on_step_end")
    on_evaluate = _relay("on_evaluate", clears=("should_evaluate",), carries="metrics")
    on_predict = _relay("on_predict", carries="metrics")
    on_prediction_step = _relay("on_prediction_step")
    on_save = _relay("on_save", clears=("should_save",))
    on_log = _relay("on_log", clears=("should_log",), carries="logs")
    on_push_begin = _relay("on_push_begin")
