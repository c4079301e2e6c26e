"""Maps the names of the reference's modules and weights to their names in the candidate."""

from collections.abc import Callable, Collection, Mapping

Names = Mapping[str, str] | Callable[[str], str | None] | None


def renamer(
    names: Names, in_reference: Collection[str], in_candidate: Collection[str]
) -> Callable[[str], str]:
    """Turns the user's `names` into a function from the reference's names to the candidate's.

    A dict may be written in either direction. The direction that pairs more names is used.
    """
    if callable(names):
        return lambda name: names(name) or name
    pairs = list(names.items()) if isinstance(names, Mapping) else []
    are_strings = all(isinstance(prefix, str) for pair in pairs for prefix in pair)
    if not (names is None or isinstance(names, Mapping)) or not are_strings:
        raise TypeError(
            f"names is {names!r:.60}, but must be a function, or a dict from the prefixes of the "
            "reference's names to those of the candidate's."
        )
    prefixes = [(old.strip("."), new.strip(".")) for old, new in pairs]
    for old, new in prefixes:
        if not any(_starts_with(name, prefix) for prefix in (old, new) for name in in_reference):
            raise ValueError(f"names has {old!r}, but no name of the reference begins with that.")

    def count_paired(rename: Callable[[str], str]) -> int:
        return sum(rename(name) in in_candidate for name in in_reference)

    as_written = _by_prefix(dict(prefixes))
    inverted = _by_prefix({new: old for old, new in prefixes})
    return max(as_written, inverted, key=count_paired)


def _starts_with(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(f"{prefix}.")


def _by_prefix(prefixes: dict[str, str]) -> Callable[[str], str]:
    """A function that replaces the longest matching prefix of a name."""

    def rename(name: str) -> str:
        matches = (prefix for prefix in prefixes if _starts_with(name, prefix))
        old = max(matches, key=len, default=None)
        if old is None:
            return name
        return ".".join(filter(None, [prefixes[old], name.removeprefix(old).lstrip(".")]))

    return rename
