"""Keeps the gradients that a call's outputs get, since a replay cannot run a loss outside it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pystate._common.tracing import is_replaying
from pystate.kernels import Scan
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._live.kept_calls import KeptCall, KeptCalls
from pystate.monitor._live.outputs import (
    GradientHook,
    add_gradient_hook,
    gradient_anchor,
    seed_anchors,
)
from pystate.monitor._live.step_scans import StepScans

_SAMPLE_SIZE = 1 << 16  # So many elements are read of a large gradient that a loss accounts for.


class Seeds:
    def __init__(self, calls: KeptCalls, scans: StepScans) -> None:
        self._calls, self._scans = calls, scans

    def await_backward(self, call: KeptCall, outputs: list[Tensor]) -> None:
        """For a step function, whose replay runs its own backward. Only note that there was one."""
        for anchor in seed_anchors(outputs):
            add_gradient_hook(anchor, GradientHook(self._note_backward, call))

    def await_gradients(
        self, call: KeptCall, outputs: list[Tensor], losses: list[Tensor], sampled: bool
    ) -> None:
        hook, loss_anchors = None, {id(gradient_anchor(loss)) for loss in losses}
        for index, anchor in enumerate(seed_anchors(outputs)):
            hook = GradientHook(self._keep, call, index, id(anchor) in loss_anchors, sampled)
            add_gradient_hook(anchor, hook)
        self._calls.expect_backward(call, hook)

    def _note_backward(self, call: KeptCall, _: object = None) -> None:
        if call in self._calls:
            call.saw_backward = self._calls.saw_backward = True

    def _keep(
        self, call: KeptCall, index: int, is_loss: bool, sampled: bool, gradient: Tensor | None
    ) -> None:
        if gradient is None or call not in self._calls or _is_batched(gradient) or is_replaying():
            return
        self._note_backward(call)
        call.loss_got_gradient |= is_loss
        if self._calls.keep_seed(call, index, gradient):
            return
        call.seeds[index] = 0.0  # `fill_in_magnitudes` replaces this once the scan has been read.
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
        if isinstance(call.seeds.get(index), float):
            call.seeds[index] = float(found.abs_max)


def _is_batched(gradient: Tensor) -> bool:
    """As for a Jacobian. It is no step's gradient, and cannot be used outside its vmap."""
    functorch = torch._C._functorch
    return bool(
        functorch.is_legacy_batchedtensor(gradient)
        or functorch.is_functorch_wrapped_tensor(gradient)
    )
