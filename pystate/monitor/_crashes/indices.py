"""Finds the label or token that is out of range, and its rows, when the CPU has refused it."""

import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pystate._common.text import listing, module_label
from pystate.kernels._unwrap import has_storage
from pystate.monitor._crashes.scene import Diagnosis, Scene

OUT_OF_RANGE = "out of range"
_MAX_ELEMENTS = 1 << 26
_TARGET = re.compile(r"Target (-?\d+) is out of bounds")
_INDEX = re.compile(r"index (-?\d+) is out of bounds for dimension (?:\d+ )?with size (\d+)")
_TABLE = re.compile(r"index out of range in self|Index \d+ of input takes value|Expected idx")
FOR_LABELS = (
    "Number the classes from 0, give the model an output for each, and mark what is to be left out "
    "with the loss's ignore_index."
)
FOR_TOKENS = "Use the model's own vocabulary, or resize the embedding after adding to it."
FOR_POSITIONS = "Truncate the sequences, or give the model more positions."


class IndexRange(NamedTuple):
    """The valid values are those from 0 to below `size`."""

    size: int
    owner: str
    """It completes "but ... takes only"."""
    advice: str

    def sentence(self, name: str, values: list[int], rows: list[int]) -> str:
        place = f" in row{'s' * (len(rows) > 1)} {listing(rows, 8)}" if rows else ""
        return (
            f"{name} holds {listing(values, 3)}{place}, but {self.owner} takes only 0 to "
            f"{self.size - 1}."
        )


def range_of_table(name: str, size: int) -> IndexRange:
    advice = FOR_POSITIONS if is_for_positions(name) else FOR_TOKENS
    return IndexRange(size, f"{module_label(name)}, with {size:,} entries,", advice)


def range_of_loss(layer: str | None, size: int) -> IndexRange:
    source = "the scores" if layer is None else module_label(layer)
    return IndexRange(size, f"a loss on {source}, with {size:,} outputs,", FOR_LABELS)


def is_for_positions(name: str) -> bool:
    return bool(re.search(r"wpe|(^|[._])pos", name.rpartition(".")[2]))


def holds_indices(tensor: Tensor) -> bool:
    is_integer = tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.uint8)
    return is_integer and has_storage(tensor) and 0 < tensor.numel() <= _MAX_ELEMENTS


def rows_with(mask: Tensor) -> list[int]:
    return mask.reshape(len(mask), -1).any(1).nonzero()[:, 0].tolist() if mask.ndim else []


def diagnose_index(scene: Scene) -> Diagnosis | None:
    if (refused := _refused(scene)) is None or not refused[1]:
        return None
    allowed, values, operand = refused
    noun = "label" if allowed.advice is FOR_LABELS else "index"
    found = Diagnosis(
        OUT_OF_RANGE, f"{'an' if noun == 'index' else 'a'} {noun} is out of range {scene.where}"
    )
    found.advice = allowed.advice
    source = _source_of(scene, values, operand, noun == "label")
    if source is None or (allowed.advice is FOR_POSITIONS and "pos" not in source[0]):
        is_long = allowed.advice is FOR_POSITIONS and operand is not None
        subject = "The index, which the step has computed,"
        found.facts = [allowed.sentence(subject, values, [])]
        found.facts += [f"The sequences have {operand.shape[-1]:,} positions."] if is_long else []  # type: ignore[union-attr]
        return found
    name, tensor = source
    found.rows = rows_with(torch.isin(tensor.long().cpu(), torch.tensor(values, device="cpu")))
    found.facts = [allowed.sentence(name, values, found.rows)]
    if name not in scene.inputs and scene.calls:  # The model has not been given the labels.
        found.batch = scene.calls[0].args, {**scene.calls[0].kwargs, name: tensor}
    return found


def _refused(scene: Scene) -> tuple[IndexRange, list[int], Tensor | None] | None:
    """The range, the values outside it, and the tensor that the operation has found them in."""
    operands, variables = scene.operands, scene.frames[0].f_locals if scene.frames else {}
    indices = next(filter(holds_indices, operands.values()), None)
    if match := _TARGET.search(scene.text):
        scores, values = operands.get("input"), [int(match[1])]
        if scores is None:
            return None
        size = scores.shape[scores.ndim > 1]
        layer = next((name for name, width in widths_of(scene) if width == size), None)
        allowed = range_of_loss(layer, size)
        ignored = variables.get("ignore_index")
        values = (
            [x for x in _outside(indices, size) if x != ignored] if indices is not None else values
        )
        return allowed, values, indices
    if match := _INDEX.search(scene.text):
        size = int(match[2])
        advice = "Check where that index comes from."
        return (
            IndexRange(size, f"the dimension that it indexes, of size {size:,},", advice),
            [int(match[1])],
            None,
        )
    if (
        "Class values must" in scene.text
        and indices is not None
        and (classes := _classes_of_one_hot(scene))
    ):
        allowed = IndexRange(classes, f"one_hot, with {classes:,} classes,", FOR_LABELS)
        return allowed, _outside(indices, classes), indices
    if _TABLE.search(scene.text) and indices is not None and "weight" in operands:
        size = len(operands["weight"])
        is_own = isinstance(scene.frames[1].f_locals.get("self"), (nn.Embedding, nn.EmbeddingBag))
        allowed = range_of_table(scene.module or "", size)
        if not is_own or scene.module is None:
            allowed = IndexRange(size, f"the embedding, with {size:,} entries,", FOR_TOKENS)
        return allowed, _outside(indices, size), indices
    return None


def _outside(indices: Tensor, size: int) -> list[int]:
    return indices[(indices < 0) | (indices >= size)].unique().tolist()  # type: ignore[no-any-return]


def _classes_of_one_hot(scene: Scene) -> int | None:
    """Its message does not give their number, so that is read from the call."""
    frame = scene.frames[0]
    match = re.search(r"one_hot\(.*?,\s*(?:num_classes\s*=\s*)?([\w.]+)\s*\)", scene.text_at(frame))
    first, *attributes = (match[1] if match else "").split(".")
    value = int(first) if first.isdigit() else frame.f_locals.get(first, frame.f_globals.get(first))
    for name in attributes:
        value = getattr(value, "__dict__", {}).get(name)
    return value if type(value) is int else None


def widths_of(scene: Scene) -> list[tuple[str, int]]:
    """Each layer's number of outputs, from the last layer to the first."""
    return [
        (name, width)
        for module, name in reversed(scene.run.inventory.model_index.names.items())
        for key in ("out_features", "out_channels")
        if isinstance(width := vars(module).get(key), int)
    ]


def _source_of(
    scene: Scene, values: list[int], operand: Tensor | None, is_label: bool
) -> tuple[str, Tensor] | None:
    """The batch's own tensor with these values. The operand may have been shifted or flattened."""
    candidates = [
        (name, tensor)
        for name, tensor in (*scene.inputs.items(), *scene.variables())
        if holds_indices(tensor) and tensor.ndim
        if operand is None or operand.numel() // 2 <= tensor.numel() <= 2 * operand.numel() + 1
        if set(values[:8]) <= set(tensor.unique().tolist())
    ]
    if operand is None:  # A tensor that the line names is likelier than a whole data set.
        named = [tensor for tensor in scene.operands.values() if holds_indices(tensor)]
        sizes = {x.numel() for x in (*named, *scene.inputs.values())}
        candidates = [one for one in candidates if one[1].numel() in sizes]

    def doubt(candidate: tuple[str, Tensor]) -> tuple[bool, ...]:
        name, tensor = candidate
        is_equal = operand is not None and torch.equal(
            tensor.flatten().to(operand), operand.flatten()
        )
        is_misnamed = is_named_as_label(name) != is_label
        is_given = scene.module is not None and name in scene.inputs and not is_misnamed
        return not is_given, not is_equal, is_misnamed

    return min(candidates, key=doubt, default=None)


def is_named_as_label(name: str) -> bool:
    return bool(re.search(r"label|target|^yb?$|'y'|^y_", name, re.I))
