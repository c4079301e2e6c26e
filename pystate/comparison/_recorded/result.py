"""The result of `pystate diff`, as text and as JSON data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from pystate.comparison._plot import Point
from pystate.comparison._recorded.distance import TensorDistance
from pystate.comparison._rounding import describe_error


@dataclass
class DiffEntry:
    """One difference between two dumps or checkpoints. Its fields are the keys of `--json`."""

    kind: str
    """One of "inputs", "random state", "weight", "output", "gradient", "update" and "value"."""
    name: str
    message: str
    error: float = math.inf
    """The relative error in units of eps."""
    relative_error: float = math.inf
    iteration: int | None = None
    rank: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None

    @classmethod
    def of(cls, kind: str, name: str, subject: str, distance: TensorDistance) -> "DiffEntry":
        """An entry for two tensors that differ. Its message begins with `subject`."""
        relative = distance.relative()
        if distance.description:
            how = distance.description
        elif distance.is_integer:  # An error's size means nothing for numbers such as token ids.
            how = "holds other numbers"
        elif relative:
            how = f"differs {describe_error(relative, distance.eps)}"
        else:
            how = "differs in its bits"
        return cls(kind, name, f"{subject} {how}.", relative / distance.eps, relative)

    def __str__(self) -> str:
        when = "" if self.iteration is None else f"Iteration {self.iteration}, rank {self.rank}, "
        text = f"{when}{self.kind}: {self.message}"
        if self.op:
            where = f" at {self.file}:{self.line}" if self.file else ""
            text += (
                f"\n  Of the operations that both have, the first to differ is {self.op}{where}."
            )
        return text


@dataclass
class Diff:
    """All that `pystate diff` has found."""

    differences: list[DiffEntry] = field(default_factory=list)
    """For dumps this holds only the first difference, which may have caused all later ones."""
    compared: int = 0
    """The number of pairs of tensors that were compared."""
    notes: list[str] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        """The output of `--json`. JSON has no infinity, so None stands for it."""
        entries = [
            {key: None if value == math.inf else value for key, value in asdict(entry).items()}
            for entry in self.differences
        ]
        return {
            "close": not entries,
            "first": next(iter(entries), None),
            "differences": entries,
            "compared": self.compared,
            "notes": self.notes,
        }
