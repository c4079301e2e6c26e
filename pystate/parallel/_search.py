"""Finds the cheapest choices under the settings and a memory limit."""

import math
from collections.abc import Hashable, Mapping
from functools import partial

from pystate.parallel._cluster import Cluster
from pystate.parallel._costs import own_seconds
from pystate.parallel._graph import Op, OpGraph
from pystate.parallel._layouts import Layout, Mesh
from pystate.parallel._problem import Domains, Problem, Solution, kind_of, must_follow
from pystate.parallel._settings import SearchSettings
from pystate.parallel._strategies import Choice, candidates, data_parallel_choices, even_sample

_BISECTIONS = 12
# Prices of a byte, as powers of two of the fastest plan's seconds per byte. At the dearest, time
# only breaks ties.
_CHEAPEST, _DEAREST = -14.0, 30.0


def all_candidates(
    graph: OpGraph, mesh: Mesh, settings: SearchSettings
) -> dict[Op, tuple[Choice, ...]]:
    by_kind: dict[Hashable, tuple[Choice, ...]] = {}
    for op in graph.ops:
        if kind_of(op) not in by_kind:
            by_kind[kind_of(op)] = candidates(op, mesh, settings)
    return {op: by_kind[kind_of(op)] for op in graph.ops}


def sampled(domains: Domains, mesh: Mesh, cluster: Cluster, epsilon: float) -> Domains:
    result = dict(domains)
    for op, choices in domains.items():
        if op.role == "call":
            ranked = sorted(choices, key=partial(own_seconds, op, mesh=mesh, cluster=cluster))
            result[op] = even_sample(ranked, epsilon)
    return result


def data_parallel(graph: OpGraph, mesh: Mesh, cluster: Cluster) -> Solution:
    fixed = {op: (choice,) for op, choice in data_parallel_choices(graph, mesh).items()}
    return Problem(
        graph, all_candidates(graph, mesh, SearchSettings()) | fixed, mesh, cluster
    ).solve()


def search(
    graph: OpGraph,
    mesh: Mesh,
    cluster: Cluster,
    settings: SearchSettings,
    baseline: Solution,
    memory_limit: float | None,
) -> Solution:
    follow = settings.elementwise_op_strategy_follow
    domains: Domains
    domains = full = all_candidates(graph, mesh, settings)
    if settings.enable_algo_approxi:
        domains = sampled(full, mesh, cluster, settings.algo_approxi_epsilon)
    problem = Problem(graph, domains, mesh, cluster, follow)
    best = problem.solve(fallback=baseline.choices)
    if math.isinf(best.seconds):
        # The samples at the two ends of a bound edge have no layout in common.
        bound = [(x, op) for op in graph.ops for x in op.inputs if must_follow(x, op)]
        domains = {**domains, **{op: full[op] for edge in bound for op in edge}}
        problem = Problem(graph, domains, mesh, cluster, follow)
        best = problem.solve()
    if any(len(domains[op]) < len(full[op]) for op in graph.ops):
        best = best._replace(exact=False)
    if memory_limit is None or best.bytes <= memory_limit:
        return best
    return _fit(problem, best, memory_limit)._replace(exact=False)


def search_around(
    graph: OpGraph, mesh: Mesh, cluster: Cluster, layouts: Mapping[str, Layout], price: float
) -> dict[Op, Choice]:
    """For a call that was not planned, with the parameters staying where they are.

    The settings do not apply: a short batch may be impossible to spread over all devices.
    """
    domains = all_candidates(graph, mesh, SearchSettings(fully_use_devices=False))
    for op in graph.ops:
        if op.role == "parameter":
            if op.written and layouts[op.source] not in domains[op]:
                raise ValueError(
                    f"This call writes to {op.source} in place, but the plan has cut it. "
                    "Make the plan with a call like this one."
                )
            domains[op] = (layouts[op.source],)
    fallback = data_parallel_choices(graph, mesh)
    return Problem(graph, domains, mesh, cluster).solve(price, fallback).choices


def _fit(problem: Problem, fastest: Solution, limit: float) -> Solution:
    """Raises the price of memory until the plan fits. A faster one that fits may be missed."""

    def at(exponent: float) -> Solution:
        return problem.solve(2**exponent * (fastest.seconds or 1) / fastest.bytes, fastest.choices)

    best = at(_DEAREST)
    if best.bytes > limit:
        raise ValueError(
            f"plan: nothing fits in memory_limit={limit:.0f} bytes a device. The smallest plan "
            f"needs {math.ceil(best.bytes)}. Raise the limit to that, add devices, or use a "
            "smaller batch."
        )
    low, high = _CHEAPEST, _DEAREST
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if (found := at(middle)).bytes > limit:
            low = middle
        else:
            high, best = middle, min(best, found, key=lambda one: one.seconds)
    return best
