"""Runs a call's backward from its recorded output gradients, since the loss is not replayed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pystate._common.distributed import local
from pystate._instrument.autocast import autocast_as
from pystate.kernels import scan
from pystate.kernels._unwrap import has_storage, plain_torch
from pystate.monitor._blame.tracer import BlameTracer
from pystate.monitor._blame.values import nonfinite_values, values_of
from pystate.monitor._records.outputs import matching_anchors
from pystate.monitor._records.recording import RecordedCall


def prepare_backward(
    blame: BlameTracer, recording: RecordedCall, output: Any
) -> Callable[[], None]:
    """Returns the function that runs backward. It keeps no large output alive."""
    anchors = matching_anchors(output, recording.output_grads)
    anchors = {index: anchors[index] for index in recording.output_grads if index in anchors}
    for index, anchor in anchors.items():
        anchor.register_hook(partial(_substitute_gradient, blame, recording.output_grads[index]))
    # An output that another is computed from, as the loss is from the logits, is reached anyway.
    reached = _edges_behind(list(anchors.values()))
    roots = [root for root in anchors.values() if (root.grad_fn, root.output_nr) not in reached]
    with plain_torch():
        zeros = [
            root.new_zeros(()).expand(root.shape) if has_storage(root) else torch.zeros_like(root)
            for root in roots
        ]
    # A scalar stays a tensor, so that it is examined as a loss.
    starts: Any = [
        get_gradient_edge(root) if has_storage(root) and root.numel() > 1 else root
        for root in roots
    ]

    def run() -> None:
        if starts:
            with autocast_as({}):
                blame.call(recording.caller, torch.autograd.backward, starts, zeros)

    return run


def _edges_behind(outputs: list[Tensor]) -> set[tuple[Any, int]]:
    """The inputs of all autograd nodes that a backward from the outputs runs."""
    edges: set[tuple[Any, int]] = set()
    pending = [output.grad_fn for output in outputs] if len(outputs) > 1 else []
    while pending:
        if (node := pending.pop()) is not None:
            new_edges = set(node.next_functions) - edges
            edges |= new_edges
            pending += [next_node for next_node, _ in new_edges]
    return edges


def _substitute_gradient(
    blame: BlameTracer, output_grad: Tensor | float, inner: Tensor | None
) -> Tensor | None:
    """A gradient hook that substitutes the recorded gradient of an output.

    `inner` is the gradient that has reached this output through the model's other outputs.
    """
    with plain_torch():
        if inner is None or nonfinite_values(inner) is not None:
            return inner
        if isinstance(output_grad, Tensor) and output_grad.numel() == inner.numel():
            gradient = output_grad.to(inner.device, inner.dtype, copy=True).reshape(inner.shape)
        else:  # Only the magnitude of a large gradient was recorded.
            peak = scan(output_grad).abs_max if isinstance(output_grad, Tensor) else output_grad
            if values_of(inner) is not None and scan(local(inner)).abs_max >= peak / 2:
                return inner  # The model's own loss accounts for that magnitude.
            generator = torch.Generator().manual_seed(0)
            noise = torch.rand(inner.shape, generator=generator, device="cpu")
            gradient = noise.mul_(2).sub_(1).mul_(peak).to(inner)
    blame.origin_tracker.mark_as_outside(gradient)
    return gradient
