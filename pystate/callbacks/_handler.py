import logging
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger("pystate.callbacks")

_CONTEXT = (
    *("model", "processing_class", "tokenizer", "optimizer", "lr_scheduler"),
    *("train_dataloader", "eval_dataloader"),
)


class TrainerCallback:
    """Override the events of interest. One that returns a control replaces the one it was given.

    Each gets the loop's arguments, a TrainerState and a TrainerControl, and by keyword `model`,
    `processing_class`, `tokenizer`, `optimizer`, `lr_scheduler`, `train_dataloader` and
    `eval_dataloader`.
    """

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """The trainer has been made."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Training starts."""

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Training has ended."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """An epoch starts."""

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """An epoch has ended."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A step starts, which with accumulation spans several batches."""

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A batch has ended that is not the last of its step."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """The gradients are clipped, and the optimizer is about to step."""

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """The optimizer has stepped, and the gradients are still there."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A step has ended."""

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """An evaluation has given `metrics`."""

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> Any:
        """A prediction has given `metrics`."""

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A batch of an evaluation or a prediction has ended."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A checkpoint has been saved."""

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """`logs` has been logged."""

    def on_push_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """The model is about to be uploaded."""


def _relay(event: str, *, clears: tuple[str, ...] = (), carries: str | None = None) -> Any:
    """The handler's method for an event. `clears` are the switches that the event has served."""

    def relay(
        self: "CallbackHandler", args: Any, state: Any, control: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        if len(rest) + (carries in kwargs) != (carries is not None):
            last = f", {carries}" if carries else ""
            raise TypeError(f"{event} takes (args, state, control{last}), and more by keyword.")
        if carries and rest:
            kwargs[carries] = rest[0]
        for switch in clears:
            setattr(control, switch, False)
        return self.call_event(event, args, state, control, **kwargs)

    relay.__name__, relay.__doc__ = event, getattr(TrainerCallback, event).__doc__
    return relay


class CallbackHandler(TrainerCallback):
    """Passes each event to its callbacks in order, and returns the resulting control.

    Callbacks may be classes or instances, and may derive from transformers' TrainerCallback.
    `tokenizer` is the older name of `processing_class`.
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
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        self.processing_class = value

    @property
    def callback_list(self) -> str:
        return "\n".join(type(callback).__name__ for callback in self.callbacks)

    def add_callback(self, callback: Any) -> None:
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
        """Remove and return this callback, or the first of this class; None if there is none."""
        for index, own in enumerate(self.callbacks):
            if isinstance(own, callback) if isinstance(callback, type) else own == callback:
                return self.callbacks.pop(index)
        return None

    def remove_callback(self, callback: Any) -> None:
        if self.pop_callback(callback) is None and not isinstance(callback, type):
            raise ValueError(f"{callback!r} is not among the handler's callbacks.")

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        # A copy, so that a callback that removes itself makes no other miss the event.
        for callback in list(self.callbacks):
            if (method := getattr(callback, event, None)) is None:
                continue  # it was written before this event existed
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
