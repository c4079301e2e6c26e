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

from pystate._common.distributed import collective_device, has_group, share_objects
from pystate._common.text import listing
from pystate.state import PartialState
from pystate.state._turns import open_block

_ALIGNMENT = 16  # the widest element


class DistributedOperationException(Exception):
    """The ranks' arguments to a collective do not go together. Every rank raises it."""

    __module__ = "pystate"  # for tracebacks


class Message(NamedTuple):
    must_match: dict[str, str]
    """What must be the same on every rank, by name. That must settle the tensors' dtypes."""
    metadata: Any = None
    tensors: Sequence[Tensor] = ()


class ReceivedMessage(NamedTuple):
    metadata: Any
    tensors: list[Tensor]


class _Header(NamedTuple):
    digest: int
    failed: int
    on_accelerator: int
    metadata_bytes: int
    all_bytes: int


def has_ranks(operation: str) -> bool:
    """Whether there is a process group, which under a launcher this may be the first to need."""
    if not has_group() and PartialState().num_processes > 1 and not has_group():
        raise DistributedOperationException(
            f"{operation} needs the process group, but it has been destroyed, or this is a child "
            "process of a rank. Call it earlier, or in the rank itself."
        )
    return has_group()


def agree(operation: str, prepare: Callable[[], Message]) -> tuple[Message, torch.device]:
    """Return this rank's parcel and the device to send from, once all ranks' terms are the same."""
    message, _, headers = _trade_headers(operation, prepare)
    return message, collective_device(
        message.tensors, any(header.on_accelerator for header in headers)
    )


def exchange(operation: str, prepare: Callable[[], Message]) -> list[ReceivedMessage]:
    """Every rank's note and tensors. The tensors are views of one buffer."""
    message, metadata, headers = _trade_headers(operation, prepare)
    device = collective_device(message.tensors, any(header.on_accelerator for header in headers))
    width = max(header.all_bytes for header in headers)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        buffer = torch.empty(len(headers), width, dtype=torch.uint8, device=device)
        typed = {tensor.dtype: buffer.view(tensor.dtype) for tensor in message.tensors}

        def views(rank: int, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
            start, found = rank * width + _aligned(headers[rank].metadata_bytes), []
            for own, shape in zip(message.tensors, shapes, strict=True):
                size, strides = own.element_size(), _contiguous_strides(shape)
                found.append(typed[own.dtype].as_strided(shape, strides, start // size))
                start += _aligned(math.prod(shape) * size)
            return found

        rank = dist.get_rank()
        buffer[rank, : len(metadata)] = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
        slots = views(rank, [tensor.shape for tensor in message.tensors])
        for slot, tensor in zip(slots, message.tensors, strict=True):
            slot.copy_(tensor)
        _all_gather(buffer, buffer[rank])

        notes = buffer[:, : max(header.metadata_bytes for header in headers)].cpu().numpy()
        opened = [pickle.loads(row.data) for row in notes]  # pickle stops at its own end
        return [
            ReceivedMessage(metadata, views(rank, shapes))
            for rank, (metadata, shapes) in enumerate(opened)
        ]


def describe_ranks(values: Sequence[str]) -> str:
    """As in "float32 on ranks 0, 2; int64 on rank 1"."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return "; ".join(f"{value} on {_name_ranks(holders)}" for value, holders in ranks.items())


def _trade_headers(
    operation: str, prepare: Callable[[], Message]
) -> tuple[Message, bytes, list[_Header]]:
    if (block := open_block()) and dist.get_world_size() > 1:
        raise DistributedOperationException(
            f"{operation} needs all ranks at once, but inside {block} they take turns. "
            "Call it outside that block."
        )
    message, metadata, cause = Message({}), b"", None
    try:
        message = prepare()
        shapes = [tuple(tensor.shape) for tensor in message.tensors]
        metadata = pickle.dumps((message.metadata, shapes), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # whatever it is, the others must not be left waiting
        cause = error
    must_match = {"the operation": operation, **message.must_match}
    digest = hashlib.blake2b(repr(sorted(must_match.items())).encode(), digest_size=8).digest()
    own = _Header(
        digest=int.from_bytes(digest, "little", signed=True),
        failed=cause is not None,
        on_accelerator=any(not tensor.is_cpu for tensor in message.tensors),
        metadata_bytes=len(metadata),
        all_bytes=sum(
            map(_aligned, [len(metadata), *(tensor.nbytes for tensor in message.tensors)])
        ),
    )
    with torch.inference_mode(False):
        device = collective_device(message.tensors)
        table = torch.empty(dist.get_world_size(), len(own), dtype=torch.int64, device=device)
        _all_gather(table, torch.tensor(own, dtype=torch.int64, device=device))
        headers = [_Header(*row) for row in table.tolist()]
        if any(header.failed or header.digest != own.digest for header in headers):
            failure = cause and f"{type(cause).__name__}: {cause}"[:2000]
            reports: list[Any] = share_objects((failure, must_match), device)
            raise DistributedOperationException(_explain(reports)) from cause
    return message, metadata, headers


def _explain(reports: list[tuple[str | None, dict[str, str]]]) -> str:
    operation = reports[0][1]["the operation"]
    if first := next((failure for failure, _ in reports if failure), None):
        ranks = [rank for rank, (failure, _) in enumerate(reports) if failure == first]
        return f"{operation} failed on {_name_ranks(ranks)}, with {first}"
    names = dict.fromkeys(name for _, must_match in reports for name in must_match)
    rows = {name: [must_match.get(name, "missing") for _, must_match in reports] for name in names}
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
