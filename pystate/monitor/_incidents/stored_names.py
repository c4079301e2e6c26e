"""The names under which an incident stores a step, so that renaming a field changes no file."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pystate._common.archive import AttrDict
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._replay.explain import SpikeFacts
from pystate.monitor._replay.optimizer import Update

T = TypeVar("T")

# fmt: off
_STORED_NAMES: dict[type, dict[str, str]] = {
    RecordedCall: {
        "function": "function", "module": "module", "args": "args", "kwargs": "kwargs",
        "caller": "caller", "own_caller": "own_caller", "random": "random", "devices": "devices",
        "buffers": "buffers", "in_eval": "in_eval", "autocast": "autocast",
        "grad_enabled": "grad_enabled", "output_grads": "seeds", "saw_backward": "saw_backward",
        "is_whole_step": "is_whole_step", "tape": "tape", "excerpt": "glimpse",
    },
    Update: {
        "name": "name", "weight": "weight", "gradient": "gradient", "state": "state",
        "settings": "settings", "caller": "caller", "own_caller": "own_caller",
        "optimizer": "optimizer",
    },
    SpikeFacts: {
        "outliers": "outliers", "parameters": "parameters", "scale": "scale",
        "rate_jump": "rate_jump", "is_repeatable": "is_repeatable", "is_complete": "is_complete",
    },
}
# fmt: on


def to_stored(value: Any) -> AttrDict | None:
    names = _STORED_NAMES.get(type(value), {})
    return value and AttrDict({names[name]: content for name, content in vars(value).items()})


def from_stored(kind: type[T], stored: Mapping[str, Any]) -> T:
    """A field that an earlier format lacks gets its default."""
    return kind(**{name: stored[key] for name, key in _STORED_NAMES[kind].items() if key in stored})
