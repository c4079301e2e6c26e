"""Detects replicated weights that differ between ranks, by comparing their checksums."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pystate._common.distributed import local
from pystate._common.model_index import ModelIndex
from pystate._common.text import listing
from pystate.kernels._backend import checksums_of, start_checksums_of
from pystate.kernels._unwrap import has_storage, unobserved
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import REPLICAS_DIFFER, Alert
from pystate.monitor._live.notices import Notices
from pystate.monitor._live.ranks import RankGroup
from pystate.monitor._replay.result import describe_failure
from pystate.monitor._stacks.base import Shard
from pystate.monitor._stacks.layout import StackLayout

# The squares of 8,192 such digests still add up exactly in float64.
_DIGEST_MASK = (1 << 20) - 1
_NOT_REDUCED = (
    "Its gradients differ too, so they are not reduced. Call the wrapper and not its .module, and "
    "leave no_sync() for a step's last backward."
)
_LEARNING_RATES_DIFFER = (
    "The ranks' learning rates differ too. Step the scheduler on every rank, with the same metric."
)
_NEVER_AGREED = "Load or initialise the weights on every rank, or before the model is wrapped."
_UNEXPLAINED = (
    "Its gradients and the learning rates agree now. Look for code that steps, loads or writes "
    "weights on some ranks only. If there is none, suspect the device."
)


class Replicas:
    """Compares the ranks' copies of the weights, until it has reported a difference."""

    def __init__(self, model_index: ModelIndex, notices: Notices) -> None:
        self._model_index = model_index
        self._notices = notices
        self._agreed_at: int | None = None
        self._is_first_comparison = True
        self._has_reported = False
        self._rank_local_names: set[str] = set()

    def start_digest(self, layout: StackLayout) -> Tensor | None:
        """Queue a digest of the replicated weights, for the step's one all-reduce.

        It is None unless all ranks are to have the same weights, or if it fails.
        """
        assert layout.ranks is not None
        weights, shards = self._replicated_weights(layout, len(layout.ranks.members))
        if self._has_reported or any(shard and shard.out_of > 1 for shard in shards.values()):
            return None
        with suppress(Exception), unobserved():  # `compare` then tries again, and says what failed.
            tables = start_checksums_of(list(_with_storage(weights).values()))
            device = layout.ranks.device
            sums = [table.sum().to(device, non_blocking=device.type == "cuda") for table in tables]
            return sum(sums, torch.zeros((), dtype=torch.int64, device=device)) & _DIGEST_MASK
        return None

    def compare(
        self, step: int, rate: float | None, layout: StackLayout, ranks: RankGroup, agree: bool
    ) -> Iterator[Alert]:
        """Yield an alert if the replicas differ. All ranks must call this in the same step.

        `agree` says that the results of `start_digest` were equal, which leaves nothing to do.
        """
        if agree:
            self._agreed_at, self._is_first_comparison = step, False
        if agree or self._has_reported:
            return
        weights, shards = self._replicated_weights(layout, len(ranks.members))
        checksums = self._checksums(weights)
        digests = ranks.share(None if checksums is None else _digests(checksums, shards))
        if checksums is None or None in digests:
            return
        is_first_comparison = self._is_first_comparison
        self._is_first_comparison = False
        differing: dict[str, dict[int, Any]] = {}
        if _differences(ranks.members, digests):
            entries = {name: (shards[name] or Shard(), checksums[name]) for name in checksums}
            outside_stacks = [name for name in entries if shards[name] is None]
            gathered = ranks.share((entries, outside_stacks))
            differing = _differences(ranks.members, [rank_entries for rank_entries, _ in gathered])
            if is_first_comparison:
                # A weight that no stack manages counts as replicated only if it agrees at first.
                unmanaged = {name for _, names in gathered for name in names}
                self._rank_local_names = differing.keys() & unmanaged
                for name in self._rank_local_names:
                    del differing[name]
        if not differing:
            self._agreed_at = step
            return
        self._has_reported = True
        first = next(iter(differing))
        with unobserved():
            gradient = getattr(weights.get(first), "grad", None)
        rates_and_gradients = ranks.share((rate, self._checksums({first: gradient})))
        yield self._describe(step, list(differing), differing[first], ranks, rates_and_gradients)

    def _checksums(self, tensors: dict[str, Any]) -> dict[str, int] | None:
        """Return the checksum of each tensor that has memory, or None if that fails."""
        try:
            with unobserved():
                plain = _with_storage(tensors)
                return dict(zip(plain, checksums_of(list(plain.values())), strict=True))
        except Exception as error:  # The other ranks are waiting, and the run may be healthy.
            self._notices.report_blind_spot(
                f"A comparison of the replicas has failed: {describe_failure(error)}"
            )
            return None

    def _replicated_weights(
        self, layout: StackLayout, rank_count: int
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the weights that may have replicas, and this rank's shard of each, by name.

        The shard is None for a weight that no stack manages.
        """
        weights, shards = {}, {}
        for name, parameter in self._model_index.parameters().items():
            shard = layout.local_shards.get(id(parameter))
            if name not in self._rank_local_names and (shard is None or shard.out_of < rank_count):
                weights[name] = parameter
                shards[name] = shard
        return weights, shards

    def _describe(
        self,
        step: int,
        names: list[str],
        checksums: dict[int, Any],
        ranks: RankGroup,
        rates_and_gradients: list[Any],
    ) -> Alert:
        """Build the alert. `checksums` holds each rank's checksum of the first of `names`."""
        (commonest, count), (_, runner_up), *_ = Counter(checksums.values()).most_common()
        odd_ranks = [rank for rank, checksum in checksums.items() if checksum != commonest]
        others = f"the other {count}"
        if count == runner_up:
            others = f"rank {min(checksums)}, with no majority"
        where = f"on rank {listing(odd_ranks, 8)} from that of {others}"
        rates, gradients = set(), []
        for rank, (rate, gradient_checksum) in zip(ranks.members, rates_and_gradients, strict=True):
            if rank in checksums:
                rates.add(rate)
                gradients.append(gradient_checksum)
        when = f"They last agreed in step {self._agreed_at}."
        if self._agreed_at is None:
            when = "They have never been seen to agree."
            cause = _NEVER_AGREED
        elif None in gradients:
            cause = "Its gradients could not be compared, so the cause is unknown."
        elif any(gradient != gradients[0] for gradient in gradients):
            cause = _NOT_REDUCED
        elif len(rates) > 1:
            cause = _LEARNING_RATES_DIFFER
        else:
            cause = _UNEXPLAINED
        message = f"The value of {words.subject(names)} differs {where}. {when} {cause}"
        return Alert(REPLICAS_DIFFER, step, names, message, rank=odd_ranks[0])


def _with_storage(tensors: dict[str, Any]) -> dict[str, Tensor]:
    parts = {name: local(value) for name, value in tensors.items() if value is not None}
    return {name: part for name, part in parts.items() if has_storage(part)}


def _digests(checksums: dict[str, int], shards: dict[str, Any]) -> dict[Shard, tuple[Shard, int]]:
    """Condense the checksums to one number for each shard, in the form `_differences` takes."""
    by_shard = defaultdict(list)
    for name, checksum in checksums.items():
        by_shard[shards[name] or Shard()].append(checksum)
    return {
        shard: (shard, zlib.crc32(repr(shard_checksums).encode()))
        for shard, shard_checksums in by_shard.items()
    }


def _differences(members: tuple[int, ...], gathered: list[Any]) -> dict[Any, dict[int, Any]]:
    """Return `{key: {rank: value}}` for the keys on which ranks with the same shard disagree.

    `gathered` holds one `{key: (shard, value)}` for each rank in `members`.
    """
    values: dict[Any, dict[int, Any]] = defaultdict(dict)
    for rank, entries in zip(members, gathered, strict=True):
        for key, (shard, value) in entries.items():
            values[key, shard][rank] = value
    return {key: by_rank for (key, _), by_rank in values.items() if len(set(by_rank.values())) > 1}
