"""Explains a device-side assert from what the host still has, since the device cannot be read."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from pystate._common.deliveries import deliveries
from pystate._common.nested import describe_path
from pystate._common.text import listing
from pystate.kernels._unwrap import has_storage
from pystate.monitor._crashes.differences import first_shape
from pystate.monitor._crashes.indices import rows_with
from pystate.monitor._crashes.scene import Diagnosis, Scene, named_tensors
from pystate.monitor._crashes.suspects import HostTensor, bad_values
from pystate.monitor._step.forms import tensors_by_path

DEVICE_ASSERT = "device-side assert"
_BCE = "binary_cross_entropy"
_ASSERTING = {_BCE: rf"\b({_BCE}|BCELoss)\(", "multinomial": r"\b(multinomial|Categorical)\("}
_WRONG_LINE = "The traceback shows where the GPU's error was noticed, not where it arose."
_TO_SEE_MORE = "Run that step on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to get its true line."


def has_asserted(scene: Scene) -> bool:
    """Whatever next uses the device fails, and cuBLAS or cuDNN do so in words of their own."""
    if torch.cuda.is_initialized() and re.search(r"cuda|cublas|cudnn", scene.text, re.I):
        try:
            torch.cuda.current_stream().query()
        except RuntimeError as error:
            return DEVICE_ASSERT in str(error)
    return DEVICE_ASSERT in scene.text


def diagnose_device_assert(scene: Scene) -> Diagnosis:
    found = Diagnosis(DEVICE_ASSERT, "a device-side assert", advice=_TO_SEE_MORE)
    batches = [batch for batch in deliveries.on_host if tensors_by_path(batch)]
    variables = [
        HostTensor(name, x) for name, x in scene.variables() if x.is_cpu and has_storage(x)
    ]
    for batch in batches[::-1] or [None]:
        for bad in bad_values(scene, variables if batch is None else _tensors_of(batch)):
            found.summary += ", and the host has a value that is out of range"
            found.facts, found.advice = [bad.fact, _WRONG_LINE], bad.advice
            rows = first_shape(scene.calls[-1])[:1] if scene.calls else ()
            if batch is not None:
                found.batch, found.rows = ((batch,), {}), bad.rows or None
            elif bad.source.tensor.shape[:1] == rows:  # A variable may be a whole data set.
                found.batch, found.rows = ((), {bad.source.name: bad.source.tensor}), bad.rows
            return found

    found.facts = [
        "No label or token in the loader's latest batches is known to be out of range."
        if batches
        else "No DataLoader has handed over a batch on the host, so none could be checked."
    ]
    found.facts += _about_probabilities(scene, batches, found)
    if batches and found.batch is None:
        found.batch = (batches[0],), {}
        found.facts.append("The batch that is saved is the loader's last, which may be innocent.")
    found.facts.append(_WRONG_LINE)
    return found


def _tensors_of(batch: Any) -> list[HostTensor]:
    return [
        HostTensor(describe_path("batch", path), tensor, deliveries.passed.get(path, ()))
        for path, tensor in tensors_by_path(batch).items()
    ]


def _about_probabilities(scene: Scene, batches: list[Any], found: Diagnosis) -> Iterator[str]:
    """It sets the batch and the rows of `found`, if it finds any."""
    names = [name for name, words in _ASSERTING.items() if re.search(words, scene.source_text)]
    if names:
        yield (
            f"The script's text uses {' and '.join(names)}, which asserts on a NaN or on a value "
            "that is no probability. Whether one reached it cannot be read any more."
        )
    input_shapes = {tensor.shape[1:] for tensor in named_tensors(scene.calls[-1:]).values()}
    for batch in batches[::-1]:
        for name, tensor, _ in (x for x in _tensors_of(batch) if x.tensor.is_floating_point()):
            bad, what = ~tensor.isfinite(), "NaN or inf"
            if not bad.any() and _BCE in names and tensor.shape[1:] not in input_shapes:
                bad, what = (tensor < 0) | (tensor > 1), "values outside 0 to 1"
            if rows := rows_with(bad):
                found.rows, found.batch = rows, ((batch,), {})
                yield f"{name} holds {what}, in row{'s' * bool(rows[1:])} {listing(rows, 8)}."
                return
    levels = scene.run.log.levels()
    words = {"loss": "the loss", "grad_norm": "the gradient norm"}
    if known := [f"{words[key]} was {levels[key]:.3g}" for key in words if key in levels]:
        yield f"At the last update, {' and '.join(known)}."
