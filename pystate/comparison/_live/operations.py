"""Logs the operations inside a module that differs, and finds the first one that is to blame."""

from collections import defaultdict
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.nested import tensors_in
from pystate._common.text import listing
from pystate._common.tracing import OpLocation, named_arguments
from pystate.comparison._live.leaves import are_comparable, leaves_of
from pystate.comparison._live.runs import CallKey, CallTracer, ModelRun
from pystate.kernels._backend import difference_of

# These only copy values, and which of them run depends on the layout and the dtype.
_COPIES = {"_to_copy", "clone", "copy_", "_unsafe_view", "lift_fresh_copy", "_local_scalar_dense"}
# The report's words for some arguments, by the names of the operation and the argument.
_ARGUMENT_LABELS = {(name, "other"): "second operand" for name in ("add", "sub", "mul", "div")}
_ARGUMENT_LABELS["bernoulli", "p"] = "chance of keeping an element"


class Operation(NamedTuple):
    """One logged operation."""

    name: str
    site: OpLocation
    settings: dict[str, Any]
    """Its arguments, except for tensors, dtypes, devices and layouts."""
    result: Tensor
    calls_before: int
    """How many module calls had begun when it ran."""


class Culprit(NamedTuple):
    """The operation to blame for a divergence, if one was found, and sentences that explain it."""

    site: OpLocation | None
    details: list[str]


class OperationLog(CallTracer):
    """Logs each operation that computes something, with a copy of its first result."""

    def __init__(self, model_run: ModelRun, wanted: Collection[tuple[CallKey, str]]) -> None:
        super().__init__(model_run, wanted)
        self.operations: dict[tuple[CallKey, str], list[Operation]] = defaultdict(list)

    def run(
        self, site: OpLocation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        owner = self.model_run.current_owner()
        computes = not (func.is_view or name in _COPIES or "empty" in name)
        if owner is not None and owner in self.wanted and computes:
            settings = {
                key: value
                for key, value in named_arguments(func, args, kwargs).items()
                if not tensors_in(value) and not _is_tensor_option(value)
            }
            first = next(iter(leaves_of(result).values()), None)
            if first is not None:
                copy = first.detach().clone()
                calls_before = len(self.model_run.calls)
                operation = Operation(name.rstrip("_"), site, settings, copy, calls_before)
                self.operations[owner].append(operation)
        return result


def find_culprit(
    reference: list[Operation], candidate: list[Operation], threshold: float
) -> Culprit:
    """Aligns two logs, and finds the first result whose relative error is above `threshold`.

    If the models have run different operations since their last equal result, those operations are
    blamed instead, unless the differing operation itself has other settings.
    """
    matcher = SequenceMatcher(None, _signatures(reference), _signatures(candidate), autojunk=False)
    only_in_reference: list[Operation] = []
    only_in_candidate: list[Operation] = []
    for tag, reference_start, reference_end, start, end in matcher.get_opcodes():
        reference_block = reference[reference_start:reference_end]
        candidate_block = candidate[start:end]
        if tag != "equal":
            only_in_reference += reference_block
            only_in_candidate += candidate_block
            continue
        for expected, actual in zip(reference_block, candidate_block, strict=True):
            if not are_comparable(expected.result, actual.result):
                continue
            if difference_of(expected.result, actual.result).relative > threshold:
                changes = _changed_settings(expected, actual)
                if changes or not (only_in_reference or only_in_candidate):
                    return Culprit(actual.site, changes)
                return _blame_unmatched(only_in_reference, only_in_candidate, actual)
            # An equal result clears the operations before it, but an equal constant proves nothing.
            if actual.result.is_floating_point() and actual.result.ndim:
                only_in_reference, only_in_candidate = [], []
    if only_in_reference or only_in_candidate:
        return _blame_unmatched(only_in_reference, only_in_candidate, None)
    return Culprit(None, [])


def _signatures(operations: list[Operation]) -> list[tuple[str, torch.Size]]:
    return [(operation.name, operation.result.shape) for operation in operations]


def _blame_unmatched(
    reference: list[Operation], candidate: list[Operation], next_operation: Operation | None
) -> Culprit:
    """Blames the candidate's first unmatched operation, or `next_operation` if it has none."""

    def names_of(operations: list[Operation]) -> str:
        return listing([operation.name for operation in operations], 6) or "nothing"

    file, line = reference[0].site.line if reference else (None, None)
    where = f" ({file}:{line})" if file else ""
    detail = (
        f"The operations differ from here: the candidate runs {names_of(candidate)}, where the "
        f"reference runs {names_of(reference)}{where}."
    )
    blamed = candidate[0] if candidate else next_operation
    return Culprit(None if blamed is None else blamed.site, [detail])


def _changed_settings(expected: Operation, actual: Operation) -> list[str]:
    return [
        f"Its {_ARGUMENT_LABELS.get((actual.name, key), key)} is {value!r:.60}, "
        f"but {expected.settings[key]!r:.60} in the reference."
        for key, value in actual.settings.items()
        if key in expected.settings and repr(value) != repr(expected.settings[key])
    ]


def _is_tensor_option(value: Any) -> bool:
    return isinstance(value, (torch.dtype, torch.device, torch.layout, torch.memory_format))
