"""The one protocol under every collective.

The ranks first trade a header of fixed size, which no difference between them can disturb. It holds
a digest of all that they must agree on. If the digests differ, or a rank could not prepare, they
trade the details and all raise one error. Otherwise a second exchange carries all of the data.
"""

import hashlib
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pystate._common.distributed import carrier, has_group, share_objects
from pystate._common.text import listing
from pystate.state import PartialState
from pystate.state._turns import open_block

_ALIGNMENT = 16  # the widest element


class DistributedOperationException(Exception):
    """The ranks' arguments to a collective do not go together. Every rank raises it."""

    __module__ = "pystate"  # for tracebacks


class Parcel(NamedTuple):
    terms: dict[str, str]
    """What must be the same on every rank, by name. That must settle the tensors' dtypes."""
    note: Any = None
    tensors: Sequence[Tensor] = ()


class Delivery(NamedTuple):
    note: Any
    tensors: list[Tensor]


class _Header(NamedTuple):
    digest: int
    failed: int
    on_accelerator: int
    note_bytes: int
    all_bytes: int


def has_ranks(operation: str) -> bool:
    """Whether there is a process group, which under a launcher this may be the first to need."""
    if not has_group() and PartialState().num_processes > 1 and not has_group():
        raise DistributedOperationException(
            f"{operation} needs the process group, but it has been destroyed, or this is a child "
            "process of a rank. Call it earlier, or in the rank itself."
        )
    return has_group()


def agree(operation: str, prepare: Callable[[], Parcel]) -> tuple[Parcel, torch.device]:
    """Return this rank's parcel and the device to send from, once all ranks' terms are the same."""
    parcel, _, headers = _trade_headers(operation, prepare)
    return parcel, carrier(parcel.tensors, any(header.on_accelerator for header in headers))


def exchange(operation: str, prepare: Callable[[], Parcel]) -> list[Delivery]:
    """Every rank's note and tensors. The tensors are views of one buffer."""
    parcel, note, headers = _trade_headers(operation, prepare)
    device = carrier(parcel.tensors, any(header.on_accelerator for header in headers))
    width = max(header.all_bytes for header in headers)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        buffer = torch.empty(len(headers), width, dtype=torch.uint8, device=device)
        typed = {tensor.dtype: buffer.view(tensor.dtype) for tensor in parcel.tensors}

        def views(rank: int, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
            start, found = rank * width + _aligned(headers[rank].note_bytes), []
            for own, shape in zip(parcel.tensors, shapes, strict=True):
                size, strides = own.element_size(), _contiguous_strides(shape)
                found.append(typed[own.dtype].as_strided(shape, strides, start // size))
                start += _aligned(math.prod(shape) * size)
            return found

        rank = dist.get_rank()
        buffer[rank, : len(note)] = torch.frombuffer(bytearray(note), dtype=torch.uint8)
        slots = views(rank, [tensor.shape for tensor in parcel.tensors])
        for slot, tensor in zip(slots, parcel.tensors, strict=True):
            slot.copy_(tensor)
        _all_gather(buffer, buffer[rank])

        notes = buffer[:, : max(header.note_bytes for header in headers)].cpu().numpy()
        opened = [pickle.loads(row.data) for row in notes]  # pickle stops at its own end
        return [Delivery(note, views(rank, shapes)) for rank, (note, shapes) in enumerate(opened)]


def describe_ranks(values: Sequence[str]) -> str:
    """As in "float32 on ranks 0, 2; int64 on rank 1"."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return "; ".join(f"{value} on {_name_ranks(holders)}" for value, holders in ranks.items())


def _trade_headers(
    operation: str, prepare: Callable[[], Parcel]
) -> tuple[Parcel, bytes, list[_Header]]:
    if (block := open_block()) and dist.get_world_size() > 1:
        raise DistributedOperationException(
            f"{operation} needs all ranks at once, but inside {block} they take turns. "
            "Call it outside that block."
        )
    parcel, note, cause = Parcel({}), b"", None
    try:
        parcel = prepare()
        shapes = [tuple(tensor.shape) for tensor in parcel.tensors]
        note = pickle.dumps((parcel.note, shapes), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # whatever it is, the others must not be left waiting
        cause = error
    terms = {"the operation": operation, **parcel.terms}
    digest = hashlib.blake2b(repr(sorted(terms.items())).encode(), digest_size=8).digest()
    own = _Header(
        digest=int.from_bytes(digest, "little", signed=True),
        failed=cause is not None,
        on_accelerator=any(not tensor.is_cpu for tensor in parcel.tensors),
        note_bytes=len(note),
        all_bytes=sum(map(_aligned, [len(note), *(tensor.nbytes for tensor in parcel.tensors)])),
    )
    with torch.inference_mode(False):
        device = carrier(parcel.tensors)
        table = torch.empty(dist.get_world_size(), len(own), dtype=torch.int64, device=device)
        _all_gather(table, torch.tensor(own, dtype=torch.int64, device=device))
        headers = [_Header(*row) for row in table.tolist()]
        if any(header.failed or header.digest != own.digest for header in headers):
            failure = cause and f"{type(cause).__name__}: {cause}"[:2000]
            reports: list[Any] = share_objects((failure, terms), device)
            raise DistributedOperationException(_explain(reports)) from cause
    return parcel, note, headers


def _explain(reports: list[tuple[str | None, dict[str, str]]]) -> str:
    operation = reports[0][1]["the operation"]
    if first := next((failure for failure, _ in reports if failure), None):
        ranks = [rank for rank, (failure, _) in enumerate(reports) if failure == first]
        return f"{operation} failed on {_name_ranks(ranks)}, with {first}"
    names = dict.fromkeys(name for _, terms in reports for name in terms)
    rows = {name: [terms.get(name, "missing") for _, terms in reports] for name in names}
    differences = [
        f"{name} is {describe_ranks(row)}" for name, row in rows.items() if len(set(row)) > 1
    ]
    lines = "".join(f"\n  {line}" for line in differences[:8])
    return (
        f"{operation}: the ranks disagree:{lines}\nEvery rank must make the same call, with data "
        "of the same structure and dtypes. Lists of samples travel with gather_for_metrics, and "
        "other objects with gather_object."
    )


def _all_gather(rows: Tensor, own: Tensor) -> None:
    # torch is renaming this function.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    all_gather(rows.view(-1), own)


def _name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks, 16)}"


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for d in range(len(shape) - 1, 0, -1):
        strides[d - 1] = strides[d] * shape[d]
    return strides
