"""Turns dropout off wherever it is called, and notes the probabilities that it would have had."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = "dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"
_FUNCTIONS = [
    getattr(x, name) for x in (torch, functional) for name in _DROPOUTS if hasattr(x, name)
]
# For each function, the place and the name of its probability, and the place of its `training`.
_ARGUMENTS: dict[Any, tuple[int, str, int | None]] = {
    **dict.fromkeys([*_FUNCTIONS, functional.feature_alpha_dropout], (1, "p", 2)),
    functional.scaled_dot_product_attention: (4, "dropout_p", None),
    functional.multi_head_attention_forward: (10, "dropout_p", 13),
}
_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


class WithoutDropout(TorchFunctionMode):
    def __init__(self, probabilities: list[float]) -> None:
        super().__init__()
        self._probabilities = probabilities

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, found = dict(kwargs or {}), _ARGUMENTS.get(func)
        if func in _RECURRENT:  # A packed sequence has one more argument before it.
            place = next(n for n, one in enumerate(args) if type(one) is float)
            found = place, "dropout", place + 1
        if found is None:
            return func(*args, **kwargs)
        place, name, switch = found
        probability = args[place] if place < len(args) else kwargs.get(name, 0)
        is_on = kwargs.get("training", kwargs.get("train", True))
        is_on = args[switch] if switch is not None and switch < len(args) else is_on
        if is_on and probability and not torch.compiler.is_compiling():
            self._probabilities.append(float(probability))
        if place < len(args):
            return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        return func(*args, **kwargs | {name: 0.0})
