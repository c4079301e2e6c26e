"""Reads this rank's latest collectives from torch's flight recorder, which is on by default."""

import json
import math
import pickle
from collections import defaultdict
from typing import Any

import torch.distributed as dist

from pystate._common import torch_internals
from pystate._common.distributed import has_group
from pystate._common.lines import is_pystate_file
from pystate._common.stack_dumps import StackLine
from pystate.monitor._hangs.places import condition_on_rank, place_in
from pystate.monitor._hangs.standing import CollectiveCall

_FINISHED_KEPT, _PENDING_KEPT = 8, 8
DDP_FORWARD, POLL = "DDP's forward", "pystate's poll"
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Byte": "uint8", "Char": "int8", "Short": "int16"}


class FlightRecorder:
    """A dump takes milliseconds, so one is made only if some collective has begun or ended."""

    def __init__(self) -> None:
        self._marks: Any = None
        self._collectives: list[CollectiveCall] = []

    @staticmethod
    def marks() -> list[tuple[str, str]]:
        """The number of each group's last collective that has begun, and that has ended."""
        return [
            (group["last_enqueued_collective"], group["last_completed_collective"])
            for dump in _dumps("_json")
            for group in json.loads(dump(False, False)).get("pg_status", {}).values()
        ]

    def collectives(self) -> list[CollectiveCall]:
        """Each group's first pending ones and the last before them, in the order of their calls."""
        if (marks := self.marks()) != self._marks:
            by_group = defaultdict(list)
            for dump in _dumps(""):
                for entry in pickle.loads(dump(True, True, False)).get("entries", ()):
                    by_group[_group_of(entry)].append(entry)
            kept = [entry for entries in by_group.values() for entry in _around_the_end(entries)]
            kept.sort(key=lambda entry: entry["time_created_ns"])
            self._marks, self._collectives = marks, list(map(_as_collective, kept))
        return self._collectives


def _dumps(suffix: str) -> list[Any]:
    """NCCL has a recorder of its own, which a build without it lacks."""
    found = (torch_internals.get(f"{name}{suffix}", None) for name in ("dump_trace", "dump_nccl"))
    return list(filter(None, found))


def _group_of(entry: dict[str, Any]) -> str:
    return f"{entry['profiling_name'].partition(':')[0]} {entry['process_group'][0]}"


def _is_pending(entry: dict[str, Any]) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _around_the_end(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A group that was destroyed may have had the same name."""
    entries = [entry for entry in entries if entry["pg_id"] == entries[-1]["pg_id"]]
    end = next((index for index, entry in enumerate(entries) if _is_pending(entry)), len(entries))
    return entries[max(0, end - _FINISHED_KEPT) : end + _PENDING_KEPT]


def _as_collective(entry: dict[str, Any]) -> CollectiveCall:
    name = entry["profiling_name"].partition(":")[2].lstrip("_").removeprefix("all_reduce_")
    inputs = list(zip(entry["input_dtypes"], entry["input_sizes"], strict=False))
    tensors = (f"{_DTYPES.get(dtype, dtype.lower())} {list(shape)}" for dtype, shape in inputs[:3])
    collective = CollectiveCall(
        _group_of(entry),
        None if entry["is_p2p"] else entry["collective_seq_id"],
        name,
        "" if name == "barrier" else ", ".join(tensors),
        tuple(math.prod(shape) for _, shape in inputs),
        _is_pending(entry),
    )
    stack = [StackLine(x["filename"], x["line"], x["name"]) for x in entry.get("frames", ())]
    return collective._replace(
        deadline=entry["time_created_ns"] / 1e9 + entry["timeout_ms"] / 1e3,
        members=_members_of(entry["process_group"][0]) if collective.is_pending else None,
        place=place_in(stack),
        condition=condition_on_rank(stack),
        issuer=_issuer_in(stack),
    )


def _members_of(name: str) -> tuple[int, ...] | None:
    groups = list(torch_internals.process_groups.pg_group_ranks.items())
    ranks = next((tuple(ranks) for group, ranks in groups if group.group_name == name), ())
    return None if has_group() and len(ranks) == dist.get_world_size() else ranks


def _issuer_in(stack: list[StackLine]) -> str:
    """On a GPU, backward has a thread of its own, which has no Python frames."""
    if any(frame.function == "poll" and is_pystate_file(frame.file) for frame in stack):
        return POLL
    if not stack or any(frame.function == "_engine_run_backward" for frame in stack):
        return "backward"
    is_ddp = (x.function == "_pre_forward" and x.file.endswith("distributed.py") for x in stack)
    return DDP_FORWARD if any(is_ddp) else ""
