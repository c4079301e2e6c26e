"""Where a step holds a fatal non-finite value."""

from collections import defaultdict
from typing import NamedTuple

from pystate._common.text import listing


class Damage(NamedTuple):
    """One place that holds a fatal non-finite value."""

    target: str
    """One of buffer, loss, output, gradient, weight, optimizer state and value (a variable)."""
    name: str


def describe_damage(damage: list[Damage]) -> str:
    """A phrase that lists the damage, such as "the loss; the gradient of fc.weight"."""
    names = defaultdict(list)
    for target, name in damage:
        names[target].append(name)
    # A variable from an exception's frames is mentioned only if there is no other damage.
    variables = names.pop("value", None)
    if variables and not names:
        return f"the variable {variables[0]}" if variables[0] else "a result of the model"
    parts = []
    for target, target_names in names.items():
        noun = f"{target}s" if len(target_names) > 1 and target != "optimizer state" else target
        link = "of " if target == "gradient" else ""
        parts.append(f"the {noun} {link}{listing(target_names, 2)}".rstrip())
    return "; ".join(parts)
