"""Keeps the gradients of a call's outputs, since a replay cannot rerun a loss outside the call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.tracing import is_replaying
from pystate.kernels import Scan
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._live.kept_calls import KeptCall, KeptCalls
from pystate.monitor._live.outputs import (
    GradientHook,
    ReturnedLoss,
    add_gradient_hook,
    distinct_anchors,
    gradient_anchor,
)
from pystate.monitor._live.step_scans import StepScans

# About this many elements are scanned of a large gradient that a replay can recompute.
_SAMPLE_SIZE = 1 << 16

Losses = list[tuple[ReturnedLoss, Tensor]]


class OutputGrads:
    """Hooks the outputs of kept calls, to record what backward sends into them."""

    def __init__(self, calls: KeptCalls, scans: StepScans, in_backward: Callable[[], None]) -> None:
        self._calls = calls
        self._scans = scans
        self._in_backward = in_backward

    def await_backward(self, call: KeptCall, outputs: list[Tensor], losses: Losses) -> None:
        """Record only whether backward arrives. A step function's replay runs its own backward."""
        by_anchor = _by_anchor(losses)
        for anchor in distinct_anchors(outputs):
            hook = GradientHook(self._record_backward, call, by_anchor.get(id(anchor), []))
            add_gradient_hook(anchor, hook)

    def await_gradients(
        self, call: KeptCall, outputs: list[Tensor], losses: Losses, sampled: bool
    ) -> None:
        """Keep each output's gradient when backward arrives."""
        by_anchor = _by_anchor(losses)
        hook = None
        for index, anchor in enumerate(distinct_anchors(outputs)):
            hook = GradientHook(self._keep, call, index, by_anchor.get(id(anchor), []), sampled)
            add_gradient_hook(anchor, hook)
        self._calls.expect_backward(call, hook)

    def _record_backward(
        self, call: KeptCall, losses: list[ReturnedLoss], gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        for loss in losses:
            loss.got_gradient = True
        self._in_backward()
        call.saw_backward = True
        if call in self._calls:
            self._calls.saw_backward = True

    def _keep(
        self,
        call: KeptCall,
        index: int,
        losses: list[ReturnedLoss],
        sampled: bool,
        gradient: Tensor | None,
    ) -> None:
        """Keep the gradient of output `index`, or only scan it if there is no room for it."""
        if gradient is None or _is_batched(gradient) or is_replaying():
            return
        self._record_backward(call, losses, gradient)
        if call not in self._calls:
            return
        if losses:
            call.loss_got_gradient = True
        # A second backward, or one with `create_graph=True`, cannot be replayed from one gradient.
        if index in call.output_grads or torch.is_grad_enabled():
            call.has_complete_backward = False
        if self._calls.keep_output_grad(call, index, gradient):
            return
        # `fill_in_magnitudes` replaces this placeholder once the scan has been read.
        call.output_grads[index] = 0.0
        with unobserved():
            # The replay recomputes this gradient from the model's own loss, so a sample is enough.
            # Reading all of the logits' gradient could cost as much as reading all the parameters'
            # gradients.
            can_sample = has_storage(gradient) and gradient.is_contiguous()
            if call.loss_got_gradient and can_sample and not sampled:
                gradient = gradient.detach().view(-1)[:: gradient.numel() // _SAMPLE_SIZE | 1]
            self._scans.add("output grad", (call, index), gradient)


def fill_in_magnitudes(scans: Mapping[Any, Scan]) -> None:
    """Store the largest magnitude of each output gradient that was too large to keep."""
    for (call, index), scan in scans.items():
        if isinstance(call.output_grads.get(index), float):
            call.output_grads[index] = float(scan.abs_max)


def _by_anchor(losses: Losses) -> dict[int, list[ReturnedLoss]]:
    """Group the losses by the id of the tensor that is hooked for their gradient."""
    groups: dict[int, list[ReturnedLoss]] = {}
    for returned, loss in losses:
        groups.setdefault(id(gradient_anchor(loss)), []).append(returned)
    return groups


def _is_batched(gradient: Tensor) -> bool:
    """Whether a gradient is batched by vmap, as in a Jacobian.

    Such a gradient does not belong to the step, and cannot be used outside its vmap.
    """
    return bool(
        torch_internals.is_legacy_batched(gradient)
        or torch_internals.is_functorch_wrapped(gradient)
    )
