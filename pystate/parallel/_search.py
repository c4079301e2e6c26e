"""Finds the fastest choices that the settings and the memory limit allow."""

import math
from collections.abc import Hashable, Mapping
from functools import partial

from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import op_seconds
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import Layout, Mesh
from pystate.parallel._problem import Domains, Problem, Solution, kind_of, must_follow
from pystate.parallel._settings import SearchSettings
from pystate.parallel._strategies import Choice, candidates, data_parallel_choices, even_sample

_BISECTIONS = 12
# A byte of memory is priced at 2**exponent times the fastest plan's seconds per byte. At the
# highest price, time only breaks ties.
_MIN_PRICE_EXPONENT, _MAX_PRICE_EXPONENT = -14.0, 30.0


def all_candidates(
    graph: OpGraph, mesh: Mesh, settings: SearchSettings
) -> dict[Op, tuple[Choice, ...]]:
    by_kind: dict[Hashable, tuple[Choice, ...]] = {}
    for op in graph.ops:
        if kind_of(op) not in by_kind:
            by_kind[kind_of(op)] = candidates(op, mesh, settings)
    return {op: by_kind[kind_of(op)] for op in graph.ops}


def sampled(domains: Domains, mesh: Mesh, cluster: Cluster, epsilon: float) -> Domains:
    """Keep only a sample of each operation's candidates, for `enable_algo_approxi`."""
    result = dict(domains)
    for op, choices in domains.items():
        if op.role == "call":
            ranked = sorted(choices, key=partial(op_seconds, op, mesh=mesh, cluster=cluster))
            result[op] = even_sample(ranked, epsilon)
    return result


def data_parallel(graph: OpGraph, mesh: Mesh, cluster: Cluster) -> Solution:
    """The solution that shards only the batch."""
    fixed = {op: (choice,) for op, choice in data_parallel_choices(graph, mesh).items()}
    domains = all_candidates(graph, mesh, SearchSettings()) | fixed
    return Problem(graph, domains, mesh, cluster).solve()


def search(
    graph: OpGraph,
    mesh: Mesh,
    cluster: Cluster,
    settings: SearchSettings,
    baseline: Solution,
    memory_limit: float | None,
) -> Solution:
    """The fastest solution that fits. `baseline` is the fallback where the search is inexact."""
    follow = settings.elementwise_op_strategy_follow
    unsampled = all_candidates(graph, mesh, settings)
    domains: Domains = unsampled
    if settings.enable_algo_approxi:
        domains = sampled(unsampled, mesh, cluster, settings.algo_approxi_epsilon)
    problem = Problem(graph, domains, mesh, cluster, follow)
    best = problem.solve(fallback=baseline.choices)
    if math.isinf(best.seconds):
        # Some edge allows no conversion, but the samples at its two ends share no layout.
        edges = [
            (source, op) for op in graph.ops for source in op.inputs if must_follow(source, op)
        ]
        domains = {**domains, **{op: unsampled[op] for edge in edges for op in edge}}
        problem = Problem(graph, domains, mesh, cluster, follow)
        best = problem.solve()
    if any(len(domains[op]) < len(unsampled[op]) for op in graph.ops):
        best = best._replace(exact=False)
    if memory_limit is None or best.bytes <= memory_limit:
        return best
    return _fit_in_memory(problem, best, memory_limit)._replace(exact=False)


def search_with_fixed_parameters(
    graph: OpGraph, mesh: Mesh, cluster: Cluster, layouts: Mapping[str, Layout], price: float
) -> dict[Op, Choice]:
    """Find choices for a call that the plan was not made for, keeping the parameters' layouts.

    The settings do not apply, because a short batch may be impossible to shard over all devices.
    """
    domains = all_candidates(graph, mesh, SearchSettings(fully_use_devices=False))
    for op in graph.ops:
        if op.role == "parameter":
            if op.written and layouts[op.source] not in domains[op]:
                raise ValueError(
                    f"This call writes to {op.source} in place, but the plan shards it. "
                    "Make the plan with a call like this one."
                )
            domains[op] = (layouts[op.source],)
    fallback = data_parallel_choices(graph, mesh)
    return Problem(graph, domains, mesh, cluster).solve(price, fallback).choices


def _fit_in_memory(problem: Problem, fastest: Solution, limit: float) -> Solution:
    """Bisect the price of memory until the plan fits. This may miss a faster plan that fits."""

    def solve_at(exponent: float) -> Solution:
        return problem.solve(2**exponent * (fastest.seconds or 1) / fastest.bytes, fastest.choices)

    best = solve_at(_MAX_PRICE_EXPONENT)
    if best.bytes > limit:
        raise ValueError(
            f"plan: nothing fits in memory_limit={limit:.0f} bytes a device. The smallest plan "
            f"needs {math.ceil(best.bytes)}. Raise the limit to that, add devices, or use a "
            "smaller batch."
        )
    low, high = _MIN_PRICE_EXPONENT, _MAX_PRICE_EXPONENT
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        solution = solve_at(middle)
        if solution.bytes > limit:
            low = middle
        else:
            high = middle
            if solution.seconds < best.seconds:
                best = solution
    return best
