"""Checks watchpoints. A tensor is read once, however many of them name it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from tqdm import tqdm

from pystate.debugger import _watchpoints as codes
from pystate.debugger._conditions import (
    Condition,
    OperatorOverflowCondition,
    TensorOverflowCondition,
)
from pystate.debugger._errors import DumpError, of_type
from pystate.debugger._nodes import DebuggerTensor, Node
from pystate.debugger._recorded import RecordedRank
from pystate.debugger._stored import StoredTensor
from pystate.debugger._watchpoints import Watchpoint, WatchpointHit
from pystate.kernels import Stats
from pystate.kernels._moments import Query, merged
from pystate.kernels._stats import moments_of, summarise

PIECE_ELEMENTS = 1 << 24  # two of these and their float64 copies fit the smallest mem_limit

Outcome = tuple[int, Condition | None]  # an error code, or the detail of a hit


def measure(
    now: StoredTensor, before: StoredTensor | None, queries: Sequence[Query]
) -> list[Stats]:
    parts: list[list[Sequence[float]]] = [[] for _ in queries]
    for start in range(0, now.numel, PIECE_ELEMENTS):
        piece, previous = _real(now, start), before and _real(before, start)
        for own, query in zip(parts, queries, strict=True):
            own.append(moments_of(piece, previous, query))
    return [summarise(merged(own), now.numel, before is not None) for own in parts]


def locate(tensor: DebuggerTensor, iteration: int | None = None) -> tuple[StoredTensor, int] | None:
    node, when = tensor.node, tensor.iteration if iteration is None else iteration
    if node._vertex.kind == "constant":  # as in MindInsight, no watchpoint looks at these
        return None
    if isinstance(node._source, RecordedRank) and not node._source.keeps_values:
        raise DumpError('This dump holds only summaries. To check it, record with values="full".')
    found = node._source.find(node._graph, node._vertex, tensor.slot, when)
    return found if found and found[0].numel else None


def with_progress(tensors: Sequence[DebuggerTensor]) -> Iterable[DebuggerTensor]:
    """A bar, if the work is long and there is a terminal."""
    return tqdm(tensors, "checking", unit="tensor", delay=2, leave=False, disable=None)


def check(watchpoints: list[Watchpoint], error_on_no_value: bool) -> list[WatchpointHit]:
    wanted: dict[DebuggerTensor, dict[int, Condition]] = defaultdict(dict)
    for index, watchpoint in enumerate(watchpoints):
        condition = of_type("A watchpoint's condition", watchpoint.condition, Condition)
        for tensor in watchpoint.tensors:
            wanted[tensor][index] = condition
    tensors = sorted(wanted, key=lambda one: (one.iteration, one.rank))
    checker = _Checker()
    hits: list[tuple[tuple[float, ...], WatchpointHit]] = []
    for tensor in with_progress(tensors):
        found = locate(tensor)
        conditions = wanted[tensor]
        if found is None:
            absent = codes.NO_VALUE * (error_on_no_value and tensor.value() is None)
            outcomes: list[Outcome] = [(absent, None)] * len(conditions)
        else:
            outcomes = checker.judge(tensor, found[0], list(conditions.values()))
        for (index, condition), (code, detail) in zip(conditions.items(), outcomes, strict=True):
            if code or detail:
                order = tensor.iteration, found[1] if found else math.inf, index, len(hits)
                hits.append((order, WatchpointHit(tensor, code, condition, detail)))
    return [hit for _, hit in sorted(hits, key=lambda pair: pair[0])]


class _Checker:
    def __init__(self) -> None:
        self._finite: dict[DebuggerTensor, bool] = {}
        self._previous: dict[tuple[object, int], tuple[int | None, int]] = {}

    def judge(
        self, tensor: DebuggerTensor, stored: StoredTensor, conditions: list[Condition]
    ) -> list[Outcome]:
        before, trouble = None, 0
        if any(condition._compares for condition in conditions):
            before, trouble = self._find_previous(tensor)
        comparable = before if before and before.numel == stored.numel else None
        queries, places = _share_queries(conditions)
        results = measure(stored, comparable, queries)
        first = results[0]
        code = codes.HAS_NAN * bool(first.nan_count)
        code |= codes.HAS_INF * bool(first.posinf_count or first.neginf_count)
        self._finite[tensor] = not code

        def outcome(condition: Condition, found: Stats) -> Outcome:
            if isinstance(condition, (TensorOverflowCondition, OperatorOverflowCondition)):
                hit = code and (
                    isinstance(condition, TensorOverflowCondition) or self._is_first(tensor)
                )
                return 0, condition._detail({}) if hit else None
            own = trouble * condition._compares
            if code or own:
                return own if own == codes.NO_HISTORY else code | own, None
            return 0, None if condition._compares and not comparable else condition._judge(found)

        return [outcome(one, results[place]) for one, place in zip(conditions, places, strict=True)]

    def _find_previous(self, tensor: DebuggerTensor) -> tuple[StoredTensor | None, int]:
        node = tensor.node
        key = node._graph, tensor.iteration
        if key not in self._previous:
            self._previous[key] = None, codes.NO_HISTORY
            with suppress(LookupError):
                self._previous[key] = node._source.previous(*key), codes.NO_PREVIOUS
        iteration, trouble = self._previous[key]
        found = None if iteration is None else locate(tensor, iteration)
        return (found[0], 0) if found else (None, trouble)

    def _is_first(self, tensor: DebuggerTensor) -> bool:
        """Whether it is an operation's result, and its inputs are known to be finite."""
        node = tensor.node
        for vertex, slot in node._vertex.read:
            one = DebuggerTensor(Node(node._source, node._graph, vertex), slot, tensor.iteration)
            if one not in self._finite and (found := locate(one)):
                (result,) = measure(found[0], None, [Query()])
                self._finite[one] = not (
                    result.nan_count + result.posinf_count + result.neginf_count
                )
            if not self._finite.get(one, False):
                return False
        return bool(node._vertex.read)


def _share_queries(conditions: list[Condition]) -> tuple[list[Query], list[int]]:
    """As few passes as will do: one can serve a range and a tolerance together."""
    passes: list[dict[str, float]] = []
    places = []
    for needed in (condition._query() for condition in conditions):
        fits = (all(one.get(key, x) == x for key, x in needed.items()) for one in passes)
        place = next((index for index, fit in enumerate(fits) if fit), len(passes))
        passes[place : place + 1] = [{**(passes[place] if place < len(passes) else {}), **needed}]
        places.append(place)
    return [Query(**one) for one in passes], places


def _real(stored: StoredTensor, start: int) -> Tensor:
    piece = stored.piece(start, PIECE_ELEMENTS)
    return torch.abs(piece) if piece.is_complex() else piece
