"""The traced model as a list of operations, with all that the search needs to know of each."""

import hashlib
import math
import operator
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from pystate._common.tracing import named_arguments
from pystate.parallel._layouts import Shape
from pystate.parallel._rewrites import is_view, op_name, simplify, static_shape
from pystate.parallel._rules import Rule, all_dims, rule_for
from pystate.parallel._tracing import Trace

_NO_GRADIENT = "detach", "zeros_like", "ones_like", "full_like"


@dataclass(eq=False)
class Op:
    """Its `role` is "parameter", "buffer", "input", "constant", "call", "output" or "fork".

    A fork stands between a tensor and its several users. It lets them share one conversion, and
    add their partial gradients before one reduction, while each cost still involves only two ops.
    """

    name: str
    role: str
    shape: Shape | None  # None for what is no tensor of a known size; that is never cut
    itemsize: int = 0
    inputs: list["Op"] = field(default_factory=list)
    rule: Rule | None = None
    node: fx.Node | None = None
    source: Any = None  # of a placeholder: its name, position or value
    stays_whole: bool = True
    written: bool = False  # in place, itself or through a view
    is_view: bool = False
    has_gradient: bool = False

    @property
    def bytes(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class OpGraph:
    ops: list[Op]
    unknown: dict[str, int]  # how often each operation without a rule occurs
    draws_random: bool

    def fingerprint(self) -> str:
        """Equal for graphs that the same choices fit."""
        rows = [
            (op.name, op.shape, op.rule, op.stays_whole, [one.name for one in op.inputs])
            for op in self.ops
        ]
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def build_graph(trace: Trace, with_backward: bool = True) -> OpGraph:
    written = simplify(trace.module.graph, trace.sources)
    made: dict[fx.Node, Op] = {}
    ops: list[Op] = []
    # What follows from weights or from real-valued inputs. The rest is masks, positions and
    # indices: cheap to make everywhere, and used by every layer, which would tie them together.
    substantial: set[Op] = set()
    unknown: Counter[str] = Counter()
    for node in trace.module.graph.nodes:
        operands: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), operands.append)
        if node.op == "output":
            ops += [_passing_on(made[one], "output", i) for i, one in enumerate(operands)]
            continue
        value = node.meta.get("val")
        op = made[node] = Op(node.name, "call", static_shape(node), node=node)
        op.itemsize = value.dtype.itemsize if isinstance(value, torch.Tensor) else 0
        op.written = node in written
        ops.append(op)
        if node.op == "get_attr":
            op.role, op.source = "constant", operator.attrgetter(node.target)(trace.module)
        elif node.op == "placeholder":
            op.role, op.source = trace.sources[node.name]
            op.has_gradient = with_backward and getattr(value, "requires_grad", False)
            if op.role == "parameter" and op.shape is not None:
                op.rule, op.stays_whole = Rule("parameter", (), all_dims(op.shape)), op.written
            if op.role == "parameter" or (op.role == "input" and _is_real(value)):
                substantial.add(op)
        else:
            op.inputs, op.rule = [made[one] for one in operands], rule_for(node, operands)
            op.is_view = _costs_nothing(node, operands)
            op.has_gradient = _passes_gradient(node) and any(x.has_gradient for x in op.inputs)
            if substantial.intersection(op.inputs):
                substantial.add(op)
                op.stays_whole = op.rule is None or op.written
                if op.stays_whole and value is not None and node.target is not operator.getitem:
                    unknown[op_name(node)] += 1
    _forget_unused_gradients(ops)
    modules = [one for one in trace.module.modules() if isinstance(one, fx.GraphModule)]
    draws = any(is_random(node) for module in modules for node in module.graph.nodes)
    return OpGraph(_with_forks(ops), dict(unknown), draws)


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = named_arguments(node.target, node.args, node.kwargs)
    if "dropout_p" in arguments:
        return bool(arguments["dropout_p"])
    return bool(arguments["train"] and arguments.get("p", 1)) if "train" in arguments else True


def _is_real(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(_is_real, value))
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _passes_gradient(node: fx.Node) -> bool:
    if op_name(node) == "wrap_with_set_grad_enabled" and not node.args[0]:
        return False
    return _is_real(node.meta.get("val")) and op_name(node) not in _NO_GRADIENT


def _costs_nothing(node: fx.Node, operands: list[fx.Node]) -> bool:
    if node.target is operator.getitem or ("dropout" in op_name(node) and not is_random(node)):
        return True
    dtypes = {getattr(one.meta.get("val"), "dtype", None) for one in (node, *operands[:1])}
    return is_view(node) and len(dtypes) == 1


def _passing_on(source: Op, role: str, number: int = 0) -> Op:
    name = f"{source.name}:fork" if role == "fork" else f"output:{number}"
    op = replace(source, name=name, role=role, inputs=[source], node=None, source=None)
    labels = all_dims(source.shape or ())
    op.rule = Rule("fork", (labels,), labels) if role == "fork" else None
    op.stays_whole, op.is_view = role == "output", True
    return op


def _forget_unused_gradients(ops: list[Op]) -> None:
    reached: set[Op] = set()
    for op in reversed(ops):
        op.has_gradient &= op.role == "output" or op.written or op in reached
        if op.has_gradient:
            reached.update(op.inputs)


def _with_forks(ops: list[Op]) -> list[Op]:
    uses = Counter(one for op in ops for one in op.inputs)
    forks: dict[Op, Op] = {}
    result = []
    for op in ops:
        op.inputs = [forks.get(one, one) for one in op.inputs]
        result.append(op)
        worth_sharing = op.has_gradient or not op.stays_whole
        # A copy made at a fork would miss a later write.
        if uses[op] > 1 and op.shape and worth_sharing and not op.written:
            forks[op] = _passing_on(op, "fork")
            result.append(forks[op])
    return result
