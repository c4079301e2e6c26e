"""Compares the ranks' copies of each weight, by their checksums."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate._common.text import listing
from pystate.kernels._backend import checksums_of
from pystate.kernels._unwrap import has_memory, unobserved
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import REPLICAS_DIFFER, Alert
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._stacks.base import Shard
from pystate.monitor._stacks.layout import StackLayout

_NOT_REDUCED = (
    "Its gradients differ too, so they are not reduced. Call the wrapper and not its .module, and "
    "leave no_sync() for a step's last backward."
)
_OTHER_RATES = "The ranks' rates differ too. Step the schedule on every rank, with the same metric."
_FROM_THE_START = "Load or initialise the weights on every rank, or before the model is wrapped."
_UNEXPLAINED = (
    "Its gradients and the rates agree now. Look for code that steps, loads or writes weights on "
    "some ranks only. If there is none, suspect the device."
)


class Replicas:
    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._agreed_at: int | None = None
        self._is_first = True
        self._has_reported = False
        self._own_to_each_rank: set[str] = set()

    def compare(
        self, step: int, rate: float | None, layout: StackLayout, ranks: RankGroup
    ) -> Iterator[Alert]:
        """All ranks call it, in the same step. As a rule they exchange only a digest."""
        if self._has_reported:
            return
        weights, pieces = self._replicated(layout, len(ranks.members))
        checksums = _checksums(weights)
        by_piece = defaultdict(list)
        for name, checksum in checksums.items():
            by_piece[pieces[name] or Shard()].append(checksum)
        digests = {piece: zlib.crc32(repr(own).encode()) for piece, own in by_piece.items()}
        is_first, self._is_first = self._is_first, False
        differing: dict[str, dict[int, Any]] = {}
        if _differences(ranks.members, ranks.share({x: (x, own) for x, own in digests.items()})):
            entries = {name: (pieces[name] or Shard(), own) for name, own in checksums.items()}
            shared = ranks.share((entries, [name for name in entries if pieces[name] is None]))
            differing = _differences(ranks.members, [one for one, _ in shared])
            if is_first:  # Without a stack's word, only what has agreed once counts as a replica.
                self._own_to_each_rank = differing.keys() & {x for _, own in shared for x in own}
                differing = {n: x for n, x in differing.items() if n not in self._own_to_each_rank}
        if not differing:
            self._agreed_at = step
            return
        self._has_reported, first = True, next(iter(differing))
        with unobserved():
            gradient = getattr(weights.get(first), "grad", None)
        facts = ranks.share((rate, _checksums({first: gradient}).get(first)))
        yield self._describe(step, list(differing), differing[first], ranks, facts)

    def _replicated(
        self, layout: StackLayout, size: int
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        weights, pieces = {}, {}
        for name, parameter in self._model_index.parameters().items():
            piece = layout.pieces.get(id(parameter))
            if name not in self._own_to_each_rank and (piece is None or piece.out_of < size):
                weights[name], pieces[name] = parameter, piece
        return weights, pieces

    def _describe(
        self,
        step: int,
        names: list[str],
        checksums: dict[int, Any],
        ranks: RankGroup,
        facts: list[Any],
    ) -> Alert:
        (commonest, count), (_, runner_up), *_ = Counter(checksums.values()).most_common()
        odd = [rank for rank, checksum in checksums.items() if checksum != commonest]
        who = f"on rank {listing(odd, 8)} from that of the other {count}"
        if count == runner_up:
            who = f"on rank {listing(odd, 8)} from that of rank {min(checksums)}, with no majority"
        own = [x for rank, x in zip(ranks.members, facts, strict=True) if rank in checksums]
        rates, gradients = map(set, zip(*own, strict=True))
        when = f"They last agreed in step {self._agreed_at}."
        if self._agreed_at is None:
            when, cause = "They have never been seen to agree.", _FROM_THE_START
        else:
            cause = _OTHER_RATES if len(rates) > 1 else _UNEXPLAINED
            cause = _NOT_REDUCED if len(gradients) > 1 else cause
        message = f"The value of {words.subject(names)} differs {who}. {when} {cause}"
        return Alert(REPLICAS_DIFFER, step, names, message, rank=odd[0])


def _checksums(tensors: dict[str, Any]) -> dict[str, int]:
    with unobserved():
        values = {name: local(one) for name, one in tensors.items() if one is not None}
        plain = {name: one for name, one in values.items() if has_memory(one)}
        return dict(zip(plain, checksums_of(list(plain.values())), strict=True))


def _differences(members: tuple[int, ...], shared: list[Any]) -> dict[Any, dict[int, Any]]:
    """Each rank has given a piece and a value by key. Returns those that differ, by rank."""
    holders: dict[Any, dict[int, Any]] = defaultdict(dict)
    for rank, entries in zip(members, shared, strict=True):
        for key, (piece, value) in entries.items():
            holders[key, piece][rank] = value
    return {key: own for (key, _), own in holders.items() if len(set(own.values())) > 1}
