"""Checks watchpoints. Each tensor is read once, however many watchpoints include it."""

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

PIECE_ELEMENTS = 1 << 24  # Two pieces and their float64 copies fit in the smallest mem_limit.

Outcome = tuple[int, Condition | None]
"""An error code or 0, and the detail of a hit or None."""


def measure(
    now: StoredTensor, before: StoredTensor | None, queries: Sequence[Query]
) -> list[Stats]:
    """The statistics of `now` for each query, and of its change since `before` if given."""
    moments_by_query: list[list[Sequence[float]]] = [[] for _ in queries]
    for start in range(0, now.numel, PIECE_ELEMENTS):
        piece = _real_piece(now, start)
        previous = None if before is None else _real_piece(before, start)
        for moments, query in zip(moments_by_query, queries, strict=True):
            moments.append(moments_of(piece, previous, query))
    return [
        summarise(merged(moments), now.numel, before is not None) for moments in moments_by_query
    ]


def locate(tensor: DebuggerTensor, iteration: int | None = None) -> tuple[StoredTensor, int] | None:
    """The stored tensor and its time of computation, or None if there is nothing to check.

    With `iteration`, look up the same output in that iteration instead.
    """
    node = tensor.node
    if iteration is None:
        iteration = tensor.iteration
    if node._vertex.kind == "constant":  # As in MindInsight, watchpoints skip constants.
        return None
    if isinstance(node._source, RecordedRank) and not node._source.keeps_values:
        raise DumpError('This dump holds only summaries. To check it, record with values="full".')
    located = node._source.find(node._graph, node._vertex, tensor.slot, iteration)
    return located if located and located[0].numel else None


def with_progress(tensors: Sequence[DebuggerTensor]) -> Iterable[DebuggerTensor]:
    """Iterate with a progress bar, which appears only on a terminal and only for long work."""
    return tqdm(tensors, "checking", unit="tensor", delay=2, leave=False, disable=None)


def check(watchpoints: list[Watchpoint], error_on_no_value: bool) -> list[WatchpointHit]:
    conditions_by_tensor: dict[DebuggerTensor, dict[int, Condition]] = defaultdict(dict)
    for index, watchpoint in enumerate(watchpoints):
        condition = of_type("A watchpoint's condition", watchpoint.condition, Condition)
        for tensor in watchpoint.tensors:
            conditions_by_tensor[tensor][index] = condition
    tensors = sorted(conditions_by_tensor, key=lambda tensor: (tensor.iteration, tensor.rank))
    checker = _Checker()
    hits: list[tuple[tuple[float, ...], WatchpointHit]] = []
    for tensor in with_progress(tensors):
        located = locate(tensor)
        conditions = conditions_by_tensor[tensor]
        if located is None:
            code = codes.NO_VALUE if error_on_no_value and tensor.value() is None else 0
            outcomes: list[Outcome] = [(code, None)] * len(conditions)
            time = math.inf
        else:
            stored, time = located
            outcomes = checker.judge(tensor, stored, list(conditions.values()))
        for (index, condition), (code, detail) in zip(conditions.items(), outcomes, strict=True):
            if code or detail:
                order = tensor.iteration, time, index, len(hits)
                hits.append((order, WatchpointHit(tensor, code, condition, detail)))
    return [hit for _, hit in sorted(hits, key=lambda pair: pair[0])]


class _Checker:
    """Judges tensors, and caches which are finite and which iteration precedes which."""

    def __init__(self) -> None:
        self._finite: dict[DebuggerTensor, bool] = {}
        self._previous: dict[tuple[object, int], tuple[int | None, int]] = {}

    def judge(
        self, tensor: DebuggerTensor, stored: StoredTensor, conditions: list[Condition]
    ) -> list[Outcome]:
        before, previous_error = None, 0
        if any(condition._needs_previous for condition in conditions):
            before, previous_error = self._find_previous(tensor)
        comparable = before if before and before.numel == stored.numel else None
        queries, query_indices = _merge_queries(conditions)
        results = measure(stored, comparable, queries)
        nonfinite_error = 0
        if results[0].nan_count:
            nonfinite_error |= codes.HAS_NAN
        if results[0].posinf_count or results[0].neginf_count:
            nonfinite_error |= codes.HAS_INF
        self._finite[tensor] = not nonfinite_error

        def outcome(condition: Condition, stats: Stats) -> Outcome:
            if isinstance(condition, (TensorOverflowCondition, OperatorOverflowCondition)):
                is_hit = nonfinite_error and (
                    isinstance(condition, TensorOverflowCondition)
                    or self._has_finite_inputs(tensor)
                )
                return 0, condition._detail({}) if is_hit else None
            comparison_error = previous_error if condition._needs_previous else 0
            if comparison_error == codes.NO_HISTORY:
                return comparison_error, None
            if nonfinite_error or comparison_error:
                return nonfinite_error | comparison_error, None
            if condition._needs_previous and not comparable:
                return 0, None  # The tensor's size has changed.
            return 0, condition._judge(stats)

        return [
            outcome(condition, results[index])
            for condition, index in zip(conditions, query_indices, strict=True)
        ]

    def _find_previous(self, tensor: DebuggerTensor) -> tuple[StoredTensor | None, int]:
        """The tensor's value in the previous iteration and 0, or None and an error code."""
        node = tensor.node
        key = node._graph, tensor.iteration
        if key not in self._previous:
            self._previous[key] = None, codes.NO_HISTORY
            with suppress(LookupError):
                self._previous[key] = node._source.previous(*key), codes.NO_PREVIOUS
        iteration, error_code = self._previous[key]
        located = None if iteration is None else locate(tensor, iteration)
        return (located[0], 0) if located else (None, error_code)

    def _has_finite_inputs(self, tensor: DebuggerTensor) -> bool:
        """Whether `tensor` is the result of an operation whose inputs are known to be finite."""
        node = tensor.node
        for vertex, slot in node._vertex.operands:
            operand = DebuggerTensor(
                Node(node._source, node._graph, vertex), slot, tensor.iteration
            )
            if operand not in self._finite and (located := locate(operand)):
                (stats,) = measure(located[0], None, [Query()])
                nonfinite_count = stats.nan_count + stats.posinf_count + stats.neginf_count
                self._finite[operand] = nonfinite_count == 0
            if not self._finite.get(operand, False):
                return False
        return bool(node._vertex.operands)


def _merge_queries(conditions: list[Condition]) -> tuple[list[Query], list[int]]:
    """Return the queries that the conditions need, and the index of each condition's query.

    Each query costs a pass over the tensor, and one can serve a range and a tolerance together.
    """
    queries: list[dict[str, float]] = []
    indices = []
    for condition in conditions:
        needed = condition._query()
        for index, fields in enumerate(queries):
            if all(fields.get(key, value) == value for key, value in needed.items()):
                fields.update(needed)
                indices.append(index)
                break
        else:
            indices.append(len(queries))
            queries.append(dict(needed))
    return [Query(**fields) for fields in queries], indices


def _real_piece(stored: StoredTensor, start: int) -> Tensor:
    """The piece that begins at element `start`. Complex values become their magnitudes."""
    piece = stored.piece(start, PIECE_ELEMENTS)
    return torch.abs(piece) if piece.is_complex() else piece
