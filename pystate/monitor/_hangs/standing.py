"""`Standing`: where one rank is, as it tells the others or as they find it."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from pystate._common.stack_dumps import StackLine


class State(Enum):
    """Each value completes a sentence that begins with one rank."""

    ANSWERS = ""
    ENDED = "has ended"
    LEFT = "has destroyed its process group"
    LOST = "has ended or destroyed its process group: the store that it held is closed"
    DEAD = "is dead: its process is gone"
    STOPPED = "is stopped, by a signal or a native debugger"
    HOLDS_GIL = "is alive, but none of its other threads gets to run, as when a call holds the GIL"
    TRAINS = "goes on making updates"
    UNWATCHED = "has no open watch, so it cannot be seen"
    SILENT = "does not answer"


_SECONDS_UNSEEN = 1
GONE = State.ENDED, State.LEFT, State.LOST, State.DEAD


class Place(NamedTuple):
    """A line of the script, with its text, since another machine may not have the file."""

    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" `{self.code}`" if self.code else "")


class CollectiveCall(NamedTuple):
    """One entry of torch's flight recorder."""

    group: str
    """The backend and the group's name. Each of these has its own numbering."""
    number: int | None
    """It is None for a send or a receive, which only two ranks count."""
    name: str
    tensors: str
    """The dtypes and shapes of its inputs."""
    size: tuple[int, ...]
    """The number of elements in each input."""
    is_pending: bool
    deadline: float = 0
    """When torch will give up on it, by its own rank's clock."""
    members: tuple[int, ...] | None = None
    """The ranks of a pending one's group, unless that has them all."""
    place: Place | None = None
    condition: str | None = None
    """The test of an `if` around its line, if that asks for the rank."""
    issuer: str = ""
    """Whose it is, unless the script has called it by itself."""


class BatchCounts(NamedTuple):
    """The batches that a rank's training loader has asked its sampler for."""

    in_all: int
    in_longest_epoch: int
    has_ended_an_epoch: bool
    in_validation: int = 0
    """Those of the latest pass of any loader, unless training has drawn on that."""
    has_ended_validation: bool = False


class Worker(NamedTuple):
    """The loader's worker whose batch is awaited."""

    number: int
    pid: int
    stack: list[StackLine]
    place: Place | None


@dataclass
class Standing:
    """Of a rank that does not answer, only the first fields may be known."""

    rank: int
    state: State = State.ANSWERS
    still: float = 0
    """The seconds since it was last seen to move."""
    place: Place | None = None
    stacks: dict[str, list[StackLine]] = field(default_factory=dict)
    """The frames of each thread, innermost first. The training thread comes first."""
    step: int | None = None
    backward_passes: int = 0
    """Those that it has finished."""
    polls: int | None = None
    """How many of those it has made with the other ranks, if its watches meet them."""
    is_in_backward: bool = False
    is_evaluating: bool = False
    """Whether its model is in eval mode."""
    blocking_call: str | None = None
    """The function of torch.distributed that it is inside, if any."""
    seconds_left: float | None = None
    """How long torch will let it wait, if it waits for other ranks."""
    collectives: list[CollectiveCall] = field(default_factory=list)
    is_using_cpu: bool = False
    excuse: str | None = None
    """What it is doing, if standing still is healthy there."""
    loading: BatchCounts | None = None
    is_in_loader: bool = False
    worker: Worker | None = None
    swallowed: str | None = None
    """The latest exception that has left its model or its backward pass, and where."""
    exception: str | None = None
    """The exception that it is handling, or that has ended it."""

    @property
    def awaited(self) -> CollectiveCall | None:
        """Its oldest collective that has not finished."""
        return next((one for one in self.collectives if one.is_pending), None)

    @property
    def is_working(self) -> bool:
        return self.state is State.ANSWERS and bool(self.excuse or self.still < _SECONDS_UNSEEN)

    @property
    def passes_begun(self) -> int:
        """A pass that a rank has made by itself, as for a plot, puts no other out of step."""
        return (self.backward_passes if self.polls is None else self.polls) + self.is_in_backward
