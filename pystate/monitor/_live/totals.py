"""The few numbers that are added up over the ranks, in an ordinary step's one collective.

The device fills them in, so it needs no wait of its own. All ranks get the same sums, and so they
reach the same verdict on a spike without another word.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import CPU
from pystate.kernels._norms import Norms
from pystate.monitor._live.bounds import ORDINARY_GRADIENT
from pystate.monitor._live.clipping import PROBE_COUNT
from pystate.monitor._live.ranks import PollRequest, RankGroup

Shares = Tensor | float
"""For each gradient, 1 over the number of ranks that hold the same."""


class Counts(NamedTuple):
    """A rank's own are 1 or 0, but for the rows. Their sums count the ranks."""

    ranks: float = 1
    updating: float = 0
    sampling: float = 0
    reloaded: float = 0
    with_loss: float = 0
    rows: float = 0


class Contribution(NamedTuple):
    """What a rank brings besides its gradients."""

    counts: Counts
    loss: Tensor | float | None = None
    probe_tables: Sequence[Tensor] = ()
    """From the end of backward."""
    probes: Sequence[Tensor | None] = (None,) * PROBE_COUNT
    shares: Shares = 1.0


class Totals(NamedTuple):
    request: PollRequest
    counts: Counts
    loss: float | None
    """The mean of the ranks."""
    gradient_norm: float
    probes_before: list[float]
    probes_after: list[float]
    """The norms are as they were measured, with any loss scale in them."""


class OwnTotals:
    """For a rank that is alone. It has nothing to send, so the host does the sums."""

    def __init__(self, own: Contribution, gradient_count: int) -> None:
        self._own, self._count = own, gradient_count
        self._loss, self._probe_tables = own.loss, own.probe_tables

    def queue(self, tables: Sequence[Tensor]) -> None:
        """The step is about to wait for these tables of norms: the gradients, then the probes."""
        if awaited := [one.device for one in tables if not one.is_cpu]:
            self._probe_tables = [_fetched(one, awaited) for one in self._probe_tables]
            if isinstance(self._loss, Tensor):
                self._loss = _fetched(self._loss, awaited)

    def result(self, norms: Norms) -> Totals:
        """Call it after the wait."""
        squares, count = norms.sum_squares, self._count
        before = map(sum, zip(*(_squares_in(one) for one in self._probe_tables), strict=True))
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
    """`least` is the concern that this rank has whatever its gradients hold."""

    def __init__(
        self, own: Contribution, gradient_count: int, ranks: RankGroup, least: PollRequest
    ) -> None:
        self._own, self._count, self._ranks, self._least = own, gradient_count, ranks, least

    def queue(self, tables: Sequence[Tensor]) -> None:
        own, count, device = self._own, self._count, self._ranks.device
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
            table = _merged(tables, count + PROBE_COUNT, device)
            squares, loss = table[:, 1], own.loss if type(own.loss) is float else 0.0
            known = torch.tensor(
                [self._least.ballot, loss, *own.counts], dtype=table.dtype, device=CPU
            )
            parts = (
                _moved(known, device),
                (squares[:count] * own.shares).sum(0, keepdim=True),
                _merged(own.probe_tables, PROBE_COUNT, device)[:, 1],
                squares[count : count + PROBE_COUNT],
            )
            numbers = torch.cat(parts)
            if isinstance(own.loss, Tensor):
                numbers[1] = _moved(own.loss, device)
            self._reduce(numbers, table[:, 0], self._ranks)
            self._numbers = _fetched(numbers, [one.device for one in tables])

    def result(self, _: Norms) -> Totals:
        ballot, loss, *numbers = self._numbers.tolist()
        counts = Counts(*numbers[: len(Counts._fields)])
        norm, *probes = map(math.sqrt, numbers[len(counts) :])
        mean = loss / counts.with_loss if counts.with_loss else None
        before, after = probes[:PROBE_COUNT], probes[PROBE_COUNT:]
        return Totals(PollRequest.of_total(ballot), counts, mean, norm, before, after)

    def _reduce(self, numbers: Tensor, largest: Tensor, ranks: RankGroup) -> None:
        is_usual = (largest[: self._count] <= ORDINARY_GRADIENT).all() & (largest < math.inf).all()
        numbers[0] = numbers[0].where(is_usual, PollRequest.SUSPICION.ballot)
        if ranks.may_join:  # One that has joined waits in an all-reduce of a single float32.
            numbers[:1] = ranks.reduce(numbers[:1].float())
        else:
            ranks.reduce(numbers)


def _merged(tables: Sequence[Tensor], rows: int, device: torch.device) -> Tensor:
    """A tensor's row is 0 in all the tables but that of its device."""
    if len(tables) == 1 and tables[0].device == device:
        return tables[0]
    dtype = torch.float32 if device.type == "mps" else torch.float64
    zeros = torch.zeros(len(tables[0]) if tables else rows, 2, dtype=dtype, device=device)
    return sum((_moved(one.to(dtype) if one.is_cpu else one, device) for one in tables), zeros)


def _squares_in(table: Tensor) -> list[float]:
    return [squares for _, squares in table.tolist()]


def _fetched(tensor: Tensor, awaited: list[torch.device]) -> Tensor:
    """The copy from a device that the step will wait for needs no wait of its own."""
    return tensor.to(CPU, non_blocking=tensor.is_cuda and tensor.device in awaited)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A blocking copy to a GPU would wait for all that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")
