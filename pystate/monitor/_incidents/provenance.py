"""Records the model's class and the library versions, and tells how a later replay's differ."""

import platform
import sys
from typing import Any

from torch import nn

from pystate._common.lines import is_user_code
from pystate._common.version import __version__
from pystate._common.wrappers import unwrapped

_LIBRARIES = "torch", "numpy", "transformers", "peft", "accelerate", "lightning"
# A difference in these is unlikely to change a step's values.
_NOT_COMPARED = "python", "pystate", "numpy"


def provenance_of(model: nn.Module) -> dict[str, Any]:
    """The model's class, and the versions of the loaded `_LIBRARIES` and its modules' packages."""
    model_class = type(unwrapped(model))
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    versions = {"python": platform.python_version(), "pystate": __version__}
    for name in (*_LIBRARIES, *sorted(packages)):
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        is_library = not is_user_code(attributes.get("__file__") or "")
        if isinstance(version := attributes.get("__version__"), str) and is_library:
            versions[name] = str(version)
    return {
        "model_class": f"{model_class.__module__}.{model_class.__qualname__}",
        "versions": versions,
    }


def describe_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A list of at most one note, on how the replay's provenance differs from the saved one.

    Classes are compared by their bare names, because a class that a script defines in `__main__`
    lies in another module once the script is imported.
    """
    differences = [
        f"{name} is {now['versions'][name]}, but was {version}"
        for name, version in saved.get("versions", {}).items()
        if name not in _NOT_COMPARED and now["versions"].get(name, version) != version
    ]
    old, new = (facts.get("model_class", "").rpartition(".")[2] for facts in (saved, now))
    if old and old != new:
        differences.append(f"the model's class is {new}, but was {old}")
    return [f"In this replay {'; '.join(differences)}."] if differences else []
