"""Finds the weight of a batch's loss: how many samples, elements or tokens it averages."""

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pystate._common import torch_internals
from pystate._common.nested import tensor_leaves
from pystate._common.wrappers import unwrapped
from pystate.trainer._core.labels import HostLabels
from pystate.trainer._data.batches import IGNORED, predictions_in, sample_count
from pystate.trainer._torch_lib.base import NOTHING

TorchLoss: Any = torch_internals.get("Loss", default=())
_LOSS_ARGUMENTS = "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction"


class _CrossEntropyRecorder(TorchFunctionMode):
    """Records the arguments of each `cross_entropy` and `nll_loss` call, by name."""

    def __init__(self) -> None:
        self.calls: list[dict[str, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy or func is F.nll_loss:
            # Under torch.compile, the arguments arrive as the user wrote them, without defaults.
            self.calls.append({**dict(zip(_LOSS_ARGUMENTS, args, strict=False)), **kwargs})
        return func(*args, **kwargs)


def loss_and_divisor(
    function: Any, output: Any, targets: Any, host: HostLabels
) -> tuple[Any, float | None]:
    """Call a user's loss function, and return the loss and its divisor, or None if that is unknown.

    If the function takes exactly one mean cross-entropy, that call shows which targets count.
    """
    is_torch_function = function is F.cross_entropy or function is F.nll_loss
    if is_torch_function or (isinstance(targets, Tensor) and targets.is_floating_point()):
        return function(output, targets), None
    with _CrossEntropyRecorder() as recorder:
        loss = function(output, targets)
    if len(recorder.calls) == 1:
        argument = recorder.calls[0].get
        labels: Any = argument("target")
        if argument("reduction", "mean") == "mean" and not labels.is_floating_point():
            return loss, _count_tokens(
                host, labels, argument("ignore_index", IGNORED), argument("weight")
            )
    return loss, None


def loss_weight(
    loss: Tensor, function: Any, model: nn.Module, step: Any, host: HostLabels
) -> float:
    """The number of items that `loss` is a mean over."""
    targets, output = step.y_true, step.y_pred
    if not isinstance(targets, Tensor):
        return sample_count(targets, step.x, output)
    counts_tokens = not targets.is_floating_point() and targets.dtype != torch.bool
    if isinstance(function, TorchLoss):
        if isinstance(function, (nn.CrossEntropyLoss, nn.NLLLoss)):
            if counts_tokens:
                return _token_weight(host, loss, targets, function.ignore_index, function.weight)
        elif function.reduction != "mean" or targets.shape != getattr(output, "shape", None):
            return sample_count(targets)
        return targets.numel()
    if not counts_tokens:
        return sample_count(targets, step.x)
    if function is NOTHING and _predicts_the_next_token(unwrapped(model)):
        named = step.x if isinstance(step.x, Mapping) else {}
        targets = named.get("shift_labels", targets[..., 1:])
        # transformers' loss takes a shifted copy of the labels, which the host cannot follow.
        is_stock = type(_base_of(unwrapped(model))).__module__.startswith("transformers.")
        if is_stock and (count := host.count(targets, IGNORED)) is not None:
            return float(count)
    elif function is not NOTHING and targets.ndim > 1:
        scores = output.get("logits") if isinstance(output, Mapping) else output
        if getattr(scores, "ndim", None) != targets.ndim + 1:
            return sample_count(targets)
    return _token_weight(host, loss, targets, IGNORED, None)


def weight_of_step(step: Any) -> float:
    """The batch's weight. If a custom loss handler has set none, it is the number of samples."""
    if step.weight is not NOTHING:
        return step.weight  # type: ignore[no-any-return]
    return 0 if step.filler else sample_count(step.y_true, step.x)


def is_summed(function: Any) -> bool:
    return getattr(function, "reduction", None) == "sum"


def empty_loss(output: Any, loss: Tensor) -> Tensor:
    """The loss of a batch with no targets: 0, with zero gradients for all that made the output."""
    parts = [
        leaf.reshape(-1)[:0].sum()
        for _, leaf in tensor_leaves(predictions_in(output))
        if leaf.requires_grad and leaf.ndim
    ]
    return torch.stack(parts).sum() if parts else loss.nan_to_num(0, 0, 0) * 0


def _token_weight(
    host: HostLabels, loss: Tensor, targets: Tensor, ignored: int, weights: Tensor | None
) -> float:
    # If the loss comes straight from a mean nll_loss, autograd has saved its divisor.
    node: Any = loss.grad_fn
    if type(node).__name__.startswith("NllLoss") and node._saved_reduction == 1:
        if not loss.is_cpu and node._saved_weight is None:
            ignored = ctypes.c_int64(node._saved_ignore_index).value  # It may come unsigned.
            if (count := host.count(node._saved_target, ignored)) is not None:
                return float(count)
        return float(node._saved_total_weight)
    return _count_tokens(host, targets, ignored, weights)


def _count_tokens(host: HostLabels, targets: Tensor, ignored: int, weights: Tensor | None) -> float:
    if weights is None and (count := host.count(targets, ignored)) is not None:
        return float(count)
    counted = targets != ignored
    return float(counted.sum() if weights is None else weights[targets[counted]].sum())


def _predicts_the_next_token(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False):
        return False
    kind: type = type(_base_of(model))
    return _has_a_language_head(kind)


def _base_of(model: nn.Module) -> Any:
    """peft wraps the model in its own class."""
    return getattr(model, "get_base_model", lambda: model)()


@cache
def _has_a_language_head(kind: type) -> bool:
    """Decide by the class name, which is also how transformers chooses a model's loss."""
    names = [base.__name__ for base in kind.__mro__ if not base.__name__.endswith("Mixin")]
    return any(word in name for name in names for word in ("CausalLM", "LMHead", "Generation"))
