"""The advice in an incident's report. Advice is given only if the measurements support it."""

from typing import Any

import torch
from torch import Tensor

from pystate._common.text import describe_counts
from pystate.kernels import Scan
from pystate.monitor._blame import diagnosis

ABSURD = 1e15
"""No healthy buffer or moment holds such a value, and its square nears the limit of fp32."""

MASKED = (
    "Its non-finite results are later multiplied by 0, as at a masked position, and that gives "
    "NaN. Mask the operand before this operation, with where() or masked_fill."
)
NO_TARGETS = (
    "Every target of this batch is ignore_index, so the loss is a mean over no labels. Look at "
    "how the labels are masked and truncated, or drop such batches."
)
BAD_BUFFER = (
    "Look at how that buffer is initialised and loaded. One that is not in the state dict stays "
    "uninitialised after to_empty()."
)
POISONED_IN_VALIDATION = (
    "Have forward write to that buffer only in training mode, or mend the validation batch."
)
BAD_PART_INPUT = (
    "If that is data, fix or drop it where it is created or loaded. If code outside the modules "
    "has computed it, start the script with `pystate run` to have that code blamed."
)
BAD_WEIGHT = "Look at what last wrote to that weight: a load, its initialisation, or an update."
OPAQUE = (
    "Its inputs were finite, and it runs a kernel that pystate cannot look into. Run this step "
    "with a plain torch version of it, to see which part fails."
)
RAW_WRITE = (
    "Code that torch's dispatcher does not see, such as a Triton kernel, wrote the values into the "
    "tensor that this line makes. Its inputs could not be seen either, so check those too. If no "
    "such code runs, the tensor was read before anything had been written to it."
)
BAD_OTHER = (
    "If that is data, fix or drop it where it is created or loaded. If a kernel outside torch, "
    "such as Triton's, writes to it in the step, suspect that kernel: its writes cannot be seen."
)
RECEIVED_SOURCE = "a tensor like those that this rank receives"
RECEIVED = "It has the dtype and the size of what another rank sends, so look at that rank first."
BAD_STATE = "Look at how the optimizer's state was loaded, or reset it."

_BY_KIND = {
    diagnosis.ZERO_BY_ZERO: (
        "Keep the divisor from 0, as with clamp(min=eps), or leave out the empty case."
    ),
    diagnosis.BY_ZERO: "Keep the divisor from 0, with an eps that its dtype can hold.",
    diagnosis.DOMAIN: (
        "Clamp the operand into the function's domain, or use a form that stays in it."
    ),
    diagnosis.INF_MINUS_INF: (
        "Leave at least one entry of each row unmasked, or mask with a finite value."
    ),
    diagnosis.ZERO_TIMES_INF: "Apply a mask with masked_fill or where, not by multiplying.",
    diagnosis.INF_AS_VALUE: "Check that no label or index points at a masked entry.",
    diagnosis.WRITTEN_NAN: "Find where that argument was computed, outside torch.",
    diagnosis.UNINITIALISED: "Write every element before reading it, or start from zeros.",
    diagnosis.BAD_INPUT: "Fix or drop that data where it is created or loaded.",
}
_USE_WIDER_DTYPE = (
    "Do this operation in fp32 or bf16, or scale its operands down before it, not after."
)
_OVERFLOW_IN_WIDE_DTYPE = (
    "This dtype has range enough for healthy values. Find why the operands are so large, or use a "
    "stable form, such as logsumexp."
)
_IN_BACKWARD = (
    "The derivative is not finite at this input. Keep the input away from that point with an eps, "
    "or mask it before the operation: a where() after it does not protect the gradient."
)
_NO_WEIGHT = (
    "Every target of this batch is ignore_index or has no weight, so the loss is a mean over "
    "nothing. Look at how the labels are masked and truncated, or drop such batches."
)
_MASTER_WEIGHTS = "Keep weights and optimizer state in fp32, with autocast for the forward; or "
_WIDE_RANGE_DTYPES = "float32", "bfloat16", "float64", "complex64", "complex128"


def usual_fix(kind: str | None, phase: str, op: str, dtype: str) -> str | None:
    """Return the general advice for a kind of fault. `dtype` names the dtype of the result."""
    if kind is None:
        return None
    if phase == "optimizer":
        return _for_optimizer(kind, dtype)
    if kind == diagnosis.OVERFLOW:
        return _OVERFLOW_IN_WIDE_DTYPE if dtype in _WIDE_RANGE_DTYPES else _USE_WIDER_DTYPE
    if kind == diagnosis.ZERO_BY_ZERO and "nll_loss" in op:
        return _NO_WEIGHT
    is_singular = phase == "backward" and kind in (
        diagnosis.ZERO_BY_ZERO,
        diagnosis.BY_ZERO,
        diagnosis.DOMAIN,
    )
    return _IN_BACKWARD if is_singular else _BY_KIND.get(kind)


def for_divergence(rate: float | None) -> str:
    """Return advice for a run that has diverged. `rate` is its learning rate, if known."""
    lower = "Lower it" if rate is None else f"It was {rate:.3g}: lower it"
    return f"The run has diverged, as with too high a learning rate. {lower}, or warm it up."


def for_scaled_gradients(scale: float) -> str:
    """Return advice for user code that raised on gradients that still carry the loss scale."""
    return (
        f"The loss is finite, and was scaled by {scale:g}. If that scale is what overflowed, the "
        "GradScaler skips the step and lowers it, so do not raise on such gradients."
    )


def for_ctc(arguments: dict[str, Any], losses: Tensor) -> str | None:
    """Return advice if a row's CTC loss is non-finite because the row has too few frames.

    An alignment needs a frame for each label, and one more between two equal labels.
    """
    frames = torch.as_tensor(arguments["input_lengths"]).view(-1).tolist()
    lengths = torch.as_tensor(arguments["target_lengths"]).view(-1).tolist()
    targets = arguments["targets"]
    rows = targets.split(lengths) if targets.ndim == 1 else targets
    for row in (~losses.isfinite()).nonzero()[:, 0].unique().tolist():
        labels = rows[row][: lengths[row]]
        needed = len(labels) + int((labels[1:] == labels[:-1]).sum())
        if frames[row] < needed:
            return (
                f"Row {row} has {frames[row]} frames for {len(labels)} labels, and CTC needs at "
                f"least {needed}. Drop such samples, subsample less, or pass zero_infinity=True."
            )
    return None


def for_buffer(name: str, buffer_scan: Scan) -> str:
    """Return advice for a buffer that held a non-finite or absurd value before the step."""
    counts = describe_counts(
        buffer_scan.nan_count, buffer_scan.posinf_count, buffer_scan.neginf_count
    )
    content = counts or f"a magnitude of {buffer_scan.max_finite:.3g}"
    return f"The buffer {name} held {content} before the step. {BAD_BUFFER}"


def for_state(name: str, state: dict[str, Any], largest_gradient: float) -> str | None:
    """Return advice if a parameter's optimizer state cannot have come from its gradients."""
    for key, value in state.items():
        if key == "step" or not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        finite = value[torch.isfinite(value)]
        if ("sq" in key or key == "sum") and (finite < 0).any():
            return f"{key} of {name} is negative, which no sum of squares is. {BAD_STATE}"
        largest = float(finite.abs().max()) if finite.numel() else 0
        if message := for_moment(f"{key} of {name}", largest, largest_gradient):
            return message
    return None


def for_moment(name: str, magnitude: float, largest_gradient: float) -> str | None:
    """Return advice if an optimizer moment is far too large for the gradients that were seen."""
    is_absurd = magnitude > max(ABSURD, 1e6 * largest_gradient * largest_gradient)
    return f"{name} has a magnitude of {magnitude:.3g}. {BAD_STATE}" if is_absurd else None


def _for_optimizer(kind: str, dtype: str) -> str | None:
    is_division = kind in (diagnosis.ZERO_BY_ZERO, diagnosis.BY_ZERO)
    if not (is_division or kind == diagnosis.OVERFLOW):
        return None
    if dtype not in _WIDE_RANGE_DTYPES:
        return _MASTER_WEIGHTS + ("raise eps." if is_division else "lower the learning rate.")
    return "Raise eps." if is_division else "Lower the learning rate, or clip the gradients."
