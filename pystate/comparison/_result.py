"""What `compare` returns."""

import linecache
import os
import textwrap
from dataclasses import dataclass, field
from statistics import median

from pystate._common.text import listing
from pystate.comparison._plot import Point, write_page

_MOST_SHOWN = 12


@dataclass(frozen=True)
class Divergence:
    """A place where an error is born. `str()` gives it in words."""

    module: str
    """Its name in the candidate. The model itself has the name ""."""
    phase: str
    """"weight", "forward" or "backward"."""
    error: float
    """The relative L2 error in units of the coarser dtype's eps; inf if there is no such number."""
    relative_error: float
    message: str
    op: str | None = None
    """The candidate's first operation that differs, or that the reference does not have."""
    file: str | None = None
    line: int | None = None
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [_wrap(f"{self.module or 'the model'}, {self.phase}: {self.message}", "")]
        if self.file and self.line:
            lines.append(f"  {self.op or 'its code'} at {self.file}:{self.line}")
            lines += filter(str.strip, [f"    {linecache.getline(self.file, self.line).strip()}"])
        elif self.op:
            lines.append(f"  {self.op}")
        return "\n".join([*lines, *(_wrap(one, "  ") for one in self.details)])


@dataclass(frozen=True)
class Comparison:
    """What `compare` has found. `str()` gives the report."""

    divergences: list[Divergence]
    """The weights first, then forward and backward in the order of execution."""
    only_in_reference: list[str]
    only_in_candidate: list[str]
    """The modules and weights that have no partner."""
    notes: list[str]
    """What was changed for the comparison, or could not be compared."""
    _points: list[Point] = field(repr=False)

    @property
    def close(self) -> bool:
        """Whether nothing differs beyond rounding."""
        return not self.divergences

    @property
    def first(self) -> Divergence | None:
        return next(iter(self.divergences), None)

    @property
    def unmatched(self) -> list[str]:
        """All that have no partner, in either model."""
        return [*self.only_in_reference, *self.only_in_candidate]

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page, which plots the error against depth."""
        write_page(path, self._headline(), str(self).partition("\n")[2], self._points)

    def __str__(self) -> str:
        parts = [self._headline(), *map(str, self.divergences[:_MOST_SHOWN])]
        if others := self.divergences[_MOST_SHOWN:]:
            parts.append(_wrap(f"And in {listing([one.module for one in others], 20)}.", ""))
        lonely = {"reference": self.only_in_reference, "candidate": self.only_in_candidate}
        notes = [f"Only in the {side}: {listing(x, 20)}." for side, x in lonely.items() if x]
        return "\n".join([*parts, *(_wrap(one, "") for one in (*notes, *self.notes))])

    def _headline(self) -> str:
        if count := len(self.divergences):
            return f"The models part in {count} place{'s' if count > 1 else ''}."
        errors = [one.error for one in self._points]
        if not any(errors):
            return f"The models agree exactly, in {len(errors)} tensors."
        return (
            f"The models agree within rounding, in {len(errors)} tensors. The median error is "
            f"{median(filter(None, errors)):.2g} eps."
        )


def _wrap(text: str, indent: str) -> str:
    margins = {"initial_indent": indent, "subsequent_indent": indent or "  "}
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]
