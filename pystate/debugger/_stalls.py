"""Why a weight of a recorded run does not learn, by the rules and in the words of `watch`."""

from collections import deque
from dataclasses import dataclass, field

import torch

from pystate._common.model_index import owner_of
from pystate.debugger._graph import Vertex
from pystate.debugger._recorded import RecordedRank
from pystate.monitor._alerts import words
from pystate.monitor._alerts.alert import NO_GRADIENT, NOT_IN_OPTIMIZER, UPDATE_LOST, ZERO_GRADIENT

_UNCHANGED = "No optimizer step has changed it."


@dataclass
class WeightCourse:
    """What the recorded iterations show of one trained parameter."""

    vertex: Vertex
    dtype: torch.dtype
    is_matrix: bool
    magnitude: float = 0.0
    """The mean, in the last iteration."""
    moved: dict[int, bool] = field(default_factory=dict)
    """For each iteration that has an optimizer's step between it and the one before."""
    has_zero_gradient: dict[int, bool] = field(default_factory=dict)


class StallJudge:
    """For the weights of one rank."""

    def __init__(self, rank: RecordedRank, courses: list[WeightCourse]) -> None:
        self._rank, vertices = rank, rank.graphs[0].vertices
        self._names = {one.name for one in vertices}
        self._scopes = {one.scope for one in vertices if one.kind == "operator"}
        # Layers that start at zero let the gradient through one by one, a step for each.
        self._is_waking = any(
            list(one.has_zero_gradient.values())[-2:] == [True, False] for one in courses
        )
        zeros = [x for x in courses if x.is_matrix and _is_always_zero(x) and not x.magnitude]
        self._zero_factors = {one.vertex for one in zeros} if zeros[1:] else set()

    def judge(self, course: WeightCourse) -> tuple[str, str] | None:
        """The kind and the cause."""
        if not course.moved:
            return None
        name, facts = course.vertex.name, self._rank.facts(max(course.moved))
        has_moved, is_routed = any(course.moved.values()), words.is_expert(name)
        if name in facts["at_rate_zero"]:
            return None
        if f"Gradients/{name}" not in self._names:
            return None if has_moved or is_routed else (NO_GRADIENT, self._why_none(course.vertex))
        is_stray = facts["not_held"] is not None and name in facts["not_held"]
        if _is_always_zero(course) and not is_stray:  # Weight decay may move it all the same.
            is_early = self._is_waking and facts["steps_before"] < words.PATIENCE
            if is_early or is_routed or not course.is_matrix:
                return None
            is_factor = course.vertex in self._zero_factors
            return ZERO_GRADIENT, words.ZERO_FACTORS if is_factor else words.ZERO_UNEXPLAINED
        if has_moved:
            return None
        if is_stray:
            return NOT_IN_OPTIMIZER, f"No optimizer that has stepped holds it. {words.NOT_HELD}"
        if facts["not_held"] is None and course.dtype not in words.HALF_DTYPES:
            return (
                NOT_IN_OPTIMIZER,
                f"{_UNCHANGED} The dump does not say who holds it. {words.NOT_HELD}",
            )
        if course.dtype not in words.HALF_DTYPES:
            return None  # Its updates are too small to matter, as early in a warm-up.
        return (
            UPDATE_LOST,
            f"{_UNCHANGED} {words.update_lost(None, course.magnitude, course.dtype)}",
        )

    def _why_none(self, weight: Vertex) -> str:
        if not weight.consumers:
            is_called = (owner_of(weight.name) or "(model)") in self._scopes
            return words.NEVER_USED if is_called else words.NEVER_CALLED
        waiting, seen, last = deque(weight.consumers), set(weight.consumers), weight
        while waiting:
            last = waiting.popleft()
            if f"Backward/{last.name}" in self._scopes:
                return words.cut_off(f"before {_place_of(last)}")
            later = [x for x in last.consumers if not x.name.startswith("Backward/")]
            waiting += [one for one in later if one not in seen]
            seen.update(later)
        return words.cut_off(f"at or after {_place_of(last)}")


def _is_always_zero(course: WeightCourse) -> bool:
    return len(course.has_zero_gradient) > 1 and all(course.has_zero_gradient.values())


def _place_of(vertex: Vertex) -> str:
    frame = next((one for one in vertex.stack if one.file_path), None)
    return vertex.name + ("" if frame is None else f" ({frame.file_path}:{frame.line_no})")
