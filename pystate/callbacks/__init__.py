"""The callback protocol and evaluation types of transformers, without needing transformers."""

from pystate.callbacks._handler import CallbackHandler, TrainerCallback
from pystate.callbacks._state import TrainerControl, TrainerState
from pystate.callbacks._types import EvalPrediction, EvaluationStrategy, IntervalStrategy

__all__ = [
    "CallbackHandler",
    "EvalPrediction",
    "EvaluationStrategy",
    "IntervalStrategy",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
]
