"""Formats tables, lists and dtypes for reports and error messages, and matches names."""

from collections.abc import Container, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Lay rows out in aligned columns. `right` holds the indices of the right-aligned columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'>' if i in right else '<'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)


def listing(items: Sequence[object], most: int) -> str:
    """Join the first `most` items, as in "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def module_label(name: str) -> str:
    """Name a module in a sentence. A child of a Sequential would read as a bare number."""
    if not name:
        return "the model"
    return f"module {name}" if name[0].isdigit() else name


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def describe_counts(nans: int, posinfs: int, neginfs: int) -> str:
    """Describe non-finite counts, as in "2 NaN, 1 -inf". The text is empty if all are 0."""
    counts = {"NaN": nans, "+inf": posinfs, "-inf": neginfs}
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


def matches_name(name: str, pattern: str) -> bool:
    """Whether `pattern` covers whole parts of a dotted name, as "pool*" does in "a.pooler.bias"."""
    parts, wanted = (f".{text.replace(' ', '.')}." for text in (name, pattern))
    return wanted in parts or fnmatchcase(parts, f"*{wanted}*")


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ss", "sh", "tch")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def rank_names(ranks: Iterable[int], most: int = 8) -> str:
    """Name some ranks, as in "rank 3" or "ranks 0-2, 4"."""
    ranks = sorted(ranks)
    runs = [[x for _, x in run] for _, run in groupby(enumerate(ranks), lambda x: x[1] - x[0])]
    spans = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {listing(spans, most)}"


def size_in_words(nbytes: float) -> str:
    units = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
    unit = next((unit for unit, size in units.items() if abs(nbytes) >= size), "bytes")
    number = nbytes / units.get(unit, 1)
    return f"{number:.0f} {unit}" if abs(number) >= 100 else f"{number:.3g} {unit}"
