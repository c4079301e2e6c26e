"""Compares two dumps, iteration by iteration, until they part."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pystate._common.text import listing
from pystate.comparison._naming import Names, renamer
from pystate.comparison._plot import Point
from pystate.comparison._recorded.drift import Drift
from pystate.comparison._recorded.gaps import Gap, Saved, gap_between, have_same_bits
from pystate.comparison._recorded.result import Diff, Parting
from pystate.debugger import DumpAnalyzer
from pystate.debugger._graph import MODULE_OUTPUT, Vertex
from pystate.debugger._recorded import RecordedRank

_KINDS = {
    **dict.fromkeys(["Parameter", "Buffer"], "weight"),
    **{"Input": "inputs", MODULE_OUTPUT: "output", "Gradient": "gradient"},
}
_OPERATION = "operation"
_BY_OPERATIONS = (
    "One has no outputs of modules, as in format 1, so operations were compared by name."
)
_OTHER_STATE = "the model draws random numbers, and torch's generator began in another state. So "
_BY_THE_UPDATE = (
    " The weights and gradients of iteration {} agreed. Look at the optimizer's state and "
    "settings, the rate, clipping, and the other ranks' gradients."
)


class Pair(NamedTuple):
    kind: str
    name: str
    """Without the folder of its kind, as in the first dump."""
    slot: int
    vertex: Vertex
    """The second dump's."""
    first: Saved
    second: Saved


def diff_dumps(first: Path, second: Path, names: Names, is_exact: bool) -> Diff:
    diff, (ours, theirs) = Diff(), map(_ranks_of, (first, second))
    ranks = _in_common("ranks", ours, theirs, diff.notes)
    courses = [Course(ours[a], theirs[b], names, is_exact, diff) for a, b in ranks]
    numbers = [next(iter(one.values())).iterations() for one in (ours, theirs)]
    for iterations in _in_common("iterations", numbers[0], numbers[1], diff.notes):
        for course in courses:
            if (parting := course.compare(*iterations)) is not None:
                parting.iteration, parting.rank = iterations[0], course.first.rank
                diff.partings.append(parting)
                return diff
    if not diff.compared:
        raise ValueError(f"{first} and {second} hold no tensor under the same name. See --names.")
    return diff


@dataclass
class Course:
    """One rank of each run."""

    first: RecordedRank
    second: RecordedRank
    names: Names
    is_exact: bool
    diff: Diff
    _drift: Drift = field(default_factory=Drift)
    _earlier: tuple[int, dict[str, Saved], bool] | None = None
    """The last iteration, its weights, and whether it had gradients."""

    def __post_init__(self) -> None:
        vertices = [one.graphs[0].vertices for one in (self.first, self.second)]
        own = [
            {_own_name(one).partition("#")[0] for one in x if one.op_type in _KINDS}
            for x in vertices
        ]
        self._rename: Callable[[str], str] = renamer(self.names, *own)
        self._has_outputs = all(any(x.op_type == MODULE_OUTPUT for x in one) for one in vertices)
        lonely = {self._rename(name) for name in own[0]} ^ own[1]
        if not self._has_outputs:
            self._note(_BY_OPERATIONS)
        elif lonely:
            self._note(f"Only one has {listing(sorted(lonely), 8)}.")

    def compare(self, ours: int, theirs: int) -> Parting | None:
        if ours not in self.first.iterations() or theirs not in self.second.iterations():
            return None
        pairs, scales = list(self._pairs(ours, theirs)), self._facts("loss_scale", ours, theirs)
        judged = [one for one in pairs if one.kind != _OPERATION or not self._has_outputs]
        # An update comes before the next batch. In the first iteration, the batch comes first.
        order = ["weight", "inputs"] if self._earlier else ["inputs", "weight"]
        judged.sort(key=lambda x: order.index(x.kind) if x.kind in order else len(order))
        factor = scales[0] / (scales[1] or 1)
        gaps = [
            gap_between(x.first, x.second, factor if x.kind == "gradient" else 1) for x in judged
        ]
        self._drift.begin([(one.kind, gap) for one, gap in zip(judged, gaps, strict=True)])
        verdicts = [self._differs(one, gap) for one, gap in zip(judged, gaps, strict=True)]
        self.diff.compared += len(judged)
        self.diff.points = [
            Point(one.name, one.kind, gap.relative() / max(gap.eps, self._drift.eps), differs)
            for one, gap, differs in zip(judged, gaps, verdicts, strict=True)
        ]
        if any(verdicts):
            place = verdicts.index(True)
            return self._describe(judged[place], gaps[place], pairs, ours, theirs)
        weights = {one.name: one.first for one in judged if one.kind == "weight"}
        self._earlier = ours, weights, any(one.kind == "gradient" for one in judged)
        return self._missing_gradient(ours, theirs)

    def _pairs(self, ours: int, theirs: int) -> Iterator[Pair]:
        others = {(_kind_of(x), _own_name(x)): x for x in self.second.vertices_in(theirs)}
        for vertex in self.first.vertices_in(ours):
            kind, name = _kind_of(vertex), _own_name(vertex)
            if (other := others.get((kind, self._renamed(name)))) is None:
                continue
            if name.startswith(("Backward/", "Recomputed/")):
                continue
            for slot in range(min(len(vertex.outputs), len(other.outputs))):
                first = _saved(self.first, vertex, slot, ours)
                second = _saved(self.second, other, slot, theirs)
                if first is None or second is None:
                    continue
                # Later outputs and the operations inside differ between right implementations.
                if first.shape == second.shape or not (slot or kind == _OPERATION):
                    yield Pair(kind, name, slot, other, first, second)

    def _renamed(self, name: str) -> str:
        ends = (name.index(mark) for mark in "/#" if mark in name)
        end = min(ends, default=len(name))
        return self._rename(name[:end]) + name[end:]

    def _differs(self, pair: Pair, gap: Gap) -> bool:
        if self.is_exact:
            return not have_same_bits(pair.first, pair.second)
        if pair.kind == "gradient":
            return self._drift.in_gradient(pair.name, gap)
        if pair.kind == "inputs" or (pair.kind == "weight" and self._earlier is None):
            return self._drift.in_given(gap)
        before = self._earlier[1].get(pair.name) if self._earlier else None
        if pair.vertex.op_type == "Parameter" and before is not None and gap.distance:
            return self._drift.in_weight(pair.name, gap, gap_between(before, pair.first).distance)
        return self._drift.in_forward(gap)

    def _describe(self, pair: Pair, gap: Gap, pairs: list[Pair], ours: int, theirs: int) -> Parting:
        kind, name = pair.kind, pair.name
        if kind in ("output", _OPERATION):
            return self._describe_output(pair, gap, pairs, self._facts("random", ours, theirs))
        subject = f"the gradient of {name}" if kind == "gradient" else name
        parting = Parting.of(kind, name, subject, gap)
        if kind == "weight" and self._earlier is not None:
            earlier, _, had_gradients = self._earlier
            steps = [self.first.facts(one)["steps_before"] for one in (earlier, ours)]
            is_updated = pair.vertex.op_type == "Parameter" and steps[0] != steps[1]
            if is_updated and had_gradients and earlier == ours - 1:
                parting.kind = "update"
                parting.message += _BY_THE_UPDATE.format(earlier)
            else:
                parting.message += f" It still agreed in iteration {earlier}."
        return parting

    def _describe_output(
        self, pair: Pair, gap: Gap, pairs: list[Pair], random: list[int]
    ) -> Parting:
        module = (
            pair.name.rpartition("/")[0] if pair.kind == _OPERATION else pair.name.partition("#")[0]
        )
        what = (
            "a result in"
            if pair.kind == _OPERATION
            else f"output {pair.slot} of"
            if pair.slot
            else "the output of"
        )
        parting = Parting.of(
            "output", module, f"{what} {pair.name if pair.kind == 'output' else module}", gap
        )
        if None not in random and random[0] != random[1]:
            parting.kind, parting.message = "random state", _OTHER_STATE + parting.message
        # The error may have been born in the caller's code, since the last output that agreed.
        place = next(number for number, one in enumerate(pairs) if one is pair)
        agreed = (
            n
            for n in range(place, 0, -1)
            if pairs[n - 1].kind == "output" and pairs[n - 1].vertex is not pair.vertex
        )
        start = place if pair.kind == _OPERATION else next(agreed, 0)
        for one in (x for x in pairs[start : place + 1] if x.kind == _OPERATION):
            if self._is_as_far_off(one, gap):
                frame = next((x for x in one.vertex.stack if x.file_path), None)
                parting.op = one.vertex.op_type
                parting.file, parting.line = (
                    (frame.file_path, frame.line_no) if frame else (None, None)
                )
                break
        return parting

    def _is_as_far_off(self, pair: Pair, gap: Gap) -> bool:
        if self.is_exact:
            return not have_same_bits(pair.first, pair.second)
        return gap_between(pair.first, pair.second).relative() > min(gap.relative(), 1) / 4

    def _missing_gradient(self, ours: int, theirs: int) -> Parting | None:
        both = self.first.vertices_in(ours), self.second.vertices_in(theirs)
        trained = [{_own_name(x): None for x in one if x.op_type == "Gradient"} for one in both]
        known = {x.name for x in both[1] if x.op_type == "Parameter"}
        for vertex in reversed(both[0]):
            name = self._renamed(vertex.name)
            if name in known and (vertex.name in trained[0]) != (name in trained[1]):
                side = "second" if name in trained[1] else "first"
                return Parting(
                    "gradient", vertex.name, f"only the {side} has one for {vertex.name}."
                )
        return None

    def _facts(self, key: str, ours: int, theirs: int) -> list[int]:
        return [self.first.facts(ours)[key], self.second.facts(theirs)[key]]

    def _note(self, words: str) -> None:
        self.diff.notes += [] if words in self.diff.notes else [words]


def _ranks_of(path: Path) -> dict[int, RecordedRank]:
    sources = DumpAnalyzer(path)._sources
    ranks = {number: one for number, one in sources.items() if isinstance(one, RecordedRank)}
    if not any(one.iterations() for one in ranks.values()):
        raise ValueError(f"{path} holds no finished iteration that pystate has recorded.")
    return ranks


def _in_common(
    what: str, ours: Iterable[int], theirs: Iterable[int], notes: list[str]
) -> list[tuple[int, int]]:
    """Without a number in common, as after a resume, they are paired in order."""
    first, second = list(ours), list(theirs)
    pairs = [(one, one) for one in first if one in second] or list(zip(first, second, strict=False))
    if first != second:
        lists = (listing(x, 6) for x in (first, second, [f"{a} with {b}" for a, b in pairs]))
        notes.append("They have the {} {} and {}. Compared: {}.".format(what, *lists))
    return pairs


def _saved(rank: RecordedRank, vertex: Vertex, slot: int, iteration: int) -> Saved | None:
    if not rank.keeps_values:
        return rank.summary(vertex, slot, iteration)
    found = rank.find(rank.graphs[0], vertex, slot, iteration)
    return None if found is None else found[0]


def _kind_of(vertex: Vertex) -> str:
    return _KINDS.get(vertex.op_type, _OPERATION)


def _own_name(vertex: Vertex) -> str:
    has_folder = _kind_of(vertex) in ("inputs", "output", "gradient")
    return vertex.name.partition("/")[2] if has_folder else vertex.name
