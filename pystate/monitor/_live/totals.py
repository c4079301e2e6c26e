"""Sums a few numbers over the ranks, in the one collective of an ordinary step.

The device fills the numbers in, so they need no sync of their own. All ranks get the same sums, so
they reach the same verdict on a spike without further communication.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import CPU
from pystate.kernels._norms import Norms
from pystate.kernels._unwrap import unobserved
from pystate.monitor._live.bounds import ORDINARY_GRADIENT
from pystate.monitor._live.clipping import PROBE_COUNT
from pystate.monitor._live.ranks import PollRequest, RankGroup

Shares = Tensor | float
"""For each gradient, 1 divided by the number of ranks that hold a replica of it."""


class Counts(NamedTuple):
    """A rank's flags, each 1 or 0, and its batch size in `rows`. Summed flags count ranks."""

    ranks: float = 1
    updating: float = 0
    sampling: float = 0
    reloaded: float = 0
    with_loss: float = 0
    with_digest: float = 0
    rows: float = 0


class Contribution(NamedTuple):
    """What a rank adds to the totals, besides its gradients."""

    counts: Counts
    loss: Tensor | float | None = None
    probe_tables: Sequence[Tensor] = ()
    """The norms of the clipping probes at the end of backward."""
    probes: Sequence[Tensor | None] = (None,) * PROBE_COUNT
    shares: Shares = 1.0
    digest: Tensor | None = None
    """A small whole number that stands for the weights that every rank has."""


class Totals(NamedTuple):
    """The sums over all ranks. The norms are as measured, so they include any loss scale."""

    request: PollRequest
    counts: Counts
    loss: float | None
    """The mean loss of the ranks that have one."""
    gradient_norm: float
    probes_before: list[float]
    """The norms of the clipping probes at the end of backward."""
    probes_after: list[float]
    """The norms of the clipping probes at the update."""
    do_digests_agree: bool = False
    """Whether all ranks have given the same digest."""


class OwnTotals:
    """The totals of a single rank. Nothing has to be sent, so the host computes the sums."""

    def __init__(self, own: Contribution, gradient_count: int) -> None:
        self._own = own
        self._gradient_count = gradient_count
        self._loss = own.loss
        self._probe_tables = own.probe_tables

    def queue(self, tables: Sequence[Tensor]) -> None:
        """Start the copies to the host. `tables` holds the norms that the step is about to read."""
        if awaited := [table.device for table in tables if not table.is_cpu]:
            self._probe_tables = [_to_host(table, awaited) for table in self._probe_tables]
            if isinstance(self._loss, Tensor):
                self._loss = _to_host(self._loss, awaited)

    def result(self, norms: Norms) -> Totals:
        """The totals. Call this after the sync. `norms` has the gradients, then the probes."""
        squares = norms.sum_squares
        count = self._gradient_count
        before = map(sum, zip(*(_squares_in(table) for table in self._probe_tables), strict=True))
        after = squares[count : count + PROBE_COUNT].tolist()
        return Totals(
            PollRequest.NONE,
            self._own.counts,
            None if self._loss is None else float(self._loss),
            math.sqrt(squares[:count].sum()),
            list(map(math.sqrt, before)) or [0.0] * PROBE_COUNT,
            list(map(math.sqrt, after)),
        )


class PolledTotals:
    """The totals of several ranks, summed in an all-reduce that is also the step's poll.

    `min_request` is what this rank requests even if its gradients are ordinary.
    """

    def __init__(
        self, own: Contribution, gradient_count: int, ranks: RankGroup, min_request: PollRequest
    ) -> None:
        self._own = own
        self._gradient_count = gradient_count
        self._ranks = ranks
        self._min_request = min_request

    def queue(self, tables: Sequence[Tensor]) -> None:
        """Queue the all-reduce. `tables` holds the norms of the gradients, then of the probes."""
        own = self._own
        count = self._gradient_count
        device = self._ranks.device
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            table = _merge_tables(tables, count + PROBE_COUNT, device)
            squares = table[:, 1]
            loss = own.loss if type(own.loss) is float else 0.0
            host_values = torch.tensor(
                [self._min_request.ballot, loss, 0, 0, *own.counts], dtype=table.dtype, device=CPU
            )
            parts = (
                _to_device(host_values, device),
                (squares[:count] * own.shares).sum(0, keepdim=True),
                _merge_tables(own.probe_tables, PROBE_COUNT, device)[:, 1],
                squares[count : count + PROBE_COUNT],
            )
            numbers = torch.cat(parts)
            if isinstance(own.loss, Tensor):
                numbers[1] = _to_device(own.loss, device)
            if own.digest is not None:
                numbers[2:4] = _to_device(torch.stack([own.digest, own.digest.square()]), device)
            self._reduce(numbers, table[:, 0], self._ranks)
            self._numbers = _to_host(numbers, [norms.device for norms in tables])

    def result(self, _: Norms) -> Totals:
        """The totals. Call this after the sync."""
        ballot, loss, digests, squared_digests, *numbers = self._numbers.tolist()
        counts = Counts(*numbers[: len(Counts._fields)])
        norm, *probes = map(math.sqrt, numbers[len(counts) :])
        mean = loss / counts.with_loss if counts.with_loss else None
        before, after = probes[:PROBE_COUNT], probes[PROBE_COUNT:]
        # The digests are all equal exactly if their variance is 0.
        agree = int(digests) ** 2 == int(counts.ranks) * int(squared_digests)
        agree &= counts.with_digest == counts.ranks
        return Totals(PollRequest.of_total(ballot), counts, mean, norm, before, after, agree)

    def _reduce(self, numbers: Tensor, largest: Tensor, ranks: RankGroup) -> None:
        """All-reduce `numbers`. A huge gradient or non-finite value makes the request SUSPICION."""
        is_usual = (largest[: self._gradient_count] <= ORDINARY_GRADIENT).all() & (
            largest < math.inf
        ).all()
        numbers[0] = numbers[0].where(is_usual, PollRequest.SUSPICION.ballot)
        if ranks.may_join:  # A rank that has joined waits in an all-reduce of a single float32.
            numbers[:1] = ranks.reduce(numbers[:1].float())
        else:
            ranks.reduce(numbers)


class NonFiniteFlag:
    """Tells all ranks whether any has a non-finite norm, without a sync of its own."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks

    def queue(self, tables: Sequence[Tensor]) -> None:
        """Queue the all-reduce. `tables` holds the norms that the step is about to read."""
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            largest = _merge_tables(tables, 0, self._ranks.device)[:, 0]
            count = self._ranks.reduce((~(largest < math.inf)).sum(0, keepdim=True))
            self._count = _to_host(count, [table.device for table in tables])

    @property
    def is_raised(self) -> bool:
        """Read this after the sync."""
        with unobserved():
            return bool(self._count.item())


def _merge_tables(tables: Sequence[Tensor], rows: int, device: torch.device) -> Tensor:
    """Add up the per-device tables of norms. A tensor's row is 0 except in its device's table."""
    if len(tables) == 1 and tables[0].device == device:
        return tables[0]
    dtype = torch.float32 if device.type == "mps" else torch.float64
    zeros = torch.zeros(len(tables[0]) if tables else rows, 2, dtype=dtype, device=device)
    return sum(
        (_to_device(table.to(dtype) if table.is_cpu else table, device) for table in tables), zeros
    )


def _squares_in(table: Tensor) -> list[float]:
    return [squares for _, squares in table.tolist()]


def _to_host(tensor: Tensor, awaited: list[torch.device]) -> Tensor:
    """Copy to the CPU, without blocking if the step will synchronize with that device anyway."""
    return tensor.to(CPU, non_blocking=tensor.is_cuda and tensor.device in awaited)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. A blocking copy to a GPU would wait for all the work queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")
