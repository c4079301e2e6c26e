"""Keeps the gradients that a call's outputs get, since a replay cannot run a loss outside it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pystate._common import torch_internals
from pystate._common.tracing import is_replaying
from pystate.kernels import Scan
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.kept_calls import KeptCall, KeptCalls
from pystate.monitor._live.outputs import (
    GradientHook,
    ReturnedLoss,
    add_gradient_hook,
    gradient_anchor,
    seed_anchors,
)
from pystate.monitor._live.step_scans import StepScans

_SAMPLE_SIZE = 1 << 16  # So many elements are read of a large gradient that a loss accounts for.

Losses = list[tuple[ReturnedLoss, Tensor]]


class OutputGrads:
    def __init__(self, calls: KeptCalls, scans: StepScans, in_backward: Callable[[], None]) -> None:
        self._calls, self._scans, self._in_backward = calls, scans, in_backward

    def await_backward(self, call: KeptCall, outputs: list[Tensor], losses: Losses) -> None:
        """For a step function, whose replay runs its own backward. Only note that there was one."""
        by_anchor = _by_anchor(losses)
        for anchor in seed_anchors(outputs):
            hook = GradientHook(self._note_backward, call, by_anchor.get(id(anchor), []))
            add_gradient_hook(anchor, hook)

    def await_gradients(
        self, call: KeptCall, outputs: list[Tensor], losses: Losses, sampled: bool
    ) -> None:
        hook, by_anchor = None, _by_anchor(losses)
        for index, anchor in enumerate(seed_anchors(outputs)):
            hook = GradientHook(self._keep, call, index, by_anchor.get(id(anchor), []), sampled)
            add_gradient_hook(anchor, hook)
        self._calls.expect_backward(call, hook)

    def _note_backward(
        self, call: KeptCall, losses: list[ReturnedLoss], gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        for loss in losses:
            loss.got_gradient = True
        self._in_backward()
        call.saw_backward = True
        self._calls.saw_backward |= call in self._calls

    def _keep(
        self,
        call: KeptCall,
        index: int,
        losses: list[ReturnedLoss],
        sampled: bool,
        gradient: Tensor | None,
    ) -> None:
        if gradient is None or _is_batched(gradient) or is_replaying():
            return
        self._note_backward(call, losses, gradient)
        if call not in self._calls:
            return
        call.loss_got_gradient |= bool(losses)
        call.has_whole_backward &= index not in call.output_grads and not torch.is_grad_enabled()
        if self._calls.keep_output_grad(call, index, gradient):
            return
        call.output_grads[index] = (
            0.0  # `fill_in_magnitudes` replaces this once the scan has been read.
        )
        with unobserved():
            # The replay makes this gradient again from the model's own loss. Reading all of it,
            # as for logits, could cost as much as all the parameters' gradients together.
            can_sample = has_memory(gradient) and gradient.is_contiguous()
            if call.loss_got_gradient and can_sample and not sampled:
                gradient = gradient.detach().view(-1)[:: gradient.numel() // _SAMPLE_SIZE | 1]
            self._scans.add("seed", (call, index), gradient)


def fill_in_magnitudes(scans: Mapping[Any, Scan]) -> None:
    """Of the gradients that were too large to keep."""
    for (call, index), found in scans.items():
        if isinstance(call.output_grads.get(index), float):
            call.output_grads[index] = float(found.abs_max)


def _by_anchor(losses: Losses) -> dict[int, list[ReturnedLoss]]:
    found: dict[int, list[ReturnedLoss]] = {}
    for name, loss in losses:
        found.setdefault(id(gradient_anchor(loss)), []).append(name)
    return found


def _is_batched(gradient: Tensor) -> bool:
    """As for a Jacobian. It is no step's gradient, and cannot be used outside its vmap."""
    return bool(
        torch_internals.is_legacy_batched(gradient)
        or torch_internals.is_functorch_wrapped(gradient)
    )
