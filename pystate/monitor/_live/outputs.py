"""Finds the tensors, the losses and the ways into backward among what a call returns."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from pystate._common.nested import Children, walk
from pystate.kernels._unwrap import has_memory
from pystate.monitor._live.containers import stored_children

_EXCERPT_LENGTH = 1024


def float_outputs(output: Any) -> list[Tensor]:
    return outputs_and_losses(output)[0]


def losses_in(output: Any) -> list[Tensor]:
    return outputs_and_losses(output)[1]


def outputs_and_losses(output: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The floating-point tensors, and the losses among them.

    A loss is what a model returns under the name "loss", or a scalar that can be differentiated.
    A named one comes first.
    """

    def children_of(value: Any) -> Children | None:
        if isinstance(value, Tensor):
            return None
        # A dataclass is opened only if it is the whole output. One further in may be a cache.
        is_open = (
            value is output
            or isinstance(value, (list, tuple, dict))
            or Mapping in type(value).__mro__
        )
        return stored_children(value, attributes=False) if is_open else None

    tensors: list[Tensor] = []
    losses: list[Tensor] = []
    for path, value, _ in walk(output, children_of):
        if is_inexact(value):
            tensors.append(value)
            if path[-1:] == ("loss",):
                losses.insert(0, value)
            elif value.ndim == 0 and value.requires_grad:
                losses.append(value)
    return tensors, losses


def excerpt_of(tensor: Tensor) -> Tensor | None:
    """A copy of some elements from all over it. Call it under `unobserved`."""
    if not (has_memory(tensor) and tensor.is_contiguous()):
        return None
    if not tensor.ndim:
        return tensor.detach().clone()
    return tensor.detach().view(-1)[:: tensor.numel() // _EXCERPT_LENGTH | 1].clone()


def excerpt_of_output(tensors: list[Tensor], losses: list[Tensor]) -> Tensor | None:
    """Of the loss if there is one, or else of the first tensor."""
    return excerpt_of((losses or tensors)[0]) if tensors else None


class ReturnedLoss:
    """Names the scan of a scalar that the model returned. It is a loss unless backward left it out.

    If no backward has come at all, only the first of a call's scalars is taken for one.
    """

    def __init__(self, call: Any, is_first: bool) -> None:
        self._call, self.is_first = call, is_first
        self.got_gradient = False

    @property
    def counts(self) -> bool:
        return self.got_gradient or (self.is_first and not self._call.saw_backward)


def returned_losses(result: Any) -> list[Any]:
    """Those among what a step function returns."""
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    if isinstance(first, float) or (is_inexact(first) and (first is result or first.ndim == 0)):
        return [first]
    named = dict(stored_children(result, attributes=False) or ()).get("loss")
    return [named] if is_inexact(named) else losses_in(result)


def used_losses(output: Any, output_grads: Mapping[int, Tensor | float]) -> list[Tensor]:
    """In a replay: those that backward has reached, or the first if there was no backward."""
    if not output_grads:
        return losses_in(output)[:1]
    reached = {
        id(one) for n, one in matching_anchors(output, output_grads).items() if n in output_grads
    }
    return [loss for loss in losses_in(output) if id(gradient_anchor(loss)) in reached]


def gradient_anchor(output: Tensor) -> Tensor | None:
    """The tensor to hook for an output's gradient. A view would lose it to an in-place change."""
    if not output.requires_grad or output.is_leaf:
        return None
    base = output._base
    return output if base is None or base.is_leaf else base


def seed_anchors(outputs: list[Tensor]) -> list[Tensor]:
    """Where the gradient enters a module from outside."""
    anchors = map(gradient_anchor, outputs)
    return list({id(anchor): anchor for anchor in anchors if anchor is not None}.values())


def matching_anchors(output: Any, output_grads: Mapping[int, Tensor | float]) -> dict[int, Tensor]:
    """The anchors that these seeds were kept for, by their numbers.

    A replay runs without DDP and the compiler, whose outputs need not be views where the model's
    own are. The seeds then belong to the outputs themselves.
    """

    def fitting(anchors: dict[int, Tensor]) -> int:
        return sum(n in anchors and anchors[n].shape == getattr(x, "shape", None) for n, x in pairs)

    pairs = output_grads.items()
    outputs = [x for x in float_outputs(output) if gradient_anchor(x) is not None]
    return max(dict(enumerate(seed_anchors(outputs))), dict(enumerate(outputs)), key=fitting)


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def add_gradient_hook(anchor: Tensor, hook: "GradientHook") -> None:
    """This is `register_hook` without the handle, whose making is most of that method's time."""
    if anchor._backward_hooks is None:
        anchor._backward_hooks = OrderedDict()
        anchor.grad_fn._register_hook_dict(anchor)  # type: ignore[union-attr]
    anchor._backward_hooks[id(hook)] = hook


class GradientHook(partial[None]):
    """Its function may get None. torch warns of a hook lost in pickling, unless it is marked so."""

    __torch_unserializable__ = True
