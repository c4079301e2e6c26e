"""The default checks of `pystate check`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pystate._common.text import describe_counts
from pystate.debugger._analyzer import DumpAnalyzer
from pystate.debugger._checking import locate, measure, with_progress
from pystate.debugger._graph import MODULE_OUTPUT, StackFrame, Vertex
from pystate.debugger._nodes import DebuggerTensor, Node
from pystate.debugger._recorded import RecordedRank
from pystate.debugger._stalls import StallJudge, WeightCourse
from pystate.debugger._stored import StoredTensor
from pystate.kernels import Stats
from pystate.kernels._moments import Query

VANISHING, EXPLODING = 1e-9, 1e4  # a gradient's largest magnitude
_SPREADING = "not finite", "all zero"  # only the first node that shows these is reported
_BY_DESIGN = "a weight of zeros"  # It excuses what follows from it, as with LoRA's second factor.


@dataclass
class CheckHit:
    check: str
    node: str
    rank: int
    iterations: list[int]
    detail: str
    source: StackFrame | None


def survey(analyzer: DumpAnalyzer) -> list[CheckHit]:
    seen: dict[tuple[str, Node], dict[int, str]] = defaultdict(dict)
    times: dict[tuple[Node, int], int] = {}
    courses: dict[Node, WeightCourse] = {}
    zero_gradients: dict[tuple[int, str], dict[int, bool]] = defaultdict(dict)
    tensors = sorted(analyzer.select_tensors(""), key=lambda one: (one.iteration, one.rank))
    for tensor in with_progress(tensors):
        node, found = tensor.node, locate(tensor)
        if found is None or not found[0].dtype.is_floating_point:
            continue
        if node._vertex.op_type == MODULE_OUTPUT:
            continue
        vertex, (stored, times[node, tensor.iteration]) = node._vertex, found
        before = _before_a_step(tensor, stored)
        (result,) = measure(stored, before, [Query(rtol=0, atol=0)])
        for name, detail in _judge(vertex, stored, result, _loss_scale(tensor)).items():
            seen[name, node][tensor.iteration] = detail
        if vertex.op_type == "Gradient":
            zero_gradients[node.rank, node.name][tensor.iteration] = (
                result.zero_count == result.numel
            )
        elif before is not None and result.numel:
            course = WeightCourse(vertex, stored.dtype, len(stored.shape) > 1)
            course = courses.setdefault(node, course)
            course.magnitude, course.moved[tensor.iteration] = result.abs_mean, not result.close
            course.has_zero_gradient = zero_gradients[node.rank, f"Gradients/{node.name}"]
    seen |= _stalls_among(courses)

    findings = []
    for (name, node), details in seen.items():
        inputs = node._beside(node._vertex.inputs) if name in _SPREADING else []
        own = [i for i in details if not any(i in seen.get((name, one), ()) for one in inputs)]
        if own and details[own[0]] != _BY_DESIGN:
            source = _source_of(node._vertex)
            finding = CheckHit(name, node.name, node.rank, own, details[own[0]], source)
            findings.append(((own[0], node.rank, times[node, own[0]]), finding))
    return [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]


def _stalls_among(courses: dict[Node, WeightCourse]) -> dict[tuple[str, Node], dict[int, str]]:
    by_rank: dict[Any, dict[Node, WeightCourse]] = defaultdict(dict)
    for node, course in courses.items():
        by_rank[node._source][node] = course
    found = {}
    for rank, own in by_rank.items():
        judge = StallJudge(rank, list(own.values()))
        for node, course in own.items():
            if (stall := judge.judge(course)) is not None:
                found[stall[0], node] = dict.fromkeys(course.moved, stall[1])
    return found


def _loss_scale(tensor: DebuggerTensor) -> float:
    source = tensor.node._source
    return source.facts(tensor.iteration)["loss_scale"] if isinstance(source, RecordedRank) else 1


def _before_a_step(tensor: DebuggerTensor, stored: StoredTensor) -> StoredTensor | None:
    """A trained weight's previous value, if an optimizer has stepped since."""
    node, source = tensor.node, tensor.node._source
    if not (isinstance(source, RecordedRank) and node._vertex.attributes.get("trained")):
        return None
    earlier = source.previous(node._graph, tensor.iteration)
    if (
        earlier is None
        or len({source.facts(i)["steps_before"] for i in (earlier, tensor.iteration)}) == 1
    ):
        return None
    found = locate(tensor, earlier)
    return found[0] if found and found[0].shape == stored.shape else None


def _judge(vertex: Vertex, stored: StoredTensor, found: Stats, loss_scale: float) -> dict[str, str]:
    facts, is_gradient = vertex.attributes, vertex.name.startswith("Gradients/")
    # Elsewhere a -inf is a mask, and so is an inf that comes of no weight.
    is_learnt = (
        is_gradient
        or facts.get("from_weight")
        or not vertex.op_type.startswith(("aten.", "Buffer"))
    )
    infs = found.posinf_count * bool(is_learnt), found.neginf_count * is_gradient
    if counts := describe_counts(found.nan_count, *infs):
        return {"not finite": counts}
    largest = max(-found.min, found.max) / (loss_scale or 1)  # of a gradient
    if is_gradient and largest > EXPLODING:
        return {"exploding gradient": f"its largest magnitude is {largest:.3g}"}
    # Not a bias, some of which have no effect by design.
    if vertex.op_type == "Gradient" and len(stored.shape) > 1 and 0 < largest < VANISHING:
        return {"vanishing gradient": f"its largest magnitude is {largest:.3g}"}
    if found.zero_count < found.numel or not facts.get("from_weight"):
        return {}
    if not facts.get("from_input"):
        return {"all zero": _BY_DESIGN}
    is_activation = found.numel > 1 and not vertex.name.startswith("Backward/")
    return {"all zero": f"all {found.numel} elements"} if is_activation else {}


def _source_of(vertex: Vertex) -> StackFrame | None:
    """A weight has no line, so it gets that of its first use."""
    frames = (frame for one in (vertex, *vertex.consumers) for frame in one.stack)
    return next((frame for frame in frames if frame.file_path), None)
