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
_PROBABILITY = re.compile(r"all elements of (input|target) should be between 0 and 1")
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
    if match := _PROBABILITY.search(scene.text):
        return _diagnose_probability(scene, match[1])
    if (refused := _refused(scene)) is None:
        return None
    allowed, operand = refused
    bad = (operand < 0) | (operand.long() >= allowed.size)
    if isinstance(ignored := scene.frames[0].f_locals.get("ignore_index"), int):
        bad &= operand != ignored
    if match := _INDEX.search(scene.text):  # Most indexing counts a negative index from the end.
        bad &= (operand >= 0) | (operand == int(match[1]))
    if not (values := operand[bad].unique().tolist()):
        return None
    is_label = allowed.advice is FOR_LABELS
    summary = f"{'a label' if is_label else 'an index'} is out of range {scene.where}"
    found = Diagnosis(OUT_OF_RANGE, summary, advice=allowed.advice)
    origin = _source_of(scene, operand, is_label)
    name, tensor = origin or ("An index that the step has computed", operand)
    if allowed.advice is FOR_POSITIONS or is_for_positions(name):
        found.advice = FOR_POSITIONS
        found.facts = [
            allowed.sentence(name, values, []),
            f"The sequences have {operand.shape[-1]:,} positions.",
        ]
        return found
    if tensor.ndim and bad.shape[:1] != tensor.shape[:1]:
        bad = torch.isin(tensor.long(), tensor.new_tensor(values, dtype=torch.int64))
    source = scene.run.inventory.row_source
    is_time_first = bad.ndim > 1 and name in scene.inputs and source and source.is_time_first
    rows = rows_with(bad.transpose(0, 1) if is_time_first else bad)
    found.rows = rows if origin and rows else None
    found.facts = [allowed.sentence(name, values, found.rows or [])]
    if origin and name not in scene.inputs and scene.calls:  # The model never saw the labels.
        found.batch = scene.calls[0].args, {**scene.calls[0].kwargs, name: tensor}
    return found


def _diagnose_probability(scene: Scene, role: str) -> Diagnosis | None:
    if (operand := scene.operands.get(role)) is None:
        return None
    bad = ~((operand >= 0) & (operand <= 1))
    rows = rows_with(bad)
    fact = (
        f"The {role} of binary_cross_entropy holds {operand[bad][0].item():.3g} in "
        f"row{'s' * bool(rows[1:])} {listing(rows, 8)}, but must lie between 0 and 1."
    )
    advice = (
        "Map the labels to 0 and 1." if role == "target" else "For logits, use BCEWithLogitsLoss."
    )
    return Diagnosis(OUT_OF_RANGE, f"a value is no probability {scene.where}", [fact], advice, rows)


def _refused(scene: Scene) -> tuple[IndexRange, Tensor] | None:
    """The range, and the tensor in which the operation has found a value outside it."""
    operands = scene.operands
    integers = sorted(filter(holds_indices, operands.values()), key=Tensor.numel)
    if match := _INDEX.search(scene.text):
        # A line may also name a whole data set, which holds the value too.
        integers = [one for one in integers if (one.long() == int(match[1])).any()]
    if not integers:
        return None
    if match:
        owner = f"the dimension that it indexes, of size {int(match[2]):,},"
        return IndexRange(int(match[2]), owner, "Check where that index comes from."), integers[0]
    if _TARGET.search(scene.text) and (scores := operands.get("input")) is not None:
        size = scores.shape[scores.ndim > 1]
        layer = next((name for name, width in widths_of(scene) if width == size), None)
        return range_of_loss(layer, size), integers[0]
    if "Class values must" in scene.text and (classes := _classes_of_one_hot(scene)):
        return IndexRange(classes, f"one_hot, with {classes:,} classes,", FOR_LABELS), integers[0]
    if _TABLE.search(scene.text) and "weight" in operands and "input" in operands:
        size, caller = len(operands["weight"]), scene.frames[1].f_locals.get("self")
        if scene.module is not None and isinstance(caller, (nn.Embedding, nn.EmbeddingBag)):
            return range_of_table(scene.module, size), operands["input"]
        return IndexRange(size, f"the embedding, with {size:,} entries,", FOR_TOKENS), operands[
            "input"
        ]
    return None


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


def _source_of(scene: Scene, operand: Tensor, is_label: bool) -> tuple[str, Tensor] | None:
    """The batch's own tensor. The operand may be a part of it, shifted, masked or flattened."""
    rows = {len(tensor) for tensor in scene.inputs.values() if tensor.ndim}
    values = operand[operand != -100].long()
    best: tuple[tuple[bool, ...], str, Tensor] | None = None
    for name, tensor in (*scene.inputs.items(), *scene.variables()):
        if not (holds_indices(tensor) and tensor.ndim and tensor.device == operand.device):
            continue
        is_equal = torch.equal(tensor.flatten().long(), operand.flatten().long())
        is_misnamed = is_named_as_label(name) != is_label
        is_given = scene.module is not None and name in scene.inputs and not is_misnamed
        may_be_whole = is_given or (is_label and len(tensor) in rows)
        if is_equal or (may_be_whole and torch.isin(values, tensor.long()).all()):
            doubts = not is_given, len(tensor) not in rows, not is_equal, is_misnamed
            best = (doubts, name, tensor) if best is None or doubts < best[0] else best
    return best and best[1:]


def is_named_as_label(name: str) -> bool:
    return bool(re.search(r"label|target|^yb?$|'y'|^y_", name, re.I))
