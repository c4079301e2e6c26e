"""Builds the cost tables of the search: one for each operation, and one for each edge."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import Table, conversion_tables, op_bytes, op_seconds
from pystate.parallel._elimination import Factor, minimise
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import REPLICATED, Mesh
from pystate.parallel._strategies import Choice, is_elementwise, strategy_of

Domains = Mapping[Op, tuple[Choice, ...]]
"""The candidates of each operation."""


class Solution(NamedTuple):
    """A choice for each operation, with the modelled time and the memory of one device."""

    choices: dict[Op, Choice]
    seconds: float
    bytes: float
    exact: bool
    price: float  # the seconds that the search charged for each byte of memory


def kind_of(op: Op) -> Hashable:
    """A key that is equal for operations with the same candidates at the same costs."""
    inputs = tuple((source.shape, source.itemsize, source.has_gradient) for source in op.inputs)
    flags = op.always_replicated, op.is_view, op.has_gradient
    return op.role, op.rule, op.shape, op.itemsize, flags, inputs


def must_follow(source: Op, user: Op) -> bool:
    """Whether `elementwise_op_strategy_follow` forbids a conversion on this edge.

    The model's outputs are exempt, because they are always gathered.
    """
    origin = source.inputs[0] if source.role == "fork" else source
    return is_elementwise(origin) and user.role != "output"


class Problem:
    """The cost of a plan as a sum of terms, each of which depends on one or two choices.

    A term holds the indices of its operations and a key into `tables`. Operations and edges of the
    same kind share a table. `follow` is the setting `elementwise_op_strategy_follow`.
    """

    def __init__(
        self, graph: OpGraph, domains: Domains, mesh: Mesh, cluster: Cluster, follow: bool = False
    ) -> None:
        self.ops = graph.ops
        self.domains = domains
        self.terms: list[tuple[tuple[int, ...], Hashable]] = []
        self.tables: dict[Hashable, tuple[Table, Table]] = {}  # seconds and bytes
        self._replicated = (REPLICATED,) * len(mesh)
        index = {op: i for i, op in enumerate(self.ops)}
        kind_ids: dict[Hashable, int] = {}
        kinds = {
            op: kind_ids.setdefault((kind_of(op), domains[op]), len(kind_ids)) for op in self.ops
        }
        for op in self.ops:
            if kinds[op] not in self.tables:
                self.tables[kinds[op]] = (
                    np.array(
                        [op_seconds(op, choice, mesh, cluster) for choice in domains[op]], float
                    ),
                    np.array([op_bytes(op, choice, mesh) for choice in domains[op]], float),
                )
            self.terms.append(((index[op],), kinds[op]))
            for slot, source in enumerate(op.inputs):
                must_match = follow and must_follow(source, op)
                key = kinds[source], kinds[op], slot, must_match
                if key not in self.tables:
                    seconds, saved_bytes, differs = conversion_tables(
                        tuple(strategy_of(source, choice).output for choice in domains[source]),
                        tuple(strategy_of(op, choice).inputs[slot] for choice in domains[op]),
                        source.bytes,
                        source.has_gradient and op.has_gradient,
                        mesh,
                        cluster,
                    )
                    self.tables[key] = np.where(differs & must_match, np.inf, seconds), saved_bytes
                self.terms.append(((index[source], index[op]), key))

    def solve(self, price: float = 0, fallback: Mapping[Op, Choice] | None = None) -> Solution:
        """Minimise `seconds + price * bytes`.

        Where the exact search would be too large, an operation gets its choice in `fallback`.
        """
        weighted = {key: seconds + price * size for key, (seconds, size) in self.tables.items()}
        factors = [Factor(variables, weighted[key]) for variables, key in self.terms]
        sizes = [len(self.domains[op]) for op in self.ops]
        fallback_values = [
            self._index(op, (fallback or {}).get(op, self._replicated)) for op in self.ops
        ]
        values, exact = minimise(sizes, factors, fallback_values)
        choices = {op: self.domains[op][i] for op, i in zip(self.ops, values, strict=True)}
        return Solution(choices, *self.cost(values), exact, price)

    def cost(self, values: list[int]) -> tuple[float, float]:
        """Seconds and bytes, given the index of each operation's candidate."""
        seconds = size = 0.0
        for variables, key in self.terms:
            entry = tuple(values[variable] for variable in variables)
            seconds += self.tables[key][0][entry]
            size += self.tables[key][1][entry]
        return float(seconds), float(size)

    def _index(self, op: Op, choice: Choice) -> int:
        return self.domains[op].index(choice) if choice in self.domains[op] else 0
