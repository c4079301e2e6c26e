"""Explains why a weight of a recorded run does not learn, with the rules and texts of `watch`."""

from collections import deque
from dataclasses import dataclass, field

import torch

from pystate._common import stall_words as words
from pystate._common.alert_kinds import NO_GRADIENT, NOT_IN_OPTIMIZER, UPDATE_LOST, ZERO_GRADIENT
from pystate._common.model_index import owner_of
from pystate.debugger._graph import Vertex
from pystate.debugger._recorded import RecordedRank

_UNCHANGED = "No optimizer step has changed it."


@dataclass
class WeightHistory:
    """What the recorded iterations show of one trained parameter."""

    vertex: Vertex
    dtype: torch.dtype
    is_matrix: bool
    magnitude: float = 0.0
    """The mean absolute value, in the last iteration."""
    moved: dict[int, bool] = field(default_factory=dict)
    """Whether it has changed, for each iteration with an optimizer step since the previous one."""
    has_zero_gradient: dict[int, bool] = field(default_factory=dict)
    """Whether its gradient is all zero, for each iteration that has one."""


class StallJudge:
    """Decides which weights of one rank have stalled, and why."""

    def __init__(self, rank: RecordedRank, histories: list[WeightHistory]) -> None:
        self._rank = rank
        vertices = rank.graphs[0].vertices
        self._names = {vertex.name for vertex in vertices}
        self._scopes = {vertex.scope for vertex in vertices if vertex.kind == "operator"}
        self._experts = words.routed_experts(
            (history.vertex.name for history in histories),
            (one.vertex.name for one in histories if not all(one.has_zero_gradient.values())),
        )
        # Behind zero-initialized layers, the gradient reaches one more layer with each step.
        self._gradients_are_starting = any(
            list(history.has_zero_gradient.values())[-2:] == [True, False] for history in histories
        )
        # Two matrices of zeros in a product keep each other's gradient at zero.
        zero_matrices = [
            history.vertex
            for history in histories
            if history.is_matrix and _gradient_is_always_zero(history) and not history.magnitude
        ]
        self._zero_factors = set(zero_matrices) if len(zero_matrices) > 1 else set()

    def judge(self, history: WeightHistory) -> tuple[str, str] | None:
        """The alert kind and its cause if the weight has stalled, or else None."""
        if not history.moved:
            return None
        name = history.vertex.name
        facts = self._rank.facts(max(history.moved))
        has_moved = any(history.moved.values())
        is_expert = name in self._experts
        if name in facts["at_rate_zero"]:
            return None
        if f"Gradients/{name}" not in self._names:
            if has_moved or is_expert:
                return None
            return NO_GRADIENT, self._why_no_gradient(history.vertex)
        has_no_optimizer = facts["not_held"] is not None and name in facts["not_held"]
        # This check ignores `has_moved`, since weight decay moves a weight whose gradient is zero.
        if _gradient_is_always_zero(history) and not has_no_optimizer:
            is_early = self._gradients_are_starting and facts["steps_before"] < words.PATIENCE
            if is_early or is_expert or not history.is_matrix:
                return None
            is_factor = history.vertex in self._zero_factors
            return ZERO_GRADIENT, words.ZERO_FACTORS if is_factor else words.ZERO_UNEXPLAINED
        if has_moved:
            return None
        if has_no_optimizer:
            return NOT_IN_OPTIMIZER, f"No optimizer that has stepped holds it. {words.NOT_HELD}"
        if facts["not_held"] is None and history.dtype not in words.HALF_DTYPES:
            return (
                NOT_IN_OPTIMIZER,
                f"{_UNCHANGED} The dump does not say who holds it. {words.NOT_HELD}",
            )
        if history.dtype not in words.HALF_DTYPES:
            return None  # Its updates are too small to matter, as early in a warm-up.
        return (
            UPDATE_LOST,
            f"{_UNCHANGED} {words.update_lost(None, history.magnitude, history.dtype)}",
        )

    def _why_no_gradient(self, weight: Vertex) -> str:
        """Follow the weight's uses forward, to find where the backward pass stops."""
        if not weight.consumers:
            is_called = (owner_of(weight.name) or "(model)") in self._scopes
            return words.NEVER_USED if is_called else words.NEVER_CALLED
        pending = deque(weight.consumers)
        seen = set(weight.consumers)
        last = weight
        while pending:
            last = pending.popleft()
            if f"Backward/{last.name}" in self._scopes:
                return words.cut_off(f"before {_location_of(last)}")
            users = [user for user in last.consumers if not user.name.startswith("Backward/")]
            pending += [user for user in users if user not in seen]
            seen.update(users)
        return words.cut_off(f"at or after {_location_of(last)}")


def _gradient_is_always_zero(history: WeightHistory) -> bool:
    return len(history.has_zero_gradient) > 1 and all(history.has_zero_gradient.values())


def _location_of(vertex: Vertex) -> str:
    frame = next((frame for frame in vertex.stack if frame.file_path), None)
    return vertex.name + ("" if frame is None else f" ({frame.file_path}:{frame.line_no})")
