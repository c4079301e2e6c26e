"""Compares two dumps, iteration by iteration, up to their first difference."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pystate._common.text import listing
from pystate.comparison._naming import Names, renamer
from pystate.comparison._plot import Point
from pystate.comparison._recorded.distance import (
    Saved,
    TensorDistance,
    distance_between,
    have_same_bits,
)
from pystate.comparison._recorded.drift import DriftTracker
from pystate.comparison._recorded.result import Diff, DiffEntry
from pystate.debugger import DumpAnalyzer
from pystate.debugger._graph import MODULE_OUTPUT, Vertex
from pystate.debugger._recorded import RecordedRank

# The kind of tensor that a vertex holds, by its `op_type`. All other vertices are operations.
_KINDS = {
    "Parameter": "weight",
    "Buffer": "weight",
    "Input": "inputs",
    MODULE_OUTPUT: "output",
    "Gradient": "gradient",
}
_OPERATION = "operation"
_BY_OPERATIONS = (
    "One dump has no outputs of modules, as in format 1, so operations were compared by name."
)
_OTHER_STATE = "the model draws random numbers, and torch's generator began in another state. So "
_BY_THE_UPDATE = (
    " The weights and gradients of iteration {} agreed. Look at the optimizer's state and "
    "settings, the learning rate, clipping, and the other ranks' gradients."
)


class TensorPair(NamedTuple):
    """The same tensor of one iteration, from each of the two dumps."""

    kind: str
    name: str
    """The name in the first dump, without the prefix for its kind."""
    slot: int
    vertex: Vertex
    """The vertex in the second dump."""
    first: Saved
    second: Saved


class _AgreedIteration(NamedTuple):
    """What is remembered of the first dump's last iteration in which all values agreed."""

    number: int
    weights: dict[str, Saved]
    had_gradients: bool


def diff_dumps(first_path: Path, second_path: Path, names: Names, is_exact: bool) -> Diff:
    """Finds the first tensor that differs beyond rounding, or with `is_exact` in any bit."""
    diff = Diff()
    first, second = _ranks_of(first_path), _ranks_of(second_path)
    comparisons = [
        RankComparison(first[first_rank], second[second_rank], names, is_exact, diff)
        for first_rank, second_rank in _pair_numbers("ranks", first, second, diff.notes)
    ]
    first_iterations = next(iter(first.values())).iterations()
    second_iterations = next(iter(second.values())).iterations()
    for iterations in _pair_numbers("iterations", first_iterations, second_iterations, diff.notes):
        for comparison in comparisons:
            if (entry := comparison.compare(iterations)) is not None:
                entry.iteration = iterations[0]
                entry.rank = comparison.first.rank
                diff.differences.append(entry)
                return diff
    if not diff.compared:
        raise ValueError(
            f"{first_path} and {second_path} hold no tensor under the same name. See --names."
        )
    return diff


class RankComparison:
    """Compares one rank of each dump, and adds its counts, notes and points to `diff`.

    An argument `iterations` holds an iteration's number in the first dump and in the second.
    """

    def __init__(
        self, first: RecordedRank, second: RecordedRank, names: Names, is_exact: bool, diff: Diff
    ) -> None:
        self.first = first
        self.second = second
        self._is_exact = is_exact
        self._diff = diff
        self._drift = DriftTracker()
        self._previous: _AgreedIteration | None = None
        first_names, second_names = _tensor_names(first), _tensor_names(second)
        self._rename = renamer(names, first_names, second_names)
        self._has_module_outputs = _has_module_outputs(first) and _has_module_outputs(second)
        unpaired = {self._rename(name) for name in first_names} ^ second_names
        if not self._has_module_outputs:
            self._add_note(_BY_OPERATIONS)
        elif unpaired:
            self._add_note(f"Only one dump has {listing(sorted(unpaired), 8)}.")

    def compare(self, iterations: tuple[int, int]) -> DiffEntry | None:
        """Returns the first difference in this iteration, if there is one."""
        in_first, in_second = iterations
        if in_first not in self.first.iterations() or in_second not in self.second.iterations():
            return None
        all_pairs = list(self._pairs(iterations))
        first_scale, second_scale = self._facts("loss_scale", iterations)
        scale_ratio = first_scale / (second_scale or 1)
        pairs = self._pairs_to_judge(all_pairs)
        distances = [
            distance_between(pair.first, pair.second, scale_ratio if pair.kind == "gradient" else 1)
            for pair in pairs
        ]
        measured = list(zip(pairs, distances, strict=True))
        self._drift.begin_iteration([(pair.kind, distance) for pair, distance in measured])
        verdicts = [self._differs(pair, distance) for pair, distance in measured]
        self._diff.compared += len(pairs)
        self._diff.points = []
        for (pair, distance), differs in zip(measured, verdicts, strict=True):
            error = distance.relative() / max(distance.eps, self._drift.eps)
            self._diff.points.append(Point(pair.name, pair.kind, error, differs))
        if any(verdicts):
            pair, distance = measured[verdicts.index(True)]
            return self._describe(pair, distance, all_pairs, iterations)
        self._previous = _AgreedIteration(
            number=in_first,
            weights={pair.name: pair.first for pair in pairs if pair.kind == "weight"},
            had_gradients=any(pair.kind == "gradient" for pair in pairs),
        )
        return self._find_missing_gradient(iterations)

    def _pairs(self, iterations: tuple[int, int]) -> Iterator[TensorPair]:
        in_first, in_second = iterations
        partners = {
            (_kind_of(vertex), _bare_name(vertex)): vertex
            for vertex in self.second.vertices_in(in_second)
        }
        for vertex in self.first.vertices_in(in_first):
            kind, name = _kind_of(vertex), _bare_name(vertex)
            partner = partners.get((kind, self._renamed(name)))
            if partner is None or name.startswith(("Backward/", "Recomputed/")):
                continue
            for slot in range(min(len(vertex.outputs), len(partner.outputs))):
                first = _load(self.first, vertex, slot, in_first)
                second = _load(self.second, partner, slot, in_second)
                if first is None or second is None:
                    continue
                # Correct implementations differ in the shapes of later outputs and of operations.
                shape_may_differ = slot > 0 or kind == _OPERATION
                if first.shape == second.shape or not shape_may_differ:
                    yield TensorPair(kind, name, slot, partner, first, second)

    def _pairs_to_judge(self, pairs: list[TensorPair]) -> list[TensorPair]:
        """The pairs that can count as the first difference, in the order in which they arose."""
        if self._has_module_outputs:
            pairs = [pair for pair in pairs if pair.kind != _OPERATION]
        # An update comes before the next batch. In the first iteration, the batch comes first.
        order = {"weight": 0, "inputs": 1} if self._previous else {"inputs": 0, "weight": 1}
        return sorted(pairs, key=lambda pair: order.get(pair.kind, len(order)))

    def _renamed(self, name: str) -> str:
        """Renames the module's part of a vertex's name, which ends at a "/" or a "#"."""
        ends = (name.index(mark) for mark in "/#" if mark in name)
        end = min(ends, default=len(name))
        return self._rename(name[:end]) + name[end:]

    def _differs(self, pair: TensorPair, distance: TensorDistance) -> bool:
        if self._is_exact:
            return not have_same_bits(pair.first, pair.second)
        if pair.kind == "gradient":
            return self._drift.gradient_differs(pair.name, distance)
        if pair.kind == "inputs" or (pair.kind == "weight" and self._previous is None):
            return self._drift.input_differs(distance)
        before = self._previous.weights.get(pair.name) if self._previous else None
        if pair.vertex.op_type == "Parameter" and before is not None and distance.absolute:
            update_norm = distance_between(before, pair.first).absolute
            return self._drift.weight_differs(pair.name, distance, update_norm)
        return self._drift.activation_differs(distance)

    def _describe(
        self,
        pair: TensorPair,
        distance: TensorDistance,
        all_pairs: list[TensorPair],
        iterations: tuple[int, int],
    ) -> DiffEntry:
        if pair.kind in ("output", _OPERATION):
            return self._describe_output(pair, distance, all_pairs, iterations)
        subject = f"the gradient of {pair.name}" if pair.kind == "gradient" else pair.name
        entry = DiffEntry.of(pair.kind, pair.name, subject, distance)
        if pair.kind == "weight" and self._previous is not None:
            previous, current = self._previous.number, iterations[0]
            steps = [self.first.facts(number)["steps_before"] for number in (previous, current)]
            is_updated = pair.vertex.op_type == "Parameter" and steps[0] != steps[1]
            if is_updated and self._previous.had_gradients and previous == current - 1:
                entry.kind = "update"
                entry.message += _BY_THE_UPDATE.format(previous)
            else:
                entry.message += f" It still agreed in iteration {previous}."
        return entry

    def _describe_output(
        self,
        pair: TensorPair,
        distance: TensorDistance,
        all_pairs: list[TensorPair],
        iterations: tuple[int, int],
    ) -> DiffEntry:
        if pair.kind == _OPERATION:
            module = pair.name.rpartition("/")[0]
            subject = f"a result in {module}"
        else:
            module = pair.name.partition("#")[0]
            output = f"output {pair.slot}" if pair.slot else "the output"
            subject = f"{output} of {pair.name}"
        entry = DiffEntry.of("output", module, subject, distance)
        random_states = self._facts("random", iterations)
        if None not in random_states and random_states[0] != random_states[1]:
            entry.kind = "random state"
            entry.message = _OTHER_STATE + entry.message
        for operation in _operations_leading_to(pair, all_pairs):
            if self._has_similar_error(operation, distance):
                entry.op = operation.vertex.op_type
                frame = next((frame for frame in operation.vertex.stack if frame.file_path), None)
                if frame:
                    entry.file, entry.line = frame.file_path, frame.line_no
                break
        return entry

    def _has_similar_error(self, operation: TensorPair, output_distance: TensorDistance) -> bool:
        """Whether the operation's error is large enough to explain that of the output."""
        if self._is_exact:
            return not have_same_bits(operation.first, operation.second)
        relative = distance_between(operation.first, operation.second).relative()
        return relative > min(output_distance.relative(), 1) / 4

    def _find_missing_gradient(self, iterations: tuple[int, int]) -> DiffEntry | None:
        """Looks for a parameter that has a gradient in only one of the dumps."""
        first = self.first.vertices_in(iterations[0])
        second = self.second.vertices_in(iterations[1])
        first_gradients = {_bare_name(vertex) for vertex in first if vertex.op_type == "Gradient"}
        second_gradients = {_bare_name(vertex) for vertex in second if vertex.op_type == "Gradient"}
        second_parameters = {vertex.name for vertex in second if vertex.op_type == "Parameter"}
        for vertex in reversed(first):
            name = self._renamed(vertex.name)
            is_in_first = vertex.name in first_gradients
            if name in second_parameters and is_in_first != (name in second_gradients):
                dump = "first" if is_in_first else "second"
                message = f"only the {dump} run has a gradient for {vertex.name}."
                return DiffEntry("gradient", vertex.name, message)
        return None

    def _facts(self, key: str, iterations: tuple[int, int]) -> list[int]:
        """What each dump has recorded under `key` for this iteration."""
        return [self.first.facts(iterations[0])[key], self.second.facts(iterations[1])[key]]

    def _add_note(self, note: str) -> None:
        if note not in self._diff.notes:
            self._diff.notes.append(note)


def _operations_leading_to(pair: TensorPair, all_pairs: list[TensorPair]) -> list[TensorPair]:
    """The operations in which the error of `pair` may originate.

    For a module's output, these go back to the last output that agreed, since the error may come
    from the caller's code.
    """
    if pair.kind == _OPERATION:
        return [pair]
    operations: list[TensorPair] = []
    for earlier in all_pairs:
        if earlier is pair:
            break
        if earlier.kind == _OPERATION:
            operations.append(earlier)
        elif earlier.kind == "output" and earlier.vertex is not pair.vertex:
            operations.clear()
    return operations


def _ranks_of(path: Path) -> dict[int, RecordedRank]:
    sources = DumpAnalyzer(path)._sources
    ranks = {rank: source for rank, source in sources.items() if isinstance(source, RecordedRank)}
    if not any(rank.iterations() for rank in ranks.values()):
        raise ValueError(f"{path} holds no finished iteration that pystate has recorded.")
    return ranks


def _pair_numbers(
    what: str, in_first: Iterable[int], in_second: Iterable[int], notes: list[str]
) -> list[tuple[int, int]]:
    """Pairs ranks or iterations by number, or in order if none is shared, as after a resume."""
    first, second = list(in_first), list(in_second)
    pairs = [(number, number) for number in first if number in second]
    if not pairs:
        pairs = list(zip(first, second, strict=False))
    if first != second:
        compared = listing([f"{left} with {right}" for left, right in pairs], 6)
        notes.append(
            f"The first dump has the {what} {listing(first, 6)}, and the second has "
            f"{listing(second, 6)}. Compared: {compared}."
        )
    return pairs


def _load(rank: RecordedRank, vertex: Vertex, slot: int, iteration: int) -> Saved | None:
    """The tensor, or its summary if the dump holds only summaries. None if it was not recorded."""
    if not rank.keeps_values:
        return rank.summary(vertex, slot, iteration)
    found = rank.find(rank.graphs[0], vertex, slot, iteration)
    return None if found is None else found[0]


def _tensor_names(rank: RecordedRank) -> set[str]:
    """The names of the weights, the inputs and the called modules."""
    vertices = rank.graphs[0].vertices
    return {_bare_name(vertex).partition("#")[0] for vertex in vertices if vertex.op_type in _KINDS}


def _has_module_outputs(rank: RecordedRank) -> bool:
    return any(vertex.op_type == MODULE_OUTPUT for vertex in rank.graphs[0].vertices)


def _kind_of(vertex: Vertex) -> str:
    return _KINDS.get(vertex.op_type, _OPERATION)


def _bare_name(vertex: Vertex) -> str:
    """The vertex's name without the prefix that inputs, outputs and gradients have."""
    has_prefix = _kind_of(vertex) in ("inputs", "output", "gradient")
    return vertex.name.partition("/")[2] if has_prefix else vertex.name
