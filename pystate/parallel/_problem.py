"""The cost of every candidate of every operation, and of every pair along an edge, as tables."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import Table, conversion_tables, own_bytes, own_seconds
from pystate.parallel._elimination import Factor, minimise
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import WHOLE, Mesh
from pystate.parallel._strategies import Choice, is_elementwise, strategy_of

Domains = Mapping[Op, tuple[Choice, ...]]


class Solution(NamedTuple):
    choices: dict[Op, Choice]
    seconds: float
    bytes: float
    exact: bool
    price: float  # of a byte, in seconds


def kind_of(op: Op) -> Hashable:
    """Operations of one kind have the same candidates at the same costs."""
    inputs = tuple((one.shape, one.itemsize, one.has_gradient) for one in op.inputs)
    flags = op.stays_whole, op.is_view, op.has_gradient
    return op.role, op.rule, op.shape, op.itemsize, flags, inputs


def must_follow(source: Op, user: Op) -> bool:
    """Whether `elementwise_op_strategy_follow` binds this edge. Outputs are always gathered."""
    origin = source.inputs[0] if source.role == "fork" else source
    return is_elementwise(origin) and user.role != "output"


class Problem:
    def __init__(
        self, graph: OpGraph, domains: Domains, mesh: Mesh, cluster: Cluster, follow: bool = False
    ) -> None:
        self.ops, self.domains = graph.ops, domains
        self.terms: list[tuple[tuple[int, ...], Hashable]] = []
        self.tables: dict[Hashable, tuple[Table, Table]] = {}  # seconds and bytes
        self._whole = (WHOLE,) * len(mesh)
        number = {op: i for i, op in enumerate(self.ops)}
        known: dict[Hashable, int] = {}
        kinds = {op: known.setdefault((kind_of(op), domains[op]), len(known)) for op in self.ops}
        for op in self.ops:
            if kinds[op] not in self.tables:
                self.tables[kinds[op]] = (
                    np.array([own_seconds(op, x, mesh, cluster) for x in domains[op]], float),
                    np.array([own_bytes(op, x, mesh) for x in domains[op]], float),
                )
            self.terms.append(((number[op],), kinds[op]))
            for slot, source in enumerate(op.inputs):
                bound = follow and must_follow(source, op)
                if (key := (kinds[source], kinds[op], slot, bound)) not in self.tables:
                    seconds, kept, differs = conversion_tables(
                        tuple(strategy_of(source, x).output for x in domains[source]),
                        tuple(strategy_of(op, x).inputs[slot] for x in domains[op]),
                        source.bytes,
                        source.has_gradient and op.has_gradient,
                        mesh,
                        cluster,
                    )
                    self.tables[key] = np.where(differs & bound, np.inf, seconds), kept
                self.terms.append(((number[source], number[op]), key))

    def solve(self, price: float = 0, fallback: Mapping[Op, Choice] | None = None) -> Solution:
        """The least `seconds + price * bytes`. `fallback` is for where that is too hard to find."""
        weighed = {key: seconds + price * size for key, (seconds, size) in self.tables.items()}
        factors = [Factor(variables, weighed[key]) for variables, key in self.terms]
        sizes = [len(self.domains[op]) for op in self.ops]
        start = [self._index(op, (fallback or {}).get(op, self._whole)) for op in self.ops]
        values, exact = minimise(sizes, factors, start)
        choices = {op: self.domains[op][i] for op, i in zip(self.ops, values, strict=True)}
        return Solution(choices, *self.cost(values), exact, price)

    def cost(self, values: list[int]) -> tuple[float, float]:
        """Seconds and bytes, given the index of each operation's candidate."""
        seconds = size = 0.0
        for variables, key in self.terms:
            place = tuple(values[one] for one in variables)
            seconds += self.tables[key][0][place]
            size += self.tables[key][1][place]
        return float(seconds), float(size)

    def _index(self, op: Op, choice: Choice) -> int:
        return self.domains[op].index(choice) if choice in self.domains[op] else 0
