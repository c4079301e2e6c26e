"""What rides along with a step's one wait: values that lie on a GPU, and the sums of the ranks.

The device fills a rank's numbers in, so a poll needs no wait of its own. All ranks get the same
sums, so they reach the same verdict on a spike without further communication.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.distributed import CPU, own_rank
from pystate.kernels._backend import start_norms_of
from pystate.kernels._norms import finish_norms
from pystate.monitor._records.measures import Request
from pystate.monitor._stacks.meeting import ballot_of, request_of
from pystate.monitor._stacks.optimizers import WatchedOptimizer
from pystate.monitor._step.clipping import PROBE_COUNT
from pystate.monitor._step.losses import Loss, LossSource, judged, moved
from pystate.monitor._step.run import Run, buffers_of
from pystate.monitor._step.step import Step

# A poll begins with these numbers. Then come the squared norm of each optimizer's gradients, the
# probes' squared norms before and after clipping, and how loud each rank is.
_BALLOT, _LOSS, _WITH_LOSS, _SCALED, _ROWS, _LOADED, _SQUARES = range(7)


class Totals(NamedTuple):
    """The sums over all ranks. Under `Join`, and in the last poll, only `request` is known."""

    request: Request
    squares: float | None = None
    loss: float | None = None
    is_loss_scaled: bool = False
    rows: float = 0
    follows_load: bool = False
    probes: tuple[list[float], list[float]] | None = None
    """None if `squares` is from the end of backward, and so from before any clipping."""
    loudest_rank: int | None = None


def width_of_poll(optimizer_count: int, rank_count: int) -> int:
    return _SQUARES + optimizer_count + 2 * PROBE_COUNT + rank_count


class Riders:
    """Brings a step's losses, probes and sums to the host, within the wait for its norms."""

    def __init__(
        self,
        run: Run,
        step: Step,
        watched: WatchedOptimizer | None,
        probes: Any,
        count: int,
        allowed: bytes,
        polls: bool,
    ) -> None:
        self._run, self._step, self._watched = run, step, watched
        self._losses, self._probes = step.losses, probes
        self._sums: Tensor | None = None
        self._count, self._allowed, self._polls = count, allowed, polls

    def queue(self, tables: Sequence[Tensor]) -> None:
        """`tables` has the norms of the gradients and the buffers, which are about to be read."""
        awaited = [table.device for table in tables]

        def to_host(tensor: Tensor) -> Tensor:
            return tensor.to(CPU, non_blocking=tensor.is_cuda and tensor.device in awaited)

        if (meeting := self._run.meeting) is not None:
            if meeting.is_at_update and self._polls and meeting.is_due():
                counts = [
                    self._count * (one is self._watched) for one in self._run.inventory.optimizers
                ]
                meeting.poll(
                    numbers_of(
                        self._run,
                        self._step,
                        tables,
                        counts,
                        self._allowed,
                        self._watched,
                        self._probes,
                    )
                )
            self._sums = None if meeting.sums is None else to_host(meeting.sums)
        self._losses = moved(self._losses, to_host)
        if type(self._probes) is list:
            self._probes = list(map(to_host, self._probes))

    def result(self) -> tuple[list[Loss], bytes | None, Totals | None]:
        """The losses as numbers, the table of the probes, and the totals, after the wait."""
        losses = [loss._replace(value=float(loss.value)) for loss in self._losses]
        probes = self._probes
        if type(probes) is list:
            probes = finish_norms(probes, 0).table
        meeting = self._run.meeting
        if self._sums is None or meeting is None:
            return losses, probes, None
        sums = self._sums.tolist()
        meeting.note(request := request_of(sums[_BALLOT]))
        if len(sums) == 1 or request >= Request.CLOSING:
            return losses, probes, Totals(request)
        optimizers = self._run.inventory.optimizers
        first_probe = _SQUARES + len(optimizers)
        before, after = (sums[first_probe + n :][:PROBE_COUNT] for n in (0, PROBE_COUNT))
        loudness = sums[first_probe + 2 * PROBE_COUNT :]
        totals = Totals(
            request,
            sums[_SQUARES + optimizers.index(self._watched)] if self._watched else 0.0,
            sums[_LOSS] / sums[_WITH_LOSS] if sums[_WITH_LOSS] else None,
            bool(sums[_SCALED]),
            sums[_ROWS],
            bool(sums[_LOADED]),
            (before, after) if meeting.is_at_update else None,
            meeting.ranks.members[loudness.index(max(loudness))] if any(loudness) else None,
        )
        return losses, probes, totals


def numbers_after_backward(run: Run, step: Step, tolerances: Mapping[str, int]) -> Tensor:
    gradients = [watched.gradients() for watched in run.inventory.optimizers]
    names, buffers = buffers_of(run, step)
    tables = start_norms_of((*chain(*gradients), *buffers))
    allowed = bytes(map(tolerances.get, names, repeat(0)))
    return numbers_of(run, step, tables, list(map(len, gradients)), allowed)


def numbers_of(
    run: Run,
    step: Step,
    tables: Sequence[Tensor],
    counts: list[int],
    allowed: bytes,
    updating: WatchedOptimizer | None = None,
    probes: Any = None,
) -> Tensor:
    """This rank's part of a poll. `tables` begin with `counts` gradients for each optimizer."""
    assert run.meeting is not None
    ranks, inventory = run.meeting.ranks, run.inventory
    device = ranks.device
    to_device = partial(Tensor.to, device=device, non_blocking=device.type == "cuda")
    losses = moved(step.losses, to_device)
    if any(loss.source is LossSource.STEP_BACKWARD for loss in losses):  # One has yet to return.
        losses = [
            one._replace(is_first=False) if one.source is LossSource.STEP_FUNCTION else one
            for one in losses
        ]
    checked, loss, is_scaled = judged(losses, run.added_up)

    own = [0.0] * width_of_poll(len(counts), len(ranks.members))
    is_known_bad = not all(math.isfinite(value) for value in checked if isinstance(value, float))
    is_known_bad |= updating is not None and updating.has_applied_nonfinite_gradients()
    request = max(run.meeting.own_request, Request.OVERFLOW if is_known_bad else Request.NONE)
    rows = step.calls.smallest_batch if step.calls else 0
    own[:_SQUARES] = (
        ballot_of(request),
        loss if isinstance(loss, float) else 0,
        loss is not None,
        is_scaled,
        rows,
        step.follows_load,
    )
    with torch.inference_mode(False):
        dtype = torch.float32 if device.type == "mps" else torch.float64
        numbers = to_device(torch.tensor(own, dtype=dtype, device=CPU))
        total = sum(counts)
        largest, squares = _merged(tables, total + len(allowed), numbers).unbind(1)
        if isinstance(loss, Tensor):
            numbers[_LOSS] = loss
        for slot, (watched, part) in enumerate(
            zip(inventory.optimizers, squares[:total].split(counts), strict=True), _SQUARES
        ):
            if len(part):
                numbers[slot] = (part * inventory.layout.gradient_shares(watched)).sum()
        first_probe = _SQUARES + len(counts)
        if probes and updating is not None:
            indices = run.probes[updating].indices
            if type(probes) is bytes:
                probes = [torch.frombuffer(bytearray(probes), dtype=torch.float64).view(-1, 2)]
            numbers[first_probe:][: len(indices)] = _merged(probes, len(indices), numbers)[:, 1]
            numbers[first_probe + PROBE_COUNT :][: len(indices)] = torch.stack(
                [squares[index] for index in indices]
            )

        # The rank with the bad rows is the one to explain a spike.
        slot = first_probe + 2 * PROBE_COUNT + ranks.members.index(own_rank())
        if row_tables := start_norms_of(tuple(gradient.values for gradient in step.rows)):
            numbers[slot] = _merged(row_tables, 0, numbers)[:, 1].sum()
        else:
            numbers[slot] = numbers[_LOSS].abs()

        results = [
            largest[:total],
            *(value.reshape(1) for value in checked if isinstance(value, Tensor)),
        ]
        buffers = largest[total:][: len(allowed)]
        if any(allowed):
            buffers = buffers.where(to_device(torch.tensor(list(allowed), device=CPU) == 0), 0)
        for values, finding in ((torch.cat(results), Request.OVERFLOW), (buffers, Request.DAMAGE)):
            if len(values) and finding > request:
                numbers[_BALLOT] = numbers[_BALLOT].where(
                    (values.abs() < math.inf).all(), ballot_of(finding)
                )
    return numbers


def _merged(tables: Sequence[Tensor], rows: int, like: Tensor) -> Tensor:
    """Add up the per-device tables of norms. A tensor's row is 0 except in its device's table."""
    moved_tables = (table.to(like, non_blocking=like.is_cuda) for table in tables)
    return reduce(torch.add, moved_tables) if tables else like.new_zeros(rows, 2)
