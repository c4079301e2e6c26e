"""Gives the reference's modules and weights the names that they have in the candidate."""

from collections.abc import Callable, Collection, Mapping

Names = Mapping[str, str] | Callable[[str], str | None] | None


def renamer(names: Names, ours: Collection[str], theirs: Collection[str]) -> Callable[[str], str]:
    """`ours` and `theirs` are the names that exist. A dict may be written in either direction."""
    if callable(names):
        return lambda name: names(name) or name
    pairs = list(names.items()) if isinstance(names, Mapping) else []
    if not (names is None or isinstance(names, Mapping)) or not all(
        isinstance(part, str) for pair in pairs for part in pair
    ):
        raise TypeError(
            f"names is {names!r:.60}, but must be a function, or a dict from the prefixes of the "
            "reference's names to those of the candidate's."
        )
    prefixes = [(old.strip("."), new.strip(".")) for old, new in pairs]
    for old, new in prefixes:
        if not any(_starts_with(name, one) for one in (old, new) for name in ours):
            raise ValueError(f"names has {old!r}, but no name of the reference begins with that.")
    both = _by_prefix(dict(prefixes)), _by_prefix({new: old for old, new in prefixes})
    return max(both, key=lambda rename: sum(rename(name) in theirs for name in ours))


def _starts_with(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(f"{prefix}.")


def _by_prefix(prefixes: dict[str, str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        old = max((x for x in prefixes if _starts_with(name, x)), key=len, default=None)
        if old is None:
            return name
        return ".".join(filter(None, [prefixes[old], name.removeprefix(old).lstrip(".")]))

    return rename
