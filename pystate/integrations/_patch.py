"""Puts pystate's classes in the place of transformers' own."""

import inspect
import re
import warnings
from functools import wraps
from importlib import import_module
from typing import Any

from pystate.gathering import EvalLoopContainer
from pystate.gathering._leaves import describe_cache
from pystate.monitor import DebugUnderflowOverflow

_KNOWN_MAJOR_VERSIONS = ("4", "5")
# Each replacement, with the module that defines the original. The Trainer's imports both by name.
_HOMES: dict[type, str] = {
    DebugUnderflowOverflow: "transformers.debug_utils",
    EvalLoopContainer: "transformers.trainer_pt_utils",
}

_originals: dict[Any, Any] = {}


class TransformersPatch:
    """What `patch_transformers` returns. A `with` block undoes only a patch that it began."""

    def __init__(self, began: bool) -> None:
        self._began = began

    @property
    def active(self) -> bool:
        return bool(_originals)

    def undo(self) -> None:
        """Give transformers its own classes back."""
        while _originals:
            (owner, ours), original = _originals.popitem()
            name = ours.__name__
            if getattr(owner, name, None) is ours:  # Otherwise someone has patched it since.
                setattr(owner, name, original)

    def __enter__(self) -> "TransformersPatch":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._began:
            self.undo()


def patch_transformers() -> TransformersPatch:
    """Make transformers' Trainer use pystate's EvalLoopContainer and DebugUnderflowOverflow.

    Calling it again changes nothing. Neither does it on a transformers that it does not recognise;
    it then warns, and the result's `active` is False.
    """
    if _originals:
        return TransformersPatch(began=False)
    version = str(import_module("transformers").__version__)
    if obstacle := _find_obstacle(version):
        warnings.warn(
            f"patch_transformers changed nothing, because it does not recognise transformers "
            f"{version}: {obstacle}. The Trainer works as before; a newer pystate may know it.",
            stacklevel=2,
        )
        return TransformersPatch(began=False)
    for ours, home in _HOMES.items():
        for module in map(import_module, (home, "transformers.trainer")):
            _originals[module, ours] = getattr(module, ours.__name__)
            setattr(module, ours.__name__, ours)
    trainer = import_module("transformers.trainer").Trainer
    loop = _naming_caches(trainer.evaluation_loop)
    _originals[trainer, loop], trainer.evaluation_loop = trainer.evaluation_loop, loop
    return TransformersPatch(began=True)


def _naming_caches(evaluation_loop: Any) -> Any:
    """accelerate refuses a cache among the outputs before the container sees it."""

    @wraps(evaluation_loop)
    def loop(*args: Any, **kwargs: Any) -> Any:
        try:
            return evaluation_loop(*args, **kwargs)
        except TypeError as error:
            if not (found := re.search(r"Unsupported types.*?(\w*Cache)'", str(error))):
                raise
            advice = 'For that, give evaluate and predict ignore_keys=["past_key_values", "cache"].'
            raise TypeError(f"{describe_cache('One of the outputs', found[1])} {advice}") from error

    return loop


def _find_obstacle(version: str) -> str | None:
    if version.partition(".")[0] not in _KNOWN_MAJOR_VERSIONS:
        return f"it knows the major versions {' and '.join(_KNOWN_MAJOR_VERSIONS)}"
    for ours, home in _HOMES.items():
        name = ours.__name__
        try:
            modules = [import_module(home), import_module("transformers.trainer")]
        except ImportError as error:
            return f"its Trainer cannot be imported ({error})"
        theirs: Any = getattr(modules[0], name, None)
        if getattr(modules[1], name, None) is not theirs or not isinstance(theirs, type):
            return f"its Trainer does not use {home}.{name}"
        if _positional(theirs) != _positional(ours) or _parameters(theirs) - _parameters(ours):
            return f"its {name} takes other arguments"
        methods = {method for method in dir(theirs) if not method.startswith("_")}
        # The Trainer only constructs the other one.
        if ours is EvalLoopContainer and (unknown := methods - set(dir(ours))):
            return f"its {name} also has {', '.join(sorted(unknown))}"
    return None


def _parameters(kind: type) -> set[str]:
    return set(inspect.signature(kind).parameters)


def _positional(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [one.name for one in parameters if one.kind is not one.KEYWORD_ONLY]
