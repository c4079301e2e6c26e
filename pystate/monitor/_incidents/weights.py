"""An incident's weights: those that it holds, and a fingerprint of those that it does not."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pystate._common.archive import read_archive, verify, write_archive
from pystate._common.frozen import digest_of, fingerprint, link_files
from pystate._common.model_index import ModelIndex
from pystate._common.subclasses import plain_parts
from pystate._common.text import listing
from pystate.kernels._unwrap import has_memory
from pystate.monitor._incidents.index import read_index
from pystate.monitor._stacks.base import FullWeight
from pystate.monitor._stacks.layout import StackLayout

_FROZEN_FILES = "frozen.json", "frozen.safetensors"


@dataclass
class Weights:
    """By their names without any wrapper's. A quantised weight is held as its parts."""

    trainable_names: list[str]
    trainable: dict[str, Tensor] = field(default_factory=dict)
    frozen: dict[str, Tensor] = field(default_factory=dict)
    left_out: dict[str, Tensor | None] = field(default_factory=dict)
    """None stands for one that is sharded."""
    note: str | None = None


def choose_weights(
    model_index: ModelIndex, layout: StackLayout, max_bytes: float, may_gather: bool
) -> Weights:
    """With `may_gather` and a sharded model, every rank has to call it."""
    own, sharded = model_index.parameters(), layout.full_weights(model_index)
    offers = {name: _as_it_is(one) for name, one in own.items()} | sharded
    weights = {model_index.plain_name(name): one for name, one in offers.items() if one is not None}
    trainable = {name: one for name, one in weights.items() if one.is_trainable}
    chosen, note = weights, None
    if sharded and not may_gather:
        chosen, note = {}, "The weights are sharded, so not saved."
    elif _bytes_of(weights) > max_bytes:
        chosen = trainable if _bytes_of(trainable) <= max_bytes else {}
        what = "only the trainable ones were" if chosen else "not"
        note = f"The weights are over max_weight_bytes, so {what} saved."
    result = Weights(list(trainable), note=note)
    whole = {model_index.plain_name(name) for name in own if name not in sharded}
    for name, one in weights.items():
        if name in chosen:
            table = result.trainable if one.is_trainable else result.frozen
            table |= plain_parts(name, one.fetch())
        else:
            result.left_out |= plain_parts(name, one.fetch()) if name in whole else {name: None}
    return result


def write_weights(weights: Weights, folder: Path) -> tuple[dict[str, int], str | None]:
    """Returns the files' checksums, and a digest by which later incidents know the frozen ones."""
    facts = {"trainable": weights.trainable_names, "fingerprints": _fingerprints(weights.left_out)}
    checksums, digest = write_archive(folder, "parameters", facts), None
    if weights.trainable:
        checksums |= write_archive(folder, "weights", weights.trainable, keeps_sparse=True)
    if weights.frozen:
        fingerprints = _fingerprints(weights.frozen)
        if all(fingerprints.values()):
            digest = digest_of(fingerprints)
        linked = digest and _link_frozen(digest, folder)
        checksums |= linked or write_archive(folder, "frozen", weights.frozen, keeps_sparse=True)
    return checksums, digest


@contextmanager
def with_saved_weights(
    model_index: ModelIndex, folder: Path, checksums: Mapping[str, int]
) -> Iterator[str | None]:
    """Load them for good. Inside, the same ones are trainable as then.

    Yields a sentence if the model's weights are not known to be those of the incident.
    """
    own = {model_index.plain_name(name): one for name, one in model_index.parameters().items()}
    saved: dict[str, Tensor] = {}
    facts: dict[str, Any] = {"trainable": None, "fingerprints": None}  # Format 1 has neither.
    for name in ("weights", "frozen"):
        saved |= read_archive(folder, name, checksums) if f"{name}.json" in checksums else {}
    if "parameters.json" in checksums:
        facts = read_archive(folder, "parameters", checksums)
    fingerprints = facts["fingerprints"]
    is_whole = not fingerprints if fingerprints is not None else bool(saved)
    parts = {n: x for name, one in own.items() for n, x in plain_parts(name, one).items()}
    _load({name: one for name, one in parts.items() if is_whole or name in saved}, saved)

    doubt = None
    if not is_whole:
        doubt = _compare({n: x for n, x in parts.items() if n not in saved}, fingerprints)
    flags = {one: one.requires_grad for one in own.values()}
    try:
        if facts["trainable"] is not None:
            trainable = set(facts["trainable"])
            for name, one in own.items():
                one.requires_grad_(name in trainable and (one.is_floating_point() or flags[one]))
        yield doubt
    finally:
        for one, flag in flags.items():
            one.requires_grad_(flag)


def _load(own: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    for name in {**own, **saved}:
        ours, theirs = (
            f"{one[name].dtype} {list(one[name].shape)}" if name in one else "absent"
            for one in (own, saved)
        )
        if ours != theirs:
            raise ValueError(f"{name} is {ours} in this model, but {theirs} in the incident's.")
    with torch.no_grad():
        for name, parameter in own.items():
            parameter.copy_(saved[name])


def _compare(own: dict[str, Tensor], theirs: dict[str, str | None] | None) -> str | None:
    used = "They were not saved, so the model's own were used."
    unknown = f"These may be other weights than the incident's. {used}"
    if theirs is None:
        return unknown
    ours = _fingerprints(own)
    pairs = {name: {ours.get(name, "absent"), theirs.get(name, "absent")} for name in theirs | ours}
    if differing := [name for name, pair in pairs.items() if len(pair - {None}) == 2]:
        return f"These are other weights than the incident's, in {listing(differing, 2)}. {used}"
    return unknown if any(None in pair for pair in pairs.values()) else None


def _fingerprints(weights: Mapping[str, Any]) -> dict[str, str | None]:
    """It is None for a weight whose bytes cannot be read, such as a shard."""
    return {name: fingerprint(one) if has_memory(one) else None for name, one in weights.items()}


def _link_frozen(digest: str, folder: Path) -> dict[str, int] | None:
    """Share the files of an incident beside this one."""
    for other in sorted(folder.parent.glob("*-rank-*"), reverse=True):
        with suppress(OSError, ValueError, KeyError):
            if (index := read_index(other)).get("frozen_digest") == digest:
                checksums = {name: index["checksums"][name] for name in _FROZEN_FILES}
                verify(other, checksums)
                if link_files(other, folder, checksums):
                    return checksums
    return None


def _bytes_of(weights: dict[str, FullWeight]) -> int:
    return sum(one.nbytes for one in weights.values())


def _as_it_is(weight: Tensor) -> FullWeight | None:
    nbytes = sum(one.numel() * one.element_size() for one in plain_parts("", weight).values())
    return FullWeight(nbytes, weight.requires_grad, lambda: weight)
