"""Formats the table of a model's layers that `Proxy.summary` prints."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from pystate._common.model_index import keeping_modes
from pystate._common.nested import tensor_leaves
from pystate._common.randomness import keeping_random_state
from pystate._common.text import listing, table


def describe_model(model: nn.Module, device: torch.device, call: Any = None) -> str:
    """The table as text. If given, `call` runs the model once to find the output shapes."""
    shapes = {} if call is None else _output_shapes(model, device, call)
    rows = [("layer", "type", "parameters", "output" if shapes else "")]
    for name, module in model.named_modules():
        count = sum(parameter.numel() for parameter in module.parameters())
        rows.append(
            (name or "(model)", type(module).__name__, f"{count:,}", shapes.get(module, ""))
        )
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{table(rows, right=[2])}\n{rows[1][2]} parameters, of which {trained:,} are trained"


def _output_shapes(model: nn.Module, device: torch.device, call: Any) -> dict[nn.Module, str]:
    shapes: dict[nn.Module, str] = {}

    def record_shapes(module: nn.Module, args: Any, output: Any) -> None:
        shapes.setdefault(module, listing([list(x.shape) for _, x in tensor_leaves(output)], 3))

    with ExitStack() as stack, torch.no_grad(), keeping_random_state([device]):
        stack.enter_context(keeping_modes(model.modules()))
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(record_shapes))
            module.training = False
        call()
    return shapes
