"""Finds the tensors and losses in a call's output, and the tensors to hook for their gradients."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from pystate._common import torch_internals
from pystate._common.nested import Children
from pystate._common.tracing import is_replaying
from pystate._instrument.containers import stored_children
from pystate._instrument.copies import is_inexact
from pystate._instrument.intercept import never_compiled
from pystate.kernels._unwrap import has_storage, unobserved

_EXCERPT_LENGTH = 1024


def float_outputs(output: Any) -> list[Tensor]:
    return outputs_and_losses(output)[0]


def losses_in(output: Any) -> list[Tensor]:
    return outputs_and_losses(output)[1]


def outputs_and_losses(output: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The floating-point and complex tensors in `output`, and the losses among them.

    A loss is a tensor that the model returns under the name "loss", or a scalar that requires grad.
    A named loss comes first.
    """

    if type(output) is Tensor and output.is_floating_point():
        return [output], [output] if not output.ndim and output.requires_grad else []
    tensors: list[Tensor] = []
    losses: list[Tensor] = []
    _collect([(None, output)], tensors, losses, set())
    return tensors, losses


def _collect(
    children: Children, tensors: list[Tensor], losses: list[Tensor], above: set[int]
) -> None:
    """`above` holds the ids of the containers that lead to these children."""
    for key, value in children:
        if isinstance(value, Tensor):
            if value.is_floating_point() or value.is_complex():
                tensors.append(value)
                if key == "loss":
                    losses.insert(0, value)
                elif not value.ndim and value.requires_grad:
                    losses.append(value)
        # A dataclass is opened only if it is the whole output. A nested one may be a cache.
        elif id(value) not in above and (
            not above or isinstance(value, (list, tuple, dict)) or Mapping in type(value).__mro__
        ):
            inner = stored_children(value, attributes=False) or []
            _collect(inner, tensors, losses, above | {id(value)})


def excerpt_of(tensor: Tensor) -> Tensor | None:
    """A copy of evenly spaced elements, or None if the tensor is not plain and contiguous.

    Call this under `unobserved`.
    """
    if not (has_storage(tensor) and tensor.is_contiguous()):
        return None
    if tensor.numel() < 2 * _EXCERPT_LENGTH:
        return tensor.detach().clone()
    return tensor.detach().view(-1)[:: tensor.numel() // _EXCERPT_LENGTH | 1].clone()


def excerpt_of_output(tensors: list[Tensor], losses: list[Tensor]) -> Tensor | None:
    """An excerpt of the first loss, or of the first tensor if there is no loss."""
    return excerpt_of((losses or tensors)[0]) if tensors else None


def returned_losses(result: Any) -> list[Any]:
    """The losses in what a step function returns."""
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    if isinstance(first, float) or (is_inexact(first) and (first is result or first.ndim == 0)):
        return [first]
    named = dict(stored_children(result, attributes=False) or ()).get("loss")
    return [named] if is_inexact(named) else losses_in(result)


def used_losses(output: Any, output_grads: Mapping[int, Tensor | float]) -> list[Tensor]:
    """The losses of a replay that the live backward reached, or the first if there was none."""
    if not output_grads:
        return losses_in(output)[:1]
    reached = {
        id(anchor)
        for index, anchor in matching_anchors(output, output_grads).items()
        if index in output_grads
    }
    return [loss for loss in losses_in(output) if id(gradient_anchor(loss)) in reached]


def gradient_anchor(output: Tensor) -> Tensor | None:
    """The anchor of an output: the tensor to hook for its gradient, or None if it has no graph.

    For a view this is normally its base, because an in-place change would drop the view's hook.
    """
    if not output.requires_grad or output.is_leaf:
        return None
    base = output._base
    return output if base is None or base.is_leaf else base


def distinct_anchors(outputs: list[Tensor]) -> list[Tensor]:
    """The outputs' anchors, without repeats. Gradients enter the module through them."""
    anchors = map(gradient_anchor, outputs)
    return list({id(anchor): anchor for anchor in anchors if anchor is not None}.values())


def matching_anchors(output: Any, output_grads: Mapping[int, Tensor | float]) -> dict[int, Tensor]:
    """The tensors of a replay's output that the kept gradients belong to, by index.

    A replay runs without DDP and the compiler, whose outputs need not be views where the model's
    own are. The gradients then belong to the outputs themselves, rather than to their anchors.
    """

    def count_matches(anchors: dict[int, Tensor]) -> int:
        return sum(
            index in anchors and anchors[index].shape == getattr(grad, "shape", None)
            for index, grad in output_grads.items()
        )

    outputs = [tensor for tensor in float_outputs(output) if gradient_anchor(tensor) is not None]
    return max(
        dict(enumerate(distinct_anchors(outputs))), dict(enumerate(outputs)), key=count_matches
    )


def add_gradient_hook(anchor: Tensor, hook: "GradientHook") -> None:
    """Do what `register_hook` does, but skip creating the handle, which takes most of its time."""
    if anchor._backward_hooks is None:
        anchor._backward_hooks = OrderedDict()
        anchor.grad_fn._register_hook_dict(anchor)  # type: ignore[union-attr]
    anchor._backward_hooks[id(hook)] = hook


class GradientHook(partial[None]):
    """A tensor hook. Its function must accept None as the gradient.

    torch warns when pickling a tensor drops a hook, unless the hook is marked as unserializable.
    """

    __torch_unserializable__ = True


class EndOfBackward:
    """Calls a function once at the end of each live backward pass that has asked for that."""

    def __init__(self, function: Callable[[], None], *, is_last: bool = True) -> None:
        self.is_last = is_last
        """Whether it must follow the callbacks in which DDP and FSDP finish their reductions."""
        self.before_reductions_end: Callable[[], None] | None = None
        """With `is_last`, this is called ahead of those callbacks."""
        self._function = function
        self._is_queued: weakref.ref[Any] | None = None

    def await_outputs(self, output: Any) -> None:
        with unobserved():
            for anchor in distinct_anchors(float_outputs(output)):
                add_gradient_hook(anchor, GradientHook(self.request))

    @never_compiled
    def request(self, _: object = None) -> None:
        """Call this during backward. In a reentrant checkpoint, an earlier request is enough."""
        is_queued = self._is_queued is not None and self._is_queued() is not None
        if is_queued or (torch_internals.count_dispatch_modes() and is_replaying()):
            return
        if torch_internals.current_graph_task_id() != -1:
            # The engine frees the callback even if its pass ends with an exception.
            self._is_queued = weakref.ref(callback := self._at_the_end)
            torch_internals.autograd_engine.queue_callback(callback)

    @never_compiled
    def _at_the_end(self) -> None:
        self._is_queued = None
        if self.is_last:
            if self.before_reductions_end is not None:
                self.before_reductions_end()
            torch_internals.autograd_engine.queue_callback(self._function)
        else:
            self._function()
