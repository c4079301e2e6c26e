"""Looks for a value out of range in a batch, when no operation is known to have refused it.

A tensor's use is told from its name and its shape, and from the values that have done no harm.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pystate._common.text import module_label
from pystate.monitor._crashes.indices import (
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
from pystate.monitor._crashes.scene import Scene, named_tensors

_NO_INDICES = re.compile(r"mask|len|weight|offset|idx|index|indices|perm|^ids?$", re.I)
_PLAIN_WORDS = {"input", "label", "target", "ids", "idx", "batch"}


class HostTensor(NamedTuple):
    name: str
    tensor: Tensor
    harmless: Collection[int] = ()
    """Values that it has held in earlier batches."""

    @property
    def key(self) -> str:
        return str(re.findall(r"\w+", self.name)[-1])


class BadValue(NamedTuple):
    source: HostTensor
    fact: str
    rows: list[int]
    advice: str


def bad_values(scene: Scene, tensors: list[HostTensor]) -> Iterator[BadValue]:
    modules = scene.run.inventory.model_index.names
    tables = {
        name: x for x, name in modules.items() if isinstance(x, (nn.Embedding, nn.EmbeddingBag))
    }
    inputs = {
        re.findall(r"\w+", name)[-1]: tensor.shape
        for name, tensor in named_tensors(scene.calls[-1:]).items()
        if tensor.dtype in (torch.int64, torch.int32) and not is_named_as_label(name)
    }
    candidates = [one for one in tensors if holds_indices(one.tensor) and one.tensor.ndim]
    for one in candidates:
        key, values = one.key, one.tensor.long()
        alike = (name for name, shape in inputs.items() if _is_alike(shape, values.shape))
        parameter = key if key in inputs else next(alike, None)
        excused = set(one.harmless)
        if is_named_as_label(key) or (key.isdigit() and parameter is None):
            excused |= _ignored_labels(scene)
            allowed = _range_of_labels(scene, one)
        elif parameter is not None and (key == parameter or not _NO_INDICES.search(key)):
            del inputs[parameter]
            sizes = {name: table.num_embeddings for name, table in tables.items()}
            names = _named_like(f"{key} {parameter}", sizes) or list(sizes)
            if "mask" in parameter or not names:
                continue
            allowed = range_of_table(name := max(names, key=sizes.__getitem__), sizes[name])
            yield from _too_long(one, tables, tables[name].padding_idx)
        else:
            continue
        if allowed is None:
            continue
        bad = (values < 0) | (values >= allowed.size)
        # A loader may hand over the samples' numbers too.
        if key.isdigit() and parameter is None and candidates[1:] and 2 * bad.sum() > bad.numel():
            continue
        bad &= ~torch.isin(values, values.new_tensor(list(excused)))
        if rows := rows_with(bad):
            fact = allowed.sentence(one.name, values[bad].unique().tolist(), rows)
            yield BadValue(one, fact, rows, allowed.advice)


def _is_alike(given: torch.Size, held: torch.Size) -> bool:
    """A language model may be given all but the last token."""
    return given[1:] == held[1:] or (len(given) == len(held) == 2 and held[1] == given[1] + 1)


def _named_like(words: str, names: Collection[str]) -> list[str]:
    stems = {word.removesuffix("s") for word in re.split(r"[\s_]+", words)} - _PLAIN_WORDS
    scores = {name: sum(len(stem) > 2 and stem in name for stem in stems) for name in names}
    return [name for name, score in scores.items() if score == max(scores.values()) > 0]


def _too_long(
    one: HostTensor, tables: Mapping[str, Any], padding: int | None
) -> Iterator[BadValue]:
    """A table with a padding index, as RoBERTa's, begins its positions after that."""
    for name, table in tables.items() if one.tensor.ndim == 2 else ():
        if not is_for_positions(name) or "token_type" in one.key:
            continue
        lengths, first = one.tensor.new_full([len(one.tensor)], one.tensor.shape[1]), 0
        if (own_padding := table.padding_idx) is not None and padding is not None:
            lengths, first = (one.tensor != padding).sum(1), own_padding + 1
        if lengths.max() > (size := table.num_embeddings - first):
            limit = f"{module_label(name)} takes only {size:,}"
            fact = f"{one.name} has {int(lengths.max()):,} positions, but {limit}."
            yield BadValue(one, fact, rows_with(lengths > size) if first else [], FOR_POSITIONS)


def _range_of_labels(scene: Scene, labels: HostTensor) -> IndexRange | None:
    """Of several heads, the one that is named like the labels, or that has fitted them so far."""
    shapes = [shape for shape in scene.run.forms.output_shapes if len(shape) > 1]
    widths = dict(widths_of(scene))
    heads: dict[str | None, int] = {}
    for shape in shapes:
        fitting = (name for name, width in widths.items() if width in (shape[1], shape[-1]))
        name = next(fitting, None)
        heads[name] = shape[-1] if name is None else widths[name]
    heads = heads or dict(list(widths.items())[:1])
    if named := _named_like(labels.key, widths) if widths else []:
        heads = {name: widths[name] for name in named[:1]}
    widest = max(heads.values(), default=0)
    highest = max((value for value in labels.harmless if value < widest), default=widest - 1)
    name = min((x for x in heads if heads[x] > highest), key=heads.__getitem__, default=None)
    return range_of_loss(name, heads[name]) if heads.get(name, 0) > 1 else None


def _ignored_labels(scene: Scene) -> set[int]:
    variables = (value for frame in scene.frames for value in frame.f_locals.values())
    modules = [
        *scene.run.inventory.model_index.names,
        *filter(nn.Module.__instancecheck__, variables),
    ]
    written = re.findall(r"ignore_index\s*=\s*(-?\d+)", scene.source_text)
    return {-100, *map(int, written), *(vars(x).get("ignore_index") or -100 for x in modules)}
