"""`IntervalStrategy` and `EvalPrediction`, which match transformers' types of those names."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NoReturn


class IntervalStrategy(str, Enum):
    """How often a training loop evaluates, logs or saves. Its older name is `EvaluationStrategy`.

    Each member equals its string value, and the matching member of transformers' own enum.

    Attributes:
        NO: Never.
        STEPS: Every given number of optimizer steps.
        EPOCH: At the end of each epoch.
    """

    NO = "no"
    STEPS = "steps"
    EPOCH = "epoch"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        choices = [member.value for member in cls]
        raise ValueError(f"{value!r} is not a valid {cls.__name__}: use one of {choices}.")


EvaluationStrategy = IntervalStrategy


class EvalPrediction:
    """The predictions and labels of an evaluation, from which a metric is computed.

    It can be unpacked and indexed like the tuple `elements`. The arguments become attributes.

    Args:
        predictions: The model's outputs for all samples, usually NumPy arrays.
        label_ids: The targets for all samples.
        inputs: The model's inputs, or None if they were not kept.
        losses: The losses, or None if they were not kept.

    Example:
        >>> from pystate import EvalPrediction
        >>> predictions, labels = EvalPrediction([1, 0], [1, 1])
        >>> labels
        [1, 1]
    """

    def __init__(
        self, predictions: Any, label_ids: Any, inputs: Any = None, losses: Any = None
    ) -> None:
        self.predictions = predictions
        self.label_ids = label_ids
        self.inputs = inputs
        self.losses = losses

    @property
    def elements(self) -> tuple[Any, ...]:
        """`(predictions, label_ids)`, followed by `inputs` and `losses` unless they are None."""
        extras = (extra for extra in (self.inputs, self.losses) if extra is not None)
        return self.predictions, self.label_ids, *extras

    def __iter__(self) -> Iterator[Any]:
        return iter(self.elements)

    def __len__(self) -> int:
        return len(self.elements)

    def __getitem__(self, index: int | slice) -> Any:
        return self.elements[index]
