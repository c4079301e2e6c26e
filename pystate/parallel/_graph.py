"""Turns a trace into a list of operations, with what the search needs to know about each."""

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
    """A node of the planner's graph, together with the tensor that it produces.

    Its `role` is "parameter", "buffer", "input", "constant", "call", "output" or "fork".

    A fork is inserted between a tensor and its several users. It lets them share one conversion,
    and sum their partial gradients before one reduction, while each cost still involves only two
    ops.
    """

    name: str
    role: str
    shape: Shape | None  # None unless it is a tensor of static shape, which sharding requires
    itemsize: int = 0
    inputs: list["Op"] = field(default_factory=list)
    rule: Rule | None = None
    node: fx.Node | None = None
    source: Any = None  # a parameter's or buffer's name, an input's position, a constant's value
    always_replicated: bool = True
    written: bool = False  # whether it is modified in place, directly or through a view
    is_view: bool = False
    has_gradient: bool = False

    @property
    def bytes(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class OpGraph:
    """The operations of one traced call, in the order in which they run."""

    ops: list[Op]
    unknown: dict[str, int]  # how often each operation without a rule occurs
    draws_random: bool

    def fingerprint(self) -> str:
        """A hash that is equal for graphs to which the same choices apply. Plans store it."""
        rows = [
            (
                op.name,
                op.shape,
                op.rule,
                op.always_replicated,
                [source.name for source in op.inputs],
            )
            for op in self.ops
        ]
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def build_graph(trace: Trace, with_backward: bool = True) -> OpGraph:
    """Simplify the traced graph in place, and describe each of its nodes as an Op."""
    written = simplify(trace.module.graph, trace.sources)
    op_of: dict[fx.Node, Op] = {}
    ops: list[Op] = []
    # Only ops that depend on a weight or a floating-point input may be sharded. The others compute
    # masks, positions and indices. Those are cheap to replicate, and since every layer uses them,
    # a choice for them would couple all layers in the search.
    shardable: set[Op] = set()
    unknown: Counter[str] = Counter()
    for node in trace.module.graph.nodes:
        operands: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), operands.append)
        if node.op == "output":
            ops += [_identity_op(op_of[operand], "output", i) for i, operand in enumerate(operands)]
            continue
        value = node.meta.get("val")
        op = Op(node.name, "call", static_shape(node), node=node)
        op_of[node] = op
        op.itemsize = value.dtype.itemsize if isinstance(value, torch.Tensor) else 0
        op.written = node in written
        ops.append(op)
        if node.op == "get_attr":
            op.role = "constant"
            op.source = operator.attrgetter(node.target)(trace.module)
        elif node.op == "placeholder":
            op.role, op.source = trace.sources[node.name]
            op.has_gradient = with_backward and getattr(value, "requires_grad", False)
            if op.role == "parameter" and op.shape is not None:
                op.rule = Rule("parameter", (), all_dims(op.shape))
                op.always_replicated = op.written
            if op.role == "parameter" or (op.role == "input" and _is_floating(value)):
                shardable.add(op)
        else:
            op.inputs = [op_of[operand] for operand in operands]
            op.rule = rule_for(node, operands)
            op.is_view = _costs_nothing(node, operands)
            op.has_gradient = _passes_gradient(node) and any(
                source.has_gradient for source in op.inputs
            )
            if shardable.intersection(op.inputs):
                shardable.add(op)
                op.always_replicated = op.rule is None or op.written
                if (
                    op.always_replicated
                    and value is not None
                    and node.target is not operator.getitem
                ):
                    unknown[op_name(node)] += 1
    _clear_unused_gradients(ops)
    modules = [module for module in trace.module.modules() if isinstance(module, fx.GraphModule)]
    draws_random = any(is_random(node) for module in modules for node in module.graph.nodes)
    return OpGraph(_with_forks(ops), dict(unknown), draws_random)


def is_random(node: fx.Node) -> bool:
    """Whether the node draws random numbers. Dropout that is switched off does not."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = named_arguments(node.target, node.args, node.kwargs)
    if "dropout_p" in arguments:
        return bool(arguments["dropout_p"])
    if "train" in arguments:
        return bool(arguments["train"] and arguments.get("p", 1))
    return True


def _is_floating(value: Any) -> bool:
    """Whether `value` is a floating-point or complex tensor, or a sequence with one."""
    if isinstance(value, (tuple, list)):
        return any(map(_is_floating, value))
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _passes_gradient(node: fx.Node) -> bool:
    if op_name(node) == "wrap_with_set_grad_enabled" and not node.args[0]:
        return False
    return _is_floating(node.meta.get("val")) and op_name(node) not in _NO_GRADIENT


def _costs_nothing(node: fx.Node, operands: list[fx.Node]) -> bool:
    """Whether the node moves no data, like a view or dropout that is switched off."""
    if node.target is operator.getitem or ("dropout" in op_name(node) and not is_random(node)):
        return True
    dtypes = {getattr(member.meta.get("val"), "dtype", None) for member in (node, *operands[:1])}
    return is_view(node) and len(dtypes) == 1


def _identity_op(source: Op, role: str, number: int = 0) -> Op:
    """A fork or an output, which passes on the tensor of `source` unchanged."""
    name = f"{source.name}:fork" if role == "fork" else f"output:{number}"
    op = replace(source, name=name, role=role, inputs=[source], node=None, source=None)
    labels = all_dims(source.shape or ())
    op.rule = Rule("fork", (labels,), labels) if role == "fork" else None
    op.always_replicated = role == "output"
    op.is_view = True
    return op


def _clear_unused_gradients(ops: list[Op]) -> None:
    """Clear `has_gradient` on the ops that a backward pass from the outputs cannot reach."""
    reached: set[Op] = set()
    for op in reversed(ops):
        if not (op.role == "output" or op.written or op in reached):
            op.has_gradient = False
        if op.has_gradient:
            reached.update(op.inputs)


def _with_forks(ops: list[Op]) -> list[Op]:
    """Insert a fork after each tensor whose several users could share a conversion."""
    uses = Counter(source for op in ops for source in op.inputs)
    forks: dict[Op, Op] = {}
    result = []
    for op in ops:
        op.inputs = [forks.get(source, source) for source in op.inputs]
        result.append(op)
        worth_sharing = op.has_gradient or not op.always_replicated
        # A copy made at a fork would miss a later in-place write.
        if uses[op] > 1 and op.shape and worth_sharing and not op.written:
            forks[op] = _identity_op(op, "fork")
            result.append(forks[op])
    return result
