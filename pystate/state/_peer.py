"""Finds accelerate's own state in this process, without importing or initialising accelerate."""

import sys
from typing import Any

# Each class's shared dictionary has this key once its constructor has finished.
_LAST_KEY = {
    "PartialState": "fork_launched",
    "AcceleratorState": "_mixed_precision",
    "GradientState": "plugin_kwargs",
}


def accelerate_state(name: str) -> Any:
    """Return an instance of accelerate's state class `name`, or None if it is not initialised."""
    state_class = getattr(sys.modules.get("accelerate.state"), name, None)
    if state_class is None:
        return None
    # Calling the constructor would initialise the state, so only bind the shared dictionary.
    state = object.__new__(state_class)
    state.__dict__ = state._shared_state
    return state if _LAST_KEY[name] in state.__dict__ else None
