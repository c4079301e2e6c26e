"""Says what the live data show of a batch that has led to a NaN or inf."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.nested import describe_path, tensor_leaves
from pystate._common.text import describe_counts, listing
from pystate._common.wrappers import unwrapped
from pystate.kernels import scan
from pystate.kernels._unwrap import has_storage
from pystate.monitor._blame.values import are_ignored_labels

_HALF_LIMIT = torch.finfo(torch.float16).max


class OddInput(NamedTuple):
    name: str
    text: str
    rows: list[int] | None


def odd_input(callee: Any, args: Any, kwargs: Any, is_half: bool) -> OddInput | None:
    """The first argument that explains a non-finite result. Call this under `unobserved`."""
    found = (_what_is_odd(name, one, is_half) for name, one in _named_tensors(callee, args, kwargs))
    return next(filter(None, found), None)


def computes_in_fp16(module: Any, autocast: Any) -> bool:
    dtypes = (*dict(autocast).values(), *(weight.dtype for weight in module.parameters()))
    return torch.float16 in dtypes


def _what_is_odd(name: str, tensor: Tensor, is_half: bool) -> OddInput | None:
    if tensor.dtype is torch.int64:
        # A causal language model has no use for a row's first label.
        counted = tensor[..., 1:] if tensor.ndim > 1 and tensor.shape[-1] > 1 else tensor
        if not are_ignored_labels(counted):
            return None
        but = "" if are_ignored_labels(tensor) else ", but for a row's first,"
        text = (
            f"Every label in {name}{but} is ignored (-100), so the loss is a mean over no labels. "
            "Look at how the labels are masked and truncated, or drop such samples."
        )
        return OddInput(name, text, None)
    if not tensor.is_floating_point():
        return None
    counts = scan(tensor)
    if counts.nan_count or counts.posinf_count:  # A -inf may be a mask.
        rows = _rows_of(~(tensor < math.inf))
        held = describe_counts(counts.nan_count, counts.posinf_count, 0)
        return OddInput(name, f"{_subject(name)} holds {held}{_in_rows(rows)}.", rows)
    if not (is_half and counts.max_finite > _HALF_LIMIT):
        return None
    beyond = (tensor.abs() > _HALF_LIMIT) & tensor.isfinite()
    if bool(((tensor == 0) | (tensor == -counts.max_finite)).all()):  # That is a mask too.
        return None
    rows = _rows_of(beyond)
    text = (
        f"{_subject(name)} reaches {counts.max_finite:.3g}{_in_rows(rows)}, beyond the range of "
        f"fp16, which ends at {_HALF_LIMIT:.0f}. Normalise that input, or use bf16."
    )
    return OddInput(name, text, rows)


def _named_tensors(callee: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """Name each argument as the callee's signature does, if that can be read."""
    names = [f"args[{index}]" for index in range(len(args))]
    with suppress(TypeError, ValueError):
        function = unwrapped(callee).forward if isinstance(callee, torch.nn.Module) else callee
        parameters = inspect.signature(function).parameters.values()
        named = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        names[: len(named)] = named[: len(names)]
    for name, value in (*zip(names, args, strict=True), *kwargs.items()):
        for path, tensor in tensor_leaves(value):
            if has_storage(tensor) and tensor.numel() and not tensor.requires_grad:
                yield describe_path(name, path), tensor


def _subject(name: str) -> str:
    return "The input" if name == "input" else f"The input {name}"


def _rows_of(flags: Tensor) -> list[int] | None:
    return flags.reshape(len(flags), -1).any(1).nonzero()[:, 0].tolist() if flags.ndim else None


def _in_rows(rows: list[int] | None) -> str:
    return f" in row{'s' * (len(rows) > 1)} {listing(rows, 12)}" if rows else ""
