"""A tape and its entries: calls whose arguments are earlier results or external values."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pystate._common.lines import NO_LINE, Line
from pystate._common.randomness import RandomSnapshot
from pystate._instrument.containers import PLAIN_VALUES, Outline, layout_of, stored_children
from pystate._instrument.copies import Copy
from pystate.kernels import scan
from pystate.kernels._unwrap import unobserved

ResultPath = tuple[Hashable, ...]
_MAX_VALUES_IN_A_RESULT = 2000


@dataclass(eq=False)
class TapeEntry:
    """One call: of a torch function, or of a module, a compiled function or a custom Function.

    An entry lives as long as something that depends on it does. So the entries of an evaluation
    die with its tensors, and only those that lead to a backward last until the update.
    The extension makes entries without `__init__`, so it sets the fields without a class default.
    """

    number: int
    function: Any
    """None once the entry has been dropped."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    sources: list["TapeEntry | ExternalValue"] = field(default_factory=list)
    """The producers of the call's arguments, and the latest in-place writes to those arguments."""
    line: Line = NO_LINE
    own_line: Line = NO_LINE
    """The nearest line in the user's own code, which differs if `line` lies in a library."""
    module: str | None = None
    """The module whose code made the call, if that is known."""
    grad_enabled: bool = True
    autocast: Any = ()
    """The dtype for each device type with autocast on, as a dict or as pairs."""
    random: Any = None
    """The global random state before the call, if it may draw. Until a cut, it is a snapshot."""
    devices: Sequence[torch.device] = ()
    """The devices whose generators `random` covers."""
    generator: tuple[torch.device, Tensor] | None = None
    """The device and the state of the generator that was passed to the call."""
    training: bool = True
    forward: Any = None
    """A `forward` that was set on the module, as Lightning sets `training_step` under DDP."""
    dtypes: Sequence[tuple[ResultPath, torch.dtype]] = ()
    """The results' dtypes, if a wrapper that a replay will not have may have cast them."""
    content: "ExternalValue | None" = None
    """The live result of an allocation, which a kernel may have filled where no mode sees it."""

    def unseen_content(self) -> "ExternalValue | None":
        """The content, unless it is all zeros, or torch has written to it, as a replay will."""
        content = self.content
        with unobserved():
            is_void = content is None or content.is_stale or scan(content.values).abs_max == 0
        return None if is_void else content

    def drop(self) -> None:
        """Frees what the entry holds. It can then no longer be replayed."""
        self.function = self.random = self.generator = self.forward = self.content = None
        self.args, self.kwargs, self.sources = (), {}, []


class EntryOutput:
    """Stands for a tensor or an object that an earlier entry returned."""

    __slots__ = "entry", "path"

    def __init__(self, entry: TapeEntry, path: ResultPath) -> None:
        self.entry, self.path = entry, path


class Scalar(NamedTuple):
    """A floating-point result without dimensions, which may be a loss."""

    value: Tensor
    entry: TapeEntry
    has_graph: bool
    labels: Tensor | None
    """The call's first argument that holds indices."""


class Scalars(list[Scalar]):
    """A list that the tape can hold weakly. Its entries would keep a deleted model alive."""


class ExternalValue:
    """A tensor or an array from outside the step. A plain tensor is not copied until it must be."""

    source: tuple[str, str] | None = None
    """The value's role and name for blame, if they are known."""

    def __init__(self, value: Any) -> None:
        is_tensor = isinstance(value, Tensor)
        self.requires_grad = is_tensor and value.requires_grad
        self.has_history = is_tensor and not value.is_leaf
        """Whether code that the tape cannot see has computed it. A replay's backward ends here."""
        self.values = value.detach() if type(value) is Tensor else value
        self.is_copy = False
        self._version = value._version if is_tensor and not value.is_inference() else None

    def make_copy(self) -> None:
        """Replaces the values with a copy. Call it under `unobserved`."""
        self.values = Copy(self.values).restored
        self.is_copy = True

    @property
    def is_stale(self) -> bool:
        """Whether the tensor was changed in place before it had been copied."""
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
    """The losses that were passed to `check`. A backward's loss is an argument of its entry."""
    dropped: int = 0
    """How many needed entries cannot be played, because they or their inputs were dropped."""
    overwritten: int = 0
    """How many cannot be played, because an input was changed where the tape could not see it."""

    @classmethod
    def leading_to(cls, roots: Iterable[TapeEntry]) -> "Tape":
        """A tape of `roots` and all that they depend on, less the entries that cannot be played."""
        needed = set()
        pending = list(roots)
        while pending:
            if (entry := pending.pop()) not in needed:
                needed.add(entry)
                pending += [source for source in entry.sources if isinstance(source, TapeEntry)]
        dropped: set[Any] = set()
        overwritten: set[Any] = set()
        entries = []
        for entry in sorted(needed, key=lambda entry: entry.number):
            has_stale_input = any(value.is_stale for value in _external_values_of(entry))
            if entry.function is None or not dropped.isdisjoint(entry.sources):
                dropped.add(entry)
            elif has_stale_input or not overwritten.isdisjoint(entry.sources):
                overwritten.add(entry)
            else:
                entries.append(entry)
                entry.autocast = dict(entry.autocast)
                if isinstance(entry.random, RandomSnapshot):
                    entry.devices, entry.random = entry.random.gpus, entry.random.state()
        return cls(entries, dropped=len(dropped), overwritten=len(overwritten))

    @property
    def has_gaps(self) -> bool:
        """Whether a replay would miss a part of the step."""
        inputs = (value for entry in self.entries for value in _external_values_of(entry))
        return bool(self.dropped or self.overwritten) or any(value.has_history for value in inputs)


def _external_values_of(entry: TapeEntry) -> list[ExternalValue]:
    return [source for source in entry.sources if isinstance(source, ExternalValue)]


def version_of(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def restored(argument: Any, restore: Callable[[Any], Any]) -> Any:
    """Rebuilds an entry's argument, with `restore(leaf)` in the place of each leaf."""
    return argument.rebuild(restore) if isinstance(argument, Outline) else restore(argument)


def results_in(value: Any) -> list[tuple[ResultPath, Any]]:
    """The tensors that a call returns, including those in an object such as a distribution.

    Such an object is listed too, since it may itself be passed to a later call.
    """
    results: list[tuple[ResultPath, Any]] = []
    pending: list[tuple[ResultPath, Any]] = [((), value)]
    opened = set()
    for path, item in islice(pending, _MAX_VALUES_IN_A_RESULT):  # The list grows meanwhile.
        if isinstance(item, Tensor):
            results.append((path, item))
        elif type(item) not in PLAIN_VALUES and id(item) not in opened:
            opened.add(id(item))
            # An object with attributes is opened too, if it allows a weak reference.
            kind: Any = type(item)
            children = (
                stored_children(item)
                if type(kind).__hash__ is not None and layout_of(kind)
                else None
            )
            if children is None and (
                kind.__dictoffset__
                and kind.__weakrefoffset__
                and not (callable(item) or issubclass(kind, ModuleType))
            ):
                results.append((path, item))
                children = list(vars(item).items())
            for key, child in children or ():
                pending.append(((*path, key), child))
    return results
