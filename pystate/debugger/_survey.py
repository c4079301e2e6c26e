"""Runs the checks of `pystate check` on every tensor of a dump."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pystate._common.text import describe_counts
from pystate.debugger._analyzer import DumpAnalyzer
from pystate.debugger._checking import locate, measure, with_progress
from pystate.debugger._graph import MODULE_OUTPUT, StackFrame, Vertex
from pystate.debugger._nodes import DebuggerTensor, Node
from pystate.debugger._recorded import RecordedRank
from pystate.debugger._stalls import StallJudge, WeightHistory
from pystate.debugger._stored import StoredTensor
from pystate.kernels import Stats
from pystate.kernels._moments import Query

VANISHING, EXPLODING = 1e-9, 1e4  # bounds on a gradient's largest magnitude
# These faults spread to later nodes, so only the node where one originates is reported.
_SPREADING = "not finite", "all zero"
# A weight of zeros, such as LoRA's second factor, is intended. It is not reported, and neither are
# the zeros that follow from it.
_BY_DESIGN = "a weight of zeros"


@dataclass
class CheckHit:
    """A node that fails one check. The field names are the keys of `pystate check --json`."""

    check: str
    node: str
    rank: int
    iterations: list[int]
    detail: str
    source: StackFrame | None


def survey(analyzer: DumpAnalyzer) -> list[CheckHit]:
    """Run all checks. The hits are sorted by first iteration, rank and time of computation."""
    failures: dict[tuple[str, Node], dict[int, str]] = defaultdict(dict)  # details by iteration
    times: dict[tuple[Node, int], int] = {}
    histories: dict[Node, WeightHistory] = {}
    zero_gradients: dict[tuple[int, str], dict[int, bool]] = defaultdict(dict)
    tensors = sorted(
        analyzer.select_tensors(""), key=lambda tensor: (tensor.iteration, tensor.rank)
    )
    for tensor in with_progress(tensors):
        located = locate(tensor)
        if located is None:
            continue
        stored, time = located
        node, vertex = tensor.node, tensor.node._vertex
        if not stored.dtype.is_floating_point or vertex.op_type == MODULE_OUTPUT:
            continue
        times[node, tensor.iteration] = time
        before = _value_before_step(tensor, stored)
        (stats,) = measure(stored, before, [Query(rtol=0, atol=0)])
        for check, detail in _judge(vertex, stored, stats, _loss_scale(tensor)).items():
            failures[check, node][tensor.iteration] = detail
        if vertex.op_type == "Gradient":
            zero_gradients[node.rank, node.name][tensor.iteration] = stats.zero_count == stats.numel
        elif before is not None and stats.numel:
            history = WeightHistory(vertex, stored.dtype, is_matrix=len(stored.shape) > 1)
            history = histories.setdefault(node, history)
            history.magnitude = stats.abs_mean
            history.moved[tensor.iteration] = not stats.close
            history.has_zero_gradient = zero_gradients[node.rank, f"Gradients/{node.name}"]
    failures |= _stalls_among(histories)

    hits = []
    for (check, node), details in failures.items():
        inputs = node._nodes_for(node._vertex.inputs) if check in _SPREADING else []
        # A failure originates here only in the iterations in which no input has it too.
        iterations = [
            iteration
            for iteration in details
            if not any(iteration in failures.get((check, producer), ()) for producer in inputs)
        ]
        if not iterations:
            continue
        first = iterations[0]
        if details[first] != _BY_DESIGN:
            source = _source_of(node._vertex)
            hit = CheckHit(check, node.name, node.rank, iterations, details[first], source)
            hits.append(((first, node.rank, times[node, first]), hit))
    return [hit for _, hit in sorted(hits, key=lambda pair: pair[0])]


def _stalls_among(histories: dict[Node, WeightHistory]) -> dict[tuple[str, Node], dict[int, str]]:
    by_rank: dict[Any, dict[Node, WeightHistory]] = defaultdict(dict)
    for node, history in histories.items():
        by_rank[node._source][node] = history
    failures = {}
    for rank, rank_histories in by_rank.items():
        judge = StallJudge(rank, list(rank_histories.values()))
        for node, history in rank_histories.items():
            stall = judge.judge(history)
            if stall is not None:
                check, cause = stall
                failures[check, node] = dict.fromkeys(history.moved, cause)
    return failures


def _loss_scale(tensor: DebuggerTensor) -> float:
    source = tensor.node._source
    return source.facts(tensor.iteration)["loss_scale"] if isinstance(source, RecordedRank) else 1


def _value_before_step(tensor: DebuggerTensor, stored: StoredTensor) -> StoredTensor | None:
    """A trained weight's value in the previous iteration, if an optimizer has stepped since."""
    node, source = tensor.node, tensor.node._source
    if not (isinstance(source, RecordedRank) and node._vertex.attributes.get("trained")):
        return None
    earlier = source.previous(node._graph, tensor.iteration)
    if earlier is None:
        return None
    if source.facts(earlier)["steps_before"] == source.facts(tensor.iteration)["steps_before"]:
        return None
    located = locate(tensor, earlier)
    return located[0] if located and located[0].shape == stored.shape else None


def _judge(vertex: Vertex, stored: StoredTensor, stats: Stats, loss_scale: float) -> dict[str, str]:
    """The check that one tensor fails, mapped to its detail. It is empty if all pass."""
    attributes = vertex.attributes
    is_gradient = vertex.name.startswith("Gradients/")
    # Outside a gradient, -inf is taken for a mask. So is a +inf that depends on no weight.
    posinf_is_fault = (
        is_gradient
        or attributes.get("from_weight")
        or not vertex.op_type.startswith(("aten.", "Buffer"))
    )
    posinf_count = stats.posinf_count if posinf_is_fault else 0
    neginf_count = stats.neginf_count if is_gradient else 0
    if counts := describe_counts(stats.nan_count, posinf_count, neginf_count):
        return {"not finite": counts}
    largest = max(-stats.min, stats.max) / (loss_scale or 1)  # Only gradients use this.
    if is_gradient and largest > EXPLODING:
        return {"exploding gradient": f"its largest magnitude is {largest:.3g}"}
    # Biases are exempt, because some have no effect by design.
    if vertex.op_type == "Gradient" and len(stored.shape) > 1 and 0 < largest < VANISHING:
        return {"vanishing gradient": f"its largest magnitude is {largest:.3g}"}
    if stats.zero_count < stats.numel or not attributes.get("from_weight"):
        return {}
    if not attributes.get("from_input"):
        return {"all zero": _BY_DESIGN}
    is_activation = stats.numel > 1 and not vertex.name.startswith("Backward/")
    return {"all zero": f"all {stats.numel} elements"} if is_activation else {}


def _source_of(vertex: Vertex) -> StackFrame | None:
    """The line that created the node. A weight has none, so it gets that of its first use."""
    frames = (frame for candidate in (vertex, *vertex.consumers) for frame in candidate.stack)
    return next((frame for frame in frames if frame.file_path), None)
