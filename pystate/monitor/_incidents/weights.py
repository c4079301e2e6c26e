"""Saves and loads an incident's weights. A weight that is not saved leaves a fingerprint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from pystate._common.archive import read_archive, verify, write_archive
from pystate._common.frozen import digest_of, fingerprint, link_files
from pystate._common.lines import warn_user
from pystate._common.model_index import ModelIndex
from pystate._common.subclasses import plain_parts
from pystate._common.text import listing
from pystate.kernels._unwrap import has_storage
from pystate.monitor._incidents.index import read_index
from pystate.monitor._stacks.base import FullWeight
from pystate.monitor._stacks.layout import StackLayout

_FROZEN_FILES = "frozen.json", "frozen.safetensors"


@dataclass
class Weights:
    """The weights of an incident, by their names without wrapper prefixes.

    A quantised weight is held as the plain tensors that it consists of.
    """

    trainable_names: list[str]
    trainable: dict[str, Tensor] = field(default_factory=dict)
    frozen: dict[str, Tensor] = field(default_factory=dict)
    left_out: dict[str, Tensor | None] = field(default_factory=dict)
    """The weights that only get a fingerprint. A sharded weight has None here, and gets none."""
    note: str | None = None


def choose_weights(
    model_index: ModelIndex, layout: StackLayout, max_bytes: float, may_gather: bool
) -> Weights:
    """Choose what fits `max_bytes`: all weights, the trainable ones, or none.

    With `may_gather` and a sharded model, every rank must call this.
    """
    parameters = model_index.parameters()
    sharded = layout.full_weights(model_index)
    available = {name: _as_full_weight(weight) for name, weight in parameters.items()} | sharded
    weights = {
        model_index.plain_name(name): weight
        for name, weight in available.items()
        if weight is not None
    }
    trainable = {name: weight for name, weight in weights.items() if weight.is_trainable}
    chosen = weights
    note = None
    if sharded and not may_gather:
        chosen = {}
        note = "The weights are sharded, so not saved."
    elif _bytes_of(weights) > max_bytes:
        chosen = trainable if _bytes_of(trainable) <= max_bytes else {}
        what = "only the trainable ones were" if chosen else "not"
        note = f"The weights are over max_weight_bytes, so {what} saved."
    result = Weights(list(trainable), note=note)
    unsharded = {model_index.plain_name(name) for name in parameters if name not in sharded}
    for name, weight in weights.items():
        if name in chosen:
            table = result.trainable if weight.is_trainable else result.frozen
            table |= plain_parts(name, weight.fetch())
        elif name in unsharded:
            result.left_out |= plain_parts(name, weight.fetch())
        else:
            result.left_out[name] = None
    return result


def write_weights(weights: Weights, folder: Path) -> tuple[dict[str, int], str | None]:
    """Write the weights. Return the files' checksums, and a digest of the frozen weights.

    A later incident with the same digest links to the frozen files instead of writing them again.
    """
    facts = {"trainable": weights.trainable_names, "fingerprints": _fingerprints(weights.left_out)}
    checksums = write_archive(folder, "parameters", facts)
    digest = None
    if weights.trainable:
        checksums |= write_archive(folder, "weights", weights.trainable)
    if weights.frozen:
        fingerprints = _fingerprints(weights.frozen)
        if all(fingerprints.values()):
            digest = digest_of(fingerprints)
        linked = digest and _link_frozen(digest, folder)
        checksums |= linked or write_archive(folder, "frozen", weights.frozen)
    return checksums, digest


class _Loading(NamedTuple):
    """The model's tensors, each with the saved values for it."""

    pairs: list[tuple[Tensor, Tensor]]
    trainable: list[str] | None
    mismatch: str | None
    """A warning for the report, if the other weights are not known to be the incident's."""


@contextmanager
def with_saved_weights(
    model_index: ModelIndex, folder: Path, checksums: Mapping[str, int]
) -> Iterator[str | None]:
    """A block in which the model has the saved weights, and the original run's `requires_grad`.

    The block gets `_Loading.mismatch`. The model's own values wait on the host meanwhile.
    """
    loading = _read_weights(model_index, folder, checksums)
    weights = _weights_by_name(model_index)
    flags = {weight: weight.requires_grad for weight in weights.values()}
    own = [(part, part.detach().to("cpu", copy=True)) for part, _ in loading.pairs]
    try:
        _copy(loading.pairs)
        if loading.trainable is not None:
            trainable = set(loading.trainable)
            for name, weight in weights.items():
                can_train = weight.is_floating_point() or flags[weight]
                weight.requires_grad_(name in trainable and can_train)
        yield loading.mismatch
    finally:
        _copy(own)
        for weight, flag in flags.items():
            weight.requires_grad_(flag)


def load_weights(model_index: ModelIndex, folder: Path, checksums: Mapping[str, int]) -> None:
    loading = _read_weights(model_index, folder, checksums)
    if not loading.pairs:
        raise ValueError(
            f"{folder} holds no weights. They are not saved for a fault in the optimizer, beyond "
            "max_weight_bytes, or if one rank saves a sharded model's step alone."
        )
    _copy(loading.pairs)
    if loading.mismatch is not None:
        warn_user(loading.mismatch)


def _weights_by_name(model_index: ModelIndex) -> dict[str, Any]:
    return {model_index.plain_name(name): one for name, one in model_index.parameters().items()}


def _read_weights(model_index: ModelIndex, folder: Path, checksums: Mapping[str, int]) -> _Loading:
    """Read the saved weights, and check that their names, dtypes and shapes match the model's."""
    saved: dict[str, Tensor] = {}
    facts: dict[str, Any] = {"trainable": None, "fingerprints": None}  # Format 1 has neither.
    for name in ("weights", "frozen"):
        if f"{name}.json" in checksums:
            saved |= read_archive(folder, name, checksums)
    if "parameters.json" in checksums:
        facts = read_archive(folder, "parameters", checksums)
    fingerprints = facts["fingerprints"]
    has_all_weights = not fingerprints if fingerprints is not None else bool(saved)
    parts: dict[str, Tensor] = {}
    for name, weight in _weights_by_name(model_index).items():
        parts |= plain_parts(name, weight)
    for name in {**parts, **saved} if has_all_weights else saved:
        ours, theirs = (
            f"{table[name].dtype} {list(table[name].shape)}" if name in table else "absent"
            for table in (parts, saved)
        )
        if ours != theirs:
            raise ValueError(f"{name} is {ours} in this model, but {theirs} in the incident's.")
    unsaved = {name: part for name, part in parts.items() if name not in saved}
    mismatch = None if has_all_weights else _describe_mismatch(unsaved, fingerprints)
    return _Loading([(parts[name], saved[name]) for name in saved], facts["trainable"], mismatch)


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for part, values in pairs:
        part.data.copy_(values)  # A graph that the user holds stays valid.


def _describe_mismatch(
    unsaved: dict[str, Tensor], theirs: dict[str, str | None] | None
) -> str | None:
    """Compare the unsaved weights with the incident's fingerprints. Return None if all match."""
    used = "They were not saved, so the model's own were used."
    unknown = f"These may be other weights than the incident's. {used}"
    if theirs is None:
        return unknown
    ours = _fingerprints(unsaved)
    pairs = {name: {ours.get(name, "absent"), theirs.get(name, "absent")} for name in theirs | ours}
    if differing := [name for name, pair in pairs.items() if len(pair - {None}) == 2]:
        return f"These are other weights than the incident's, in {listing(differing, 2)}. {used}"
    return unknown if any(None in pair for pair in pairs.values()) else None


def _fingerprints(weights: Mapping[str, Any]) -> dict[str, str | None]:
    """Fingerprint each weight. One whose bytes cannot be read, such as a shard, gets None."""
    return {
        name: fingerprint(weight) if has_storage(weight) else None
        for name, weight in weights.items()
    }


def _link_frozen(digest: str, folder: Path) -> dict[str, int] | None:
    """Hard-link the frozen weights of a sibling incident with this digest, if there is one."""
    for other in sorted(folder.parent.glob("*-rank-*"), reverse=True):
        with suppress(OSError, ValueError, KeyError):
            if (index := read_index(other)).get("frozen_digest") == digest:
                checksums = {name: index["checksums"][name] for name in _FROZEN_FILES}
                verify(other, checksums)
                if link_files(other, folder, checksums):
                    return checksums
    return None


def _bytes_of(weights: dict[str, FullWeight]) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _as_full_weight(weight: Tensor) -> FullWeight | None:
    nbytes = sum(part.numel() * part.element_size() for part in plain_parts("", weight).values())
    return FullWeight(nbytes, weight.requires_grad, lambda: weight)
