"""Looks at what a call returns: records its losses, and hooks its outputs for their gradients.

A replay cannot rerun a loss outside the call, so it needs the gradients that entered the call.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.tracing import is_replaying
from pystate._instrument.intercept import never_compiled
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._records.outputs import (
    GradientHook,
    add_gradient_hook,
    excerpt_of_output,
    float_outputs,
    gradient_anchor,
    outputs_and_losses,
)
from pystate.monitor._records.scans import OUTPUT, OUTPUT_GRADIENT
from pystate.monitor._step.kept_call import KeptCall
from pystate.monitor._step.kept_calls import KeptCalls
from pystate.monitor._step.losses import LossSource
from pystate.monitor._step.rows import MAX_ROW_SOURCE_BYTES, RowGradient, has_rows
from pystate.monitor._step.run import Run
from pystate.monitor._step.step import Step

# About this many elements are scanned of a large gradient that a replay can recompute.
_SAMPLE_SIZE = 1 << 16
_MAX_UNREDUCED_BYTES = 16 << 10
_MAX_BYTES_OF_ROWS = 2 << 20  # That is for a whole step.


class Outputs:
    """`owner` holds the running `step`. `in_backward` is called when backward reaches a call."""

    def __init__(self, run: Run, owner: Any, in_backward: Callable[[], None]) -> None:
        self._run, self._owner, self._in_backward = run, owner, in_backward

    @never_compiled
    def of_outermost_call(self, step: Step, call: KeptCall, module: Any, output: Any) -> None:
        """`module` is None for a step function, whose caller may yet run backward."""
        run, calls = self._run, step.calls
        with unobserved():
            tensors, losses = outputs_and_losses(output)
            if module is None:
                losses = []
            elif step.is_sampled:
                self._sample(step, call, module, tensors, is_outermost=True)
                run.forms.output_shapes = [tuple(x.shape) for x in tensors if not x.is_nested]
                call.has_drawn = call.random.has_torch_drawn_since()
            if not run.inventory.optimizers:
                run.scans.add_each("output", [("", tensor) for tensor in tensors])
                return
            if calls is None:
                return

            source = run.inventory.row_source
            is_time_first = source is not None and source.is_time_first
            indices: dict[int, int] = {}
            hook = None
            for tensor in tensors:
                if (anchor := gradient_anchor(tensor)) is None or id(anchor) in indices:
                    continue
                index = indices[id(anchor)] = len(indices)
                is_by_row = bool(tensor.ndim) and has_rows(
                    tensor, anchor, call.shape, is_time_first
                )
                is_by_row = is_by_row and tensor.nbytes <= MAX_ROW_SOURCE_BYTES
                facts = call.reached, call.parent_reached, index, is_by_row, step.is_sampled
                hook = GradientHook(self._keep, weakref.ref(calls), weakref.ref(call), *facts)
                add_gradient_hook(anchor, hook)
            calls.expect_backward(call, hook)

            for loss in () if call.is_validation else losses:
                anchor = loss if id(loss) in indices else gradient_anchor(loss)
                index, is_first = indices.get(id(anchor), -1), loss is losses[0]
                value = step.add_loss(loss, LossSource.MODEL, is_first, call.reached, index)
                call.loss_outputs += (index,)
                if is_first and not loss.ndim:
                    call.excerpt = value
            if call.excerpt is None and hook is not None:
                call.excerpt = excerpt_of_output(tensors, losses)
                step.excerpt = None if losses else call.excerpt
        if run.meeting is not None and hook is not None and module is not None:
            run.meeting.after_call(module, tensors)

    @never_compiled
    def of_inner_call(self, step: Step, call: KeptCall, module: nn.Module, output: Any) -> None:
        """Outside a sampled step, only the module that has the rows is usually intercepted."""
        source = self._run.inventory.row_source
        with torch_internals.DisableTorchFunction():
            tensors = [output] if type(output) is Tensor else float_outputs(output)
            if step.is_sampled:
                self._sample(step, call, module, tensors, is_outermost=False)
            if source is not None and module is source.module and tensors and step.calls:
                anchor = gradient_anchor(tensors[0])
                if anchor is not None and has_rows(
                    tensors[0], anchor, call.shape, source.is_time_first
                ):
                    references = weakref.ref(step.calls), weakref.ref(call)
                    add_gradient_hook(anchor, GradientHook(self._keep_hidden_rows, *references))

    def _sample(
        self,
        step: Step,
        call: KeptCall,
        module: nn.Module,
        tensors: list[Tensor],
        is_outermost: bool,
    ) -> None:
        """Scan a module's outputs and, in training, hook them to scan their gradients."""
        run = self._run
        if (name := call.module if is_outermost else run.inventory.names.get(module)) is None:
            return
        for tensor in tensors:
            if (dtype := tensor.dtype).is_floating_point or dtype.is_complex:
                run.scans.add(OUTPUT, name, tensor)
                if run.inventory.optimizers and (anchor := gradient_anchor(tensor)) is not None:
                    add_gradient_hook(anchor, GradientHook(self._scan_gradient, name))
        if step.survey is not None and not is_outermost:
            step.survey.after_module(module, tensors, call.shape)
        for inspection in run.inspections.values():
            inspection.after_module(module, name, tensors, is_outermost)

    def _scan_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self._run.is_paused:
            self._run.scans.add(OUTPUT_GRADIENT, name, gradient)

    @never_compiled
    def _keep(
        self,
        calls_reference: "weakref.ref[KeptCalls]",
        call_reference: "weakref.ref[KeptCall]",
        reached: set[int],
        parent_reached: set[int] | None,
        index: int,
        is_by_row: bool,
        is_sampled: bool,
        gradient: Tensor | None,
    ) -> None:
        """Keep the gradient of output `index`, or only scan it if there is no room for it."""
        if gradient is None or self._run.is_closed or not _is_live(gradient):
            return
        if self._run.idle.count and self._owner.step.has_ended_backward:
            self._owner.passes.before_further_backward(self._owner.step)
        # A second backward, or one with `create_graph=True`, cannot be replayed from one gradient.
        is_complete = index not in reached and not torch.is_grad_enabled()
        reached.add(index)
        if parent_reached is not None:
            parent_reached.add(-1)
        self._in_backward()
        if (tape := self._run.tape) is not None and tape.shared_losses is not None:
            self._owner.step.take_losses(tape.shared_losses)
        if (calls := calls_reference()) is None or (call := call_reference()) is None:
            return
        calls.saw_backward = True
        calls.has_gradient_penalty |= torch.is_grad_enabled()
        call.has_complete_backward &= is_complete
        with unobserved():
            if is_by_row:
                self._keep_rows(calls, call, gradient)
            if calls.keep_output_grad(call, index, gradient):
                return
            # `KeptCalls.fill_in_magnitudes` replaces this placeholder once the scan has been read.
            call.output_grads[index] = 0.0
            # The replay recomputes this gradient from the model's own loss, so a sample is enough.
            # Reading all of the logits' gradient could cost as much as reading all the parameters'.
            can_sample = has_storage(gradient) and gradient.is_contiguous()
            if call.loss_got_gradient and can_sample and not is_sampled:
                gradient = gradient.detach().view(-1)[:: gradient.numel() // _SAMPLE_SIZE | 1]
            if parent_reached is None:
                self._run.scans.add("output grad", (id(call), index), gradient)

    @never_compiled
    def _keep_hidden_rows(
        self, calls_reference: Any, call_reference: Any, gradient: Tensor | None
    ) -> None:
        calls, call = calls_reference(), call_reference()
        if calls is not None and call is not None and gradient is not None and _is_live(gradient):
            with unobserved():
                self._keep_rows(calls, call, gradient)

    def _keep_rows(self, calls: KeptCalls, call: KeptCall, gradient: Tensor) -> None:
        source = self._run.inventory.row_source
        if source is None:
            calls.outputs_have_rows = True
        elif gradient.layout is torch.strided:
            kept = RowGradient(gradient, call.shape, source.is_time_first, call.module, call.number)
            is_small = gradient.nbytes <= _MAX_UNREDUCED_BYTES and not gradient.requires_grad
            calls.row_bytes += 1024 + (
                gradient.nbytes if is_small else 4 * call.shape[source.is_time_first]
            )
            if calls.row_bytes <= _MAX_BYTES_OF_ROWS:
                calls.rows.append(kept if is_small else kept.reduced())
            else:  # Some rows alone could put the blame on the wrong ones.
                calls.rows.clear()


def _is_live(gradient: Tensor) -> bool:
    """Whether a gradient belongs to the step: not to a replay, nor to a Jacobian under vmap."""
    return not (
        torch_internals.is_legacy_batched(gradient)
        or torch_internals.is_functorch_wrapped(gradient)
        or (torch_internals.count_dispatch_modes() and is_replaying())
    )
