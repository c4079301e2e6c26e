"""The default checks of `pystate check`."""

from collections import defaultdict
from dataclasses import dataclass

from pystate._common.text import describe_counts
from pystate.debugger._analyzer import DumpAnalyzer
from pystate.debugger._checking import locate, measure, with_progress
from pystate.debugger._graph import Frame, Vertex
from pystate.debugger._nodes import DebuggerTensor, Node
from pystate.debugger._recorded import RecordedRank
from pystate.debugger._stored import Stored
from pystate.kernels import Stats
from pystate.kernels._moments import Query

VANISHING, EXPLODING = 1e-9, 1e4  # a gradient's largest magnitude
_SPREADING = "not finite", "all zero"  # only the first node that shows these is reported


@dataclass
class Finding:
    check: str
    node: str
    rank: int
    iterations: list[int]
    detail: str
    source: Frame | None


def survey(analyzer: DumpAnalyzer) -> list[Finding]:
    seen: dict[tuple[str, Node], dict[int, str]] = defaultdict(dict)
    times: dict[tuple[Node, int], int] = {}
    moved: set[Node] = set()
    tensors = sorted(analyzer.select_tensors(""), key=lambda one: (one.iteration, one.rank))
    for tensor in with_progress(tensors):
        node, found = tensor.node, locate(tensor)
        if found is None or not found[0].dtype.is_floating_point:
            continue
        before = _before_a_step(tensor, found[0])
        (result,) = measure(found[0], before, [Query(rtol=0, atol=0)])
        if before is not None and not result.close:
            moved.add(node)
        for name, detail in _judge(node._vertex, found[0], result, _loss_scale(tensor)).items():
            seen[name, node][tensor.iteration] = detail
            times[node, tensor.iteration] = found[1]

    findings = []
    for (name, node), details in seen.items():
        inputs = node._beside(node._vertex.inputs) if name in _SPREADING else []
        own = [i for i in details if not any(i in seen.get((name, one), ()) for one in inputs)]
        if own and not (name == "frozen" and node in moved):
            source = _source_of(node._vertex)
            finding = Finding(name, node.name, node.rank, own, details[own[0]], source)
            findings.append(((own[0], node.rank, times[node, own[0]]), finding))
    return [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]


def _loss_scale(tensor: DebuggerTensor) -> float:
    source = tensor.node._source
    return source.facts(tensor.iteration)["loss_scale"] if isinstance(source, RecordedRank) else 1


def _before_a_step(tensor: DebuggerTensor, stored: Stored) -> Stored | None:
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


def _judge(vertex: Vertex, stored: Stored, found: Stats, loss_scale: float) -> dict[str, str]:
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
    if found.close:
        return {"frozen": "no optimizer step has changed it"}
    largest = max(-found.min, found.max) / (loss_scale or 1)  # of a gradient
    if is_gradient and largest > EXPLODING:
        return {"exploding gradient": f"its largest magnitude is {largest:.3g}"}
    # Not a bias, some of which have no effect by design.
    if vertex.op_type == "Gradient" and len(stored.shape) > 1 and largest < VANISHING:
        return {"vanishing gradient": f"its largest magnitude is {abs(largest):.3g}"}
    is_activation = facts.get("from_input") and facts.get("from_weight")
    if (
        is_activation
        and found.zero_count == found.numel > 1
        and not vertex.name.startswith("Backward/")
    ):
        return {"all zero": f"all {found.numel} elements"}
    return {}


def _source_of(vertex: Vertex) -> Frame | None:
    """A weight has no line, so it gets that of its first use."""
    frames = (frame for one in (vertex, *vertex.consumers) for frame in one.stack)
    return next((frame for frame in frames if frame.file_path), None)
