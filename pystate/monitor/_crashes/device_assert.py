"""Explains a device-side assert from what the host still has, since the device cannot be read."""

import inspect
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pystate._common.deliveries import deliveries
from pystate._common.lines import is_outside_torch_and_pystate
from pystate._common.nested import describe_path
from pystate._common.text import listing, module_label
from pystate._common.wrappers import unwrapped
from pystate.kernels._unwrap import has_storage
from pystate.monitor._crashes.indices import (
    FOR_LABELS,
    FOR_POSITIONS,
    IndexRange,
    holds_indices,
    is_for_positions,
    is_named_as_label,
    range_of_loss,
    range_of_table,
    rows_with,
    widths_of,
)
from pystate.monitor._crashes.scene import Diagnosis, Scene, named_tensors
from pystate.monitor._step.forms import tensors_by_path

DEVICE_ASSERT = "device-side assert"
_NO_INDICES = re.compile(r"mask|len|weight|offset|idx|index|indices|perm|(^|')ids?('|$)", re.I)
_ASSERTING = {
    "binary_cross_entropy": r"\b(binary_cross_entropy|BCELoss)\(",
    "multinomial": r"\b(multinomial|Categorical)\(",
}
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
    delivered = [batch for batch in reversed(deliveries.on_host) if tensors_by_path(batch)]
    sources: list[tuple[Any, dict[str, Tensor]]] = [(x, _named(x)) for x in delivered]
    variables = {name: x for name, x in scene.variables() if x.is_cpu and has_storage(x)}
    sources.append((None, variables))
    found.batch = ((delivered[0],), {}) if delivered else None
    for batch, tensors in sources:
        for fact, rows, advice in _out_of_range(scene, tensors, batch is not None):
            found.summary += ", and the host's batch has a value out of range"
            found.facts, found.rows, found.advice = [fact, _WRONG_LINE], rows or None, advice
            named = {name: x for name, x in tensors.items() if fact.startswith(f"{name} ")}
            found.batch = ((), named) if batch is None else ((batch,), {})
            return found

    if delivered:
        found.facts = [
            "No label or token in the loader's latest batches is known to be out of range."
        ]
    else:
        found.facts = [
            "No DataLoader has handed over a batch on the host, so none could be checked."
        ]
    found.facts += [*_about_probabilities(scene, sources[: len(delivered)], found), _WRONG_LINE]
    return found


def _named(batch: Any) -> dict[str, Tensor]:
    return {describe_path("batch", path): x for path, x in tensors_by_path(batch).items()}


def _out_of_range(
    scene: Scene, tensors: dict[str, Tensor], is_a_batch: bool
) -> Iterator[tuple[str, list[int], str]]:
    """No operation is known, so a tensor's use is told from its name and its shape."""
    tables = {
        name: module.num_embeddings
        for module, name in scene.run.inventory.model_index.names.items()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    }
    inputs = {
        name: tensor.shape
        for name, tensor in named_tensors(scene.calls[-1:]).items()
        if tensor.dtype in (torch.int64, torch.int32) and not is_named_as_label(name)
    }
    candidates = {name: x for name, x in tensors.items() if holds_indices(x) and x.ndim}
    for name, tensor in candidates.items():
        key = re.sub(r"\W+", " ", name).split()[-1]
        alike = [x for x, shape in inputs.items() if shape[1:] == tensor.shape[1:]]
        parameter = key if key in inputs else next(iter(alike), None)
        is_positional = is_a_batch and key.isdigit()
        if is_named_as_label(name) or (is_positional and parameter is None):
            allowed = _range_of_labels(scene)
        elif parameter is not None and (key in inputs or not _NO_INDICES.search(key)):
            del inputs[parameter]
            if "mask" in parameter or not tables:
                continue
            allowed = _range_of_input(f"{key} {parameter}", tables)
            yield from _too_long(name, tensor, tables)
        else:
            continue
        if allowed is None:
            continue
        bad = (tensor < 0) | (tensor.long() >= allowed.size)
        if allowed.advice is FOR_LABELS:
            for ignored in _ignored_labels(scene):
                bad &= tensor.long() != ignored
            # A loader may hand over the samples' numbers too.
            if is_positional and len(candidates) > 1 and 2 * int(bad.sum()) > bad.numel():
                continue
        if bad.any():
            rows = rows_with(bad)
            yield allowed.sentence(name, tensor[bad].unique().tolist(), rows), rows, allowed.advice


def _range_of_input(words: str, tables: dict[str, int]) -> IndexRange:
    """The one embedding that is named like the input, or else the largest."""
    stems = {re.sub(r"(_ids?|_idx|s)$", "", word) for word in words.split()} - {"input", "x"}
    named = [name for name in tables if any(len(x) > 2 and x in name for x in stems)]
    name = max(named or tables, key=tables.__getitem__)
    return range_of_table(name, tables[name])


def _too_long(
    name: str, tensor: Tensor, tables: dict[str, int]
) -> Iterator[tuple[str, list[int], str]]:
    positions = {table: size for table, size in tables.items() if is_for_positions(table)}
    if tensor.ndim == 2 and positions and tensor.shape[1] > (size := max(positions.values())):
        table = module_label(max(positions, key=positions.__getitem__))
        text = f"{name} has {tensor.shape[1]:,} positions, but {table} has only {size:,} entries."
        yield text, [], FOR_POSITIONS


def _range_of_labels(scene: Scene) -> IndexRange | None:
    shape = next((one for one in scene.run.forms.output_shapes if len(one) > 1), None)
    for name, width in widths_of(scene):
        if shape is None or width in (shape[1], shape[-1]):
            return range_of_loss(name, width) if width > 1 else None
    return range_of_loss(None, shape[-1]) if shape and shape[-1] > 1 else None


def _source_text(scene: Scene) -> str:
    """That of the traceback's files outside torch, and of the model's class."""
    files = {frame.f_code.co_filename for frame in scene.frames}
    with suppress(TypeError, OSError):
        files.add(inspect.getfile(type(unwrapped(scene.run.inventory.model_index.model))))
    return "".join("".join(linecache.getlines(x)) for x in files if is_outside_torch_and_pystate(x))


def _ignored_labels(scene: Scene) -> set[int]:
    modules = [*scene.run.inventory.model_index.names]
    modules += [
        x for frame in scene.frames for x in frame.f_locals.values() if isinstance(x, nn.Module)
    ]
    written = re.findall(r"ignore_index\s*=\s*(-?\d+)", _source_text(scene))
    return {-100, *map(int, written), *(vars(x).get("ignore_index") or -100 for x in modules)}


def _about_probabilities(
    scene: Scene, sources: list[tuple[Any, dict[str, Tensor]]], found: Diagnosis
) -> Iterator[str]:
    text = _source_text(scene)
    if names := [name for name, words in _ASSERTING.items() if re.search(words, text)]:
        yield (
            f"The code uses {' and '.join(names)}, which asserts on a NaN or on a value that is no "
            "probability. Whether one reached it cannot be read any more."
        )
    for batch, tensors in sources:
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not (finite := tensor.isfinite()).all():
                found.rows, found.batch = rows_with(~finite) or None, ((batch,), {})
                yield f"{name} holds NaN or inf, in the rows {listing(found.rows or [], 8)}."
                return
    if levels := scene.run.log.levels():
        known = [
            f"the {x} was {levels[key]:.3g}"
            for key, x in (("loss", "loss"), ("grad_norm", "gradient norm"))
            if key in levels
        ]
        finite_batch = "The loader's batches are finite. " if sources else ""
        yield f"{finite_batch}At the last update, {' and '.join(known) or 'all was finite'}."
