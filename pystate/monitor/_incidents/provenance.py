"""The model's class and the libraries' versions, which a replay elsewhere may not share."""

import platform
import sys
from typing import Any

from torch import nn

from pystate._common.lines import is_users_own
from pystate._common.version import __version__
from pystate._common.wrappers import unwrapped

_LIBRARIES = "torch", "numpy", "transformers", "peft", "accelerate", "lightning"
# A difference in these is unlikely to change a step's values.
_INDIFFERENT = "python", "pystate", "numpy"


def provenance_of(model: nn.Module) -> dict[str, Any]:
    """The libraries are the usual ones that are loaded, and those that the modules come from."""
    kind = type(unwrapped(model))
    homes = {type(module).__module__.partition(".")[0] for module in model.modules()}
    versions = {"python": platform.python_version(), "pystate": __version__}
    for name in (*_LIBRARIES, *sorted(homes)):
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        is_library = not is_users_own(attributes.get("__file__") or "")
        if isinstance(version := attributes.get("__version__"), str) and is_library:
            versions[name] = str(version)
    return {"model_class": f"{kind.__module__}.{kind.__qualname__}", "versions": versions}


def describe_differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A class counts by its bare name, as a script's own lies in another module once imported."""
    differences = [
        f"{name} is {now['versions'][name]}, but was {version}"
        for name, version in then.get("versions", {}).items()
        if name not in _INDIFFERENT and now["versions"].get(name, version) != version
    ]
    old, new = (one.get("model_class", "").rpartition(".")[2] for one in (then, now))
    if old and old != new:
        differences.append(f"the model's class is {new}, but was {old}")
    return [f"In this replay {'; '.join(differences)}."] if differences else []
