"""What a tape consists of: calls, whose arguments are earlier results or come from outside."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pystate._common.lines import NO_LINE, Line
from pystate._common.nested import Children, walk
from pystate.monitor._live.containers import Outline, stored_children
from pystate.monitor._live.copies import Copy

ResultPath = tuple[Hashable, ...]
_MOST_VALUES_IN_A_RESULT = 2000


@dataclass(eq=False)
class TapeEntry:
    """One call: of a torch function, or of a module, a compiled function or a custom Function.

    An entry lives as long as something that depends on it does. So the entries of an evaluation
    die with its tensors, and only those that lead to a backward last until the update.
    """

    number: int
    function: Any
    """None once the entry has been dropped."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    sources: list["TapeEntry | ExternalValue"] = field(default_factory=list)
    """What it reads, and the latest in-place writes to that."""
    line: Line = NO_LINE
    own_line: Line = NO_LINE
    module: str | None = None
    """The module whose code made the call, if that is known."""
    grad_enabled: bool = True
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    random: dict[str, Any] | None = None
    devices: list[torch.device] = field(default_factory=list)
    """Those whose generators `random` covers."""
    generator: tuple[torch.device, Tensor] | None = None
    """The device and the state of the generator that was passed to it."""
    training: bool = True
    forward: Any = None
    """What stood in for the module's `forward`. Lightning puts `training_step` there under DDP."""
    dtypes: list[tuple[ResultPath, torch.dtype]] = field(default_factory=list)
    """Of its results, if a wrapper that a replay lacks may have cast them."""

    def drop(self) -> None:
        self.function = self.random = self.generator = self.forward = None
        self.args, self.kwargs, self.sources = (), {}, []


class EntryOutput:
    """Stands for a tensor or an object that an earlier entry returned."""

    __slots__ = "entry", "path"

    def __init__(self, entry: TapeEntry, path: ResultPath) -> None:
        self.entry, self.path = entry, path


class ExternalValue:
    """A tensor or an array from outside the step. A plain tensor is not copied until it must be."""

    source: tuple[str, str] | None = None
    """Its role and name for blame, where they are known."""

    def __init__(self, value: Any) -> None:
        is_tensor = isinstance(value, Tensor)
        self.requires_grad = is_tensor and value.requires_grad
        self.has_history = is_tensor and not value.is_leaf
        """Code that the tape cannot see has computed it, so a replay's backward ends here."""
        self.values = value.detach() if type(value) is Tensor else value
        self.is_copy = False
        self._version = version_of(value)

    def make_copy(self) -> None:
        """Call it under `unobserved`."""
        self.values, self.is_copy = Copy(self.values).restored, True

    @property
    def is_stale(self) -> bool:
        return not self.is_copy and version_of(self.values) != self._version


@dataclass
class Tape:
    """The entries that a replay needs, in their order."""

    entries: list[TapeEntry]
    returned: Any = None
    """What a replay returns, in the form of an entry's argument."""
    suspects: list[EntryOutput] = field(default_factory=list)
    """Results that were not finite when an exception was raised."""
    losses: list[EntryOutput] = field(default_factory=list)
    """Those that were given to `check`. Each backward has its own besides."""
    dropped: int = 0
    """So many needed entries cannot be played, as they or their inputs have been dropped."""
    overwritten: int = 0
    """So many cannot, as an input has been changed where the tape could not see it."""

    @classmethod
    def leading_to(cls, roots: Iterable[TapeEntry]) -> "Tape":
        needed, waiting = set(), list(roots)
        while waiting:
            if (entry := waiting.pop()) not in needed:
                needed.add(entry)
                waiting += [one for one in entry.sources if isinstance(one, TapeEntry)]
        dropped: set[Any] = set()
        overwritten: set[Any] = set()
        entries = []
        for entry in sorted(needed, key=lambda one: one.number):
            held = [one for one in entry.sources if isinstance(one, ExternalValue)]
            if entry.function is None or not dropped.isdisjoint(entry.sources):
                dropped.add(entry)
            elif any(one.is_stale for one in held) or not overwritten.isdisjoint(entry.sources):
                overwritten.add(entry)
            else:
                entries.append(entry)
        return cls(entries, dropped=len(dropped), overwritten=len(overwritten))

    @property
    def has_gaps(self) -> bool:
        held = (
            one for entry in self.entries for one in entry.sources if isinstance(one, ExternalValue)
        )
        return bool(self.dropped or self.overwritten) or any(one.has_history for one in held)


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def restored(argument: Any, restore: Callable[[Any], Any]) -> Any:
    """An entry's argument, with `restore(leaf)` for each leaf."""
    return argument.rebuild(restore) if isinstance(argument, Outline) else restore(argument)


def results_in(value: Any) -> Iterator[tuple[ResultPath, Any]]:
    """The tensors that a call returns, also inside an object such as a distribution or a cache.

    Such an object is among them too, as it may be passed on whole.
    """

    def children_of(value: Any) -> Children | None:
        if isinstance(value, Tensor):
            return None
        return list(vars(value).items()) if _is_data(value) else stored_children(value)

    for path, found, _ in islice(walk(value, children_of), _MOST_VALUES_IN_A_RESULT):
        if isinstance(found, Tensor) or _is_data(found):
            yield path, found


def _is_data(value: Any) -> bool:
    kind = type(value)
    if not (kind.__dictoffset__ and kind.__weakrefoffset__) or issubclass(kind, ModuleType):
        return False
    return not callable(value) and stored_children(value) is None
