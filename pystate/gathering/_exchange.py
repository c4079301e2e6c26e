"""The protocol that every collective uses, so that ranks that disagree raise instead of hanging.

The ranks first all-gather a header. Its size is fixed, so this step works however their data
differs. The header holds a digest of everything that the ranks must agree on. If the digests
differ, or a rank failed to prepare its data, the ranks exchange the details and all raise the same
error. Otherwise a second all-gather carries all of the data.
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

from pystate._common.distributed import (
    collective_device,
    has_group,
    share_objects,
    yield_to_gloo_at_exit,
)
from pystate._common.text import listing
from pystate.state import PartialState
from pystate.state._barriers import open_block

_ALIGNMENT = 16  # This is the size in bytes of the widest element.


class DistributedOperationException(Exception):
    """The ranks' arguments to a collective do not match, or one rank failed to prepare its data.

    Every rank raises it with the same message, and the process group can still be used. It is also
    raised if a collective cannot run at all: the group has been destroyed, or the call is inside a
    block such as `main_process_first`.
    """

    __module__ = "pystate"  # Tracebacks then show the public name.


class Message(NamedTuple):
    """What one rank contributes to a collective."""

    must_match: dict[str, str]
    """Named facts that must be equal on every rank. They must determine the tensors' dtypes."""
    metadata: Any = None
    tensors: Sequence[Tensor] = ()


class ReceivedMessage(NamedTuple):
    metadata: Any
    tensors: list[Tensor]


class _Header(NamedTuple):
    """The integers that each rank sends first."""

    digest: int
    failed: int
    on_accelerator: int
    metadata_bytes: int
    all_bytes: int


def has_ranks(operation: str) -> bool:
    """Return whether there is a process group. Under a launcher, this creates it on first use."""
    if has_group():
        yield_to_gloo_at_exit()
    elif PartialState().num_processes > 1 and not has_group():
        raise DistributedOperationException(
            f"{operation} needs the process group, but it has been destroyed, or this is a child "
            "process of a rank. Call it earlier, or in the rank itself."
        )
    return has_group()


def agree(operation: str, prepare: Callable[[], Message]) -> tuple[Message, torch.device]:
    """Check that the ranks' `must_match` agree. Return this rank's message and a device for it."""
    message, _, headers = _exchange_headers(operation, prepare)
    return message, collective_device(
        message.tensors, any(header.on_accelerator for header in headers)
    )


def exchange(operation: str, prepare: Callable[[], Message]) -> list[ReceivedMessage]:
    """Return every rank's metadata and tensors, in rank order. The tensors view one buffer."""
    message, metadata, headers = _exchange_headers(operation, prepare)
    device = collective_device(message.tensors, any(header.on_accelerator for header in headers))
    width = max(header.all_bytes for header in headers)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        buffer = torch.empty(len(headers), width, dtype=torch.uint8, device=device)
        buffer_by_dtype = {tensor.dtype: buffer.view(tensor.dtype) for tensor in message.tensors}

        def views(rank: int, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
            """Return views of the tensors in a rank's row, where they follow its metadata."""
            start = rank * width + _aligned(headers[rank].metadata_bytes)
            result = []
            for local, shape in zip(message.tensors, shapes, strict=True):
                size, strides = local.element_size(), _contiguous_strides(shape)
                result.append(
                    buffer_by_dtype[local.dtype].as_strided(shape, strides, start // size)
                )
                start += _aligned(math.prod(shape) * size)
            return result

        rank = dist.get_rank()
        buffer[rank, : len(metadata)] = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
        slots = views(rank, [tensor.shape for tensor in message.tensors])
        for slot, tensor in zip(slots, message.tensors, strict=True):
            slot.copy_(tensor)
        _all_gather(buffer, buffer[rank])

        pickles = buffer[:, : max(header.metadata_bytes for header in headers)].cpu().numpy()
        unpickled = [pickle.loads(row.data) for row in pickles]  # pickle ignores trailing bytes.
        return [
            ReceivedMessage(metadata, views(rank, shapes))
            for rank, (metadata, shapes) in enumerate(unpickled)
        ]


def describe_ranks(values: Sequence[str]) -> str:
    """Say which ranks have which value, as in "float32 on ranks 0, 2; int64 on rank 1"."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return "; ".join(f"{value} on {_name_ranks(holders)}" for value, holders in ranks.items())


def _exchange_headers(
    operation: str, prepare: Callable[[], Message]
) -> tuple[Message, bytes, list[_Header]]:
    """Return this rank's message, its pickled metadata and all headers, or raise on every rank."""
    if (block := open_block()) and dist.get_world_size() > 1:
        raise DistributedOperationException(
            f"{operation} needs all ranks at once, but inside {block} some run before others. "
            "Call it outside that block."
        )
    message = Message({})
    metadata = b""
    cause = None
    try:
        message = prepare()
        shapes = [tuple(tensor.shape) for tensor in message.tensors]
        metadata = pickle.dumps((message.metadata, shapes), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # The other ranks must not be left waiting, whatever the error.
        cause = error
    must_match = {"the operation": operation, **message.must_match}
    digest = hashlib.blake2b(repr(sorted(must_match.items())).encode(), digest_size=8).digest()
    local_header = _Header(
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
        table = torch.empty(
            dist.get_world_size(), len(local_header), dtype=torch.int64, device=device
        )
        _all_gather(table, torch.tensor(local_header, dtype=torch.int64, device=device))
        headers = [_Header(*row) for row in table.tolist()]
        if any(header.failed or header.digest != local_header.digest for header in headers):
            failure = cause and f"{type(cause).__name__}: {cause}"[:2000]
            reports: list[Any] = share_objects((failure, must_match), device)
            raise DistributedOperationException(_explain(reports)) from cause
    return message, metadata, headers


def _explain(reports: list[tuple[str | None, dict[str, str]]]) -> str:
    """Build the error message from each rank's failure, if it had one, and its `must_match`."""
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


def _all_gather(rows: Tensor, local_row: Tensor) -> None:
    # torch is renaming this function.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    all_gather(rows.view(-1), local_row)


def _name_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {listing(ranks, 16)}"


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides
