"""What `pystate diff` has found."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from pystate.comparison._plot import Point
from pystate.comparison._recorded.gaps import Gap
from pystate.comparison._rounding import describe_error


@dataclass
class Parting:
    """Something that differs."""

    kind: str
    """"inputs", "random state", "weight", "output", "gradient", "update" or "value"."""
    name: str
    message: str
    error: float = math.inf
    """In units of eps."""
    relative_error: float = math.inf
    iteration: int | None = None
    rank: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None

    @classmethod
    def of(cls, kind: str, name: str, subject: str, gap: Gap) -> "Parting":
        relative = gap.relative()
        how = f"differs {describe_error(relative, gap.eps)}" if relative else "differs in its bits"
        how = "holds other numbers" if gap.is_integer else how  # A token's id is no magnitude.
        return cls(kind, name, f"{subject} {gap.words or how}.", relative / gap.eps, relative)

    def __str__(self) -> str:
        when = "" if self.iteration is None else f"Iteration {self.iteration}, rank {self.rank}, "
        place = f" at {self.file}:{self.line}" if self.file else ""
        op = (
            f"\n  Of the operations that both have, the first to differ is {self.op}{place}."
            if self.op
            else ""
        )
        return f"{when}{self.kind}: {self.message}{op}"


@dataclass
class Diff:
    partings: list[Parting] = field(default_factory=list)
    """Of dumps only the first, since all that follows it may come from it."""
    compared: int = 0
    notes: list[str] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        """JSON has no infinity, so None stands for it."""
        partings = [
            {key: None if value == math.inf else value for key, value in asdict(one).items()}
            for one in self.partings
        ]
        first = next(iter(partings), None)
        facts = {"compared": self.compared, "notes": self.notes}
        return {"close": not partings, "first": first, "differences": partings, **facts}
