"""Minimises a sum of tables over discrete variables, by eliminating one variable at a time."""

import heapq
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pystate.parallel._costs import Table

LARGEST_TABLE = 1 << 24


class Factor(NamedTuple):
    """One term of the sum: a cost for each combination of its variables' values."""

    variables: tuple[int, ...]  # ascending, one for each dimension of the table
    table: Table


def minimise(
    sizes: Sequence[int], factors: Sequence[Factor], fallback: Sequence[int]
) -> tuple[list[int], bool]:
    """Return a value for each variable, and whether these values are certain to be optimal.

    Variable `i` takes the values `range(sizes[i])`. Where an elimination would need a table of more
    than LARGEST_TABLE entries, a variable is fixed at its value in `fallback` instead. The result
    may then not be optimal, but it is no worse than `fallback`.
    """
    graph = _FactorGraph(sizes, factors)
    values = [0] * len(sizes)
    exact = True
    remaining = set(range(len(sizes)))
    for variable, size in enumerate(sizes):
        if size == 1:
            graph.fix(variable, 0)
            remaining.remove(variable)
    queue = sorted((graph.table_size(variable), variable) for variable in remaining)
    eliminated = []
    while queue:
        size, variable = heapq.heappop(queue)
        if variable not in remaining or size != graph.table_size(variable):
            continue  # The entry is out of date.
        if size > LARGEST_TABLE:
            heapq.heappush(queue, (size, variable))
            scope = (variable, *graph.neighbours(variable))
            variable = max(scope, key=lambda member: len(graph.neighbours(member)))
            neighbours = graph.neighbours(variable)
            values[variable] = fallback[variable]
            exact = False
            graph.fix(variable, values[variable])
        else:
            neighbours = graph.neighbours(variable)
            eliminated.append((variable, neighbours, graph.eliminate(variable)))
        remaining.remove(variable)
        for neighbour in neighbours:
            heapq.heappush(queue, (graph.table_size(neighbour), neighbour))
    for variable, neighbours, best in reversed(eliminated):
        values[variable] = int(best[tuple(values[neighbour] for neighbour in neighbours)])
    return values, exact


class _FactorGraph:
    """The factors that remain, indexed by the variables that they involve."""

    def __init__(self, sizes: Sequence[int], factors: Sequence[Factor]) -> None:
        self._sizes = sizes
        self._factors: list[dict[int, Factor]] = [{} for _ in sizes]
        self._count = 0
        # Identical layers share their table objects, so results are cached by the tables' ids.
        # Each entry keeps those tables alive, or else their ids could be reused.
        self._cache: dict[Hashable, Any] = {}
        for factor in factors:
            self._add(factor)

    def neighbours(self, variable: int) -> tuple[int, ...]:
        linked = {
            other for factor in self._factors[variable].values() for other in factor.variables
        }
        return tuple(sorted(linked - {variable}))

    def table_size(self, variable: int) -> int:
        """The number of entries in the table that eliminating `variable` would build."""
        return math.prod(self._sizes[member] for member in (variable, *self.neighbours(variable)))

    def fix(self, variable: int, value: int) -> None:
        """Remove `variable` by setting it to `value`."""
        for variables, table in self._remove_factors(variable):
            axis = variables.index(variable)
            key = id(table), axis, value
            if key not in self._cache:
                self._cache[key] = table.take(value, axis), table
            self._add(Factor(variables[:axis] + variables[axis + 1 :], self._cache[key][0]))

    def eliminate(self, variable: int) -> Any:
        """Minimise over `variable`. Return its best value for each setting of its neighbours."""
        neighbours = self.neighbours(variable)
        scope = *neighbours, variable
        factors = self._remove_factors(variable)
        factor_axes = [tuple(map(scope.index, factor.variables)) for factor in factors]
        table_ids = [id(factor.table) for factor in factors]
        key = self._sizes[variable], *zip(table_ids, factor_axes, strict=True)
        if key not in self._cache:
            total = np.zeros(self._sizes[variable])
            for axes, (_, table) in sorted(
                zip(factor_axes, factors, strict=True), key=lambda pair: pair[1].table.size
            ):
                shape = [self._sizes[member] if i in axes else 1 for i, member in enumerate(scope)]
                aligned = np.ascontiguousarray(table.transpose(np.argsort(axes)))
                total = total + aligned.reshape(shape)
            best = total.argmin(axis=-1)
            minima = np.take_along_axis(total, np.expand_dims(best, -1), -1)[..., 0]
            self._cache[key] = minima, best.astype(np.int16), factors
        minima, best, _ = self._cache[key]
        self._add(Factor(neighbours, minima))
        return best

    def _add(self, factor: Factor) -> None:
        self._count += 1
        for variable in factor.variables:
            self._factors[variable][self._count] = factor

    def _remove_factors(self, variable: int) -> list[Factor]:
        """Remove and return the factors that involve `variable`."""
        removed = dict(self._factors[variable])
        for number, factor in removed.items():
            for member in factor.variables:
                del self._factors[member][number]
        return list(removed.values())
