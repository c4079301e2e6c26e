"""The kinds of alert, and the rules that silence them. `pystate run` needs these before torch."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pystate._common.text import matches_name

KINDS = (
    (SPIKE := "spike"),
    (DIVERGING := "diverging"),
    (STEPS_DROPPED := "steps dropped"),
    (VALIDATION := "validation"),
    (NO_GRADIENT := "no gradient"),
    (ZERO_GRADIENT := "zero gradient"),
    (NOT_IN_OPTIMIZER := "not in optimizer"),
    (UPDATE_LOST := "update lost"),
    (BAD_STATE := "bad state"),
    (REPLICAS_DIFFER := "replicas differ"),
    (NOT_REPRODUCIBLE := "not reproducible"),
    *(
        MISTAKES := (
            (STALE_GRADIENTS := "stale gradients"),
            (NO_UPDATE := "no update"),
            (SCHEDULE := "schedule"),
            (CLIPPING := "clipping"),
            (WRONG_MODE := "wrong mode"),
            (NOT_LOADED := "not loaded"),
            (REPEATED_DATA := "repeated data"),
            (LOSS_INPUTS := "loss inputs"),
            (NOT_LEARNING := "not learning"),
        )
    ),
    *(
        OF_A_WHOLE_JOB := (
            (HANG := "hang"),
            (SLOW_RANK := "slow rank"),
            (MEMORY_GROWTH := "memory growth"),
        )
    ),
)

EXPERIMENTS = (
    (ROWS_MIX := "rows mix"),
    (FUTURE_LEAKS := "future leaks"),
    (PADDING_LEAKS := "padding leaks"),
    (ACCUMULATION := "accumulation"),
    (CANNOT_OVERFIT := "cannot overfit"),
    (INPUT_IGNORED := "input ignored"),
)
"""Only an audit looks for these."""

OF_ONE_RANK = VALIDATION, STEPS_DROPPED, MEMORY_GROWTH, *MISTAKES
"""A rank may give these without the others hearing of it."""


class Ignored(NamedTuple):
    """Each rule is a kind, and a pattern for names or None for all of them."""

    rules: tuple[tuple[str, str | None], ...] = ()

    @classmethod
    def of(cls, given: Any, label: str, kinds: tuple[str, ...] = KINDS) -> "Ignored":
        """Read "kind", "kind:name", a list of those, or a dict from kinds to names."""
        if isinstance(given, Mapping):
            given = [
                kind if name is None else f"{kind}:{name}"
                for kind, names in given.items()
                for name in _as_list(names)
            ]
        rules = []
        for entry in () if given is None else _as_list(given):
            if not isinstance(entry, str):
                raise TypeError(f'{label} holds {entry!r:.60}, but takes "kind" or "kind:name".')
            word, colon, name = map(str.strip, entry.partition(":"))
            if (kind := re.sub(r"[-_\s]+", " ", word.lower())) not in kinds:
                raise ValueError(f"{label} names {word!r}. The kinds are: {', '.join(kinds)}.")
            if colon and not name:
                raise ValueError(f"{label} has no name after the colon of {entry!r}.")
            rules.append((kind, name or None))
        return cls(tuple(rules))

    def covers(self, kind: str, name: str | None = None) -> bool:
        """Whether this kind is silenced for this name, or without a name for all."""
        patterns = [pattern for ignored, pattern in self.rules if ignored == kind]
        return None in patterns or (
            name is not None and any(matches_name(name, str(one)) for one in patterns)
        )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
