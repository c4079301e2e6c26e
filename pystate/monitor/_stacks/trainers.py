"""Reads the step of a library's trainer, for a script that has no callback of ours."""

import sys
import traceback

_LIBRARIES = {"transformers", "lightning", "pytorch_lightning"}


def steps_made_by_calling_trainer() -> int:
    """The `global_step` of the innermost trainer on the stack, or 0 if there is none."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            caller = frame.f_locals.get("self")
            if any(kind.__name__ == "Trainer" for kind in type(caller).__mro__):
                return int(getattr(caller, "global_step", None) or _step_of_state(caller))
    return 0


def _step_of_state(trainer: object) -> int:
    return getattr(getattr(trainer, "state", None), "global_step", 0)
