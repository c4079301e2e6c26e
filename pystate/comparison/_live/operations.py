"""Inside a guilty module: the operation at which the two models' sequences part."""

from collections import defaultdict
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.nested import tensors_in
from pystate._common.text import listing
from pystate._common.tracing import OpLocation, named_arguments
from pystate.comparison._live.leaves import fits, leaves_of
from pystate.comparison._live.runs import CallTracer, Key, ModelRun
from pystate.kernels._backend import difference_of

# These move values without changing them, and each layout and dtype needs others.
_MOVES = {"_to_copy", "clone", "copy_", "_unsafe_view", "lift_fresh_copy", "_local_scalar_dense"}
_PLAIN_NAMES = {(name, "other"): "second operand" for name in ("add", "sub", "mul", "div")}
_PLAIN_NAMES["bernoulli", "p"] = "chance of keeping an element"


class Operation(NamedTuple):
    name: str
    site: OpLocation
    settings: dict[str, Any]
    result: Tensor
    calls_before: int
    """So many calls had begun when it ran."""


class Culprit(NamedTuple):
    site: OpLocation | None
    details: list[str]


class OperationLog(CallTracer):
    def __init__(self, run: ModelRun, wanted: Collection[tuple[Key, str]]) -> None:
        super().__init__(run, wanted)
        self.operations: dict[tuple[Key, str], list[Operation]] = defaultdict(list)

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result, name, run = func(*args, **kwargs), func.overloadpacket.__name__, self.followed
        owner = run.owner_now()
        is_computed = not (func.is_view or name in _MOVES or "empty" in name)
        if owner is not None and owner in self.wanted and is_computed:
            given = named_arguments(func, args, kwargs).items()
            settings = {key: x for key, x in given if not tensors_in(x) and not _is_placement(x)}
            for first in list(leaves_of(result).values())[:1]:
                facts = settings, first.detach().clone(), len(run.calls)
                self.operations[owner].append(Operation(name.rstrip("_"), site, *facts))
        return result


def find_culprit(theirs: list[Operation], ours: list[Operation], least: float) -> Culprit:
    """`least` is the smallest relative error of an operation's result that counts."""
    first, second = ([(x.name, x.result.shape) for x in one] for one in (theirs, ours))
    unaligned: tuple[list[Operation], list[Operation]] = [], []
    for tag, *ends in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        parts = theirs[ends[0] : ends[1]], ours[ends[2] : ends[3]]
        if tag != "equal":
            unaligned = unaligned[0] + parts[0], unaligned[1] + parts[1]
            continue
        for other, own in zip(*parts, strict=True):
            if not fits(other.result, own.result):
                continue
            if difference_of(other.result, own.result).relative > least:
                changes = _changed_settings(other, own)
                is_itself = changes or not any(unaligned)
                return Culprit(own.site, changes) if is_itself else _parting(*unaligned, own)
            if own.result.is_floating_point() and own.result.ndim:  # A constant proves nothing.
                unaligned = [], []
    return _parting(*unaligned, None) if any(unaligned) else Culprit(None, [])


def _parting(theirs: list[Operation], ours: list[Operation], later: Operation | None) -> Culprit:
    def describe(operations: list[Operation]) -> str:
        file, line = operations[0].site.line if operations else (None, None)
        names = listing([one.name for one in operations], 6) or "nothing"
        return names + (f" ({file}:{line})" if file and operations is theirs else "")

    first = next(iter(ours), later)
    words = f"The sequences part here: it runs {describe(ours)}, the reference {describe(theirs)}."
    return Culprit(first and first.site, [words])


def _changed_settings(theirs: Operation, ours: Operation) -> list[str]:
    return [
        f"Its {_PLAIN_NAMES.get((ours.name, key), key)} is {value!r:.60}, "
        f"but {theirs.settings[key]!r:.60} in the reference."
        for key, value in ours.settings.items()
        if key in theirs.settings and repr(value) != repr(theirs.settings[key])
    ]


def _is_placement(value: Any) -> bool:
    return isinstance(value, (torch.dtype, torch.device, torch.layout, torch.memory_format))
