"""The classes that `compare` returns, and their text."""

import linecache
import os
import textwrap
from dataclasses import dataclass, field
from statistics import median

from pystate._common.text import listing, module_label
from pystate.comparison._plot import Point, write_page

_MAX_SHOWN = 12


@dataclass(frozen=True)
class Divergence:
    """A module in which a difference between the two models originates. `str()` describes it.

    Attributes:
        module: The module's name in the candidate. The model itself has the name "".
        phase: "weight" for a parameter or a buffer, or else "forward" or "backward".
        error: `relative_error` in units of the coarser dtype's eps.
        relative_error: The L2 norm of the difference, divided by that of the reference's tensor.
            It is inf if the difference is not a matter of degree, as with another shape or a
            missing gradient.
        message: What differs, in a sentence or two.
        op: The candidate's first operation that gives another result, or at which the two models
            begin to run different operations, such as "aten.gelu.default". None if none was found.
        file: The source file that calls `op`, or None if it is not known.
        line: The line number in `file`, or None.
        details: Further sentences, such as which argument of `op` differs.
    """

    module: str
    phase: str
    error: float
    relative_error: float
    message: str
    op: str | None = None
    file: str | None = None
    line: int | None = None
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [_wrap(f"{module_label(self.module)}, {self.phase}: {self.message}", "")]
        if self.file and self.line:
            lines.append(f"  {self.op or 'its code'} at {self.file}:{self.line}")
            if source := linecache.getline(self.file, self.line).strip():
                lines.append(f"    {source}")
        elif self.op:
            lines.append(f"  {self.op}")
        lines += [_wrap(detail, "  ") for detail in self.details]
        return "\n".join(lines)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `str()` gives a report, and `bool()` gives `close`.

    Attributes:
        divergences: Each place where a difference beyond rounding originates. The weights come
            first, then forward and backward in the order of execution.
        only_in_reference: The names of the reference's modules and weights that have no partner in
            the candidate. Such a module's work is compared as part of its caller.
        only_in_candidate: The names of the candidate's modules and weights that have no partner in
            the reference.
        notes: Sentences on what was changed for the comparison, or could not be compared.
    """

    divergences: list[Divergence]
    only_in_reference: list[str]
    only_in_candidate: list[str]
    notes: list[str]
    _points: list[Point] = field(repr=False)

    @property
    def close(self) -> bool:
        """Whether nothing differs beyond rounding."""
        return not self.divergences

    @property
    def first(self) -> Divergence | None:
        """The first of `divergences`, or None if the models agree."""
        return next(iter(self.divergences), None)

    @property
    def unmatched(self) -> list[str]:
        """The names in `only_in_reference`, followed by those in `only_in_candidate`."""
        return [*self.only_in_reference, *self.only_in_candidate]

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page with the report and a plot of the error against depth.

        Args:
            path: The file to write or replace. Missing folders are created.
        """
        write_page(path, self._headline(), str(self).partition("\n")[2], self._points)

    def __bool__(self) -> bool:
        # Without this, a test's `assert compare(...)` could never fail.
        return self.close

    def __str__(self) -> str:
        parts = [self._headline(), *map(str, self.divergences[:_MAX_SHOWN])]
        if other_modules := [divergence.module for divergence in self.divergences[_MAX_SHOWN:]]:
            parts.append(_wrap(f"And in {listing(other_modules, 20)}.", ""))
        unmatched = {"reference": self.only_in_reference, "candidate": self.only_in_candidate}
        for role, names in unmatched.items():
            if names:
                parts.append(_wrap(f"Only in the {role}: {listing(names, 20)}.", ""))
        parts += [_wrap(note, "") for note in self.notes]
        return "\n".join(parts)

    def _headline(self) -> str:
        if count := len(self.divergences):
            return f"The models diverge in {count} place{'s' if count > 1 else ''}."
        errors = [point.error for point in self._points]
        if not any(errors):
            return f"The models agree exactly, in {len(errors)} tensors."
        return (
            f"The models agree within rounding, in {len(errors)} tensors. The median error is "
            f"{median(filter(None, errors)):.2g} eps."
        )


def _wrap(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        width=100,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
