"""`patch_transformers`: replaces two of transformers' classes with pystate's faster ones."""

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
# Each replacement maps to the module that defines the original. transformers.trainer imports both
# classes by name, so it has to be patched too.
_DEFINING_MODULES: dict[type, str] = {
    DebugUnderflowOverflow: "transformers.debug_utils",
    EvalLoopContainer: "transformers.trainer_pt_utils",
}

# While the patch is active, this maps each (owner, replacement) to the original attribute.
_originals: dict[Any, Any] = {}


class TransformersPatch:
    """The handle that `patch_transformers` returns.

    As a context manager, it undoes the patch on exit, unless the patch was already active before.
    """

    def __init__(self, began: bool) -> None:
        self._began = began

    @property
    def active(self) -> bool:
        """Whether transformers is patched now."""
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

    The patch applies to the whole process, and calling this again changes nothing. If the installed
    transformers is not recognised, it warns and leaves transformers as it is.

    Returns:
        A handle. Its `active` tells whether the patch is in place, and its `undo()` reverts it. As
        a context manager, it reverts the patch on exit if this call applied it.

    Raises:
        ImportError: transformers is not installed.

    Example:
        >>> import pystate
        >>> with pystate.patch_transformers() as patch:
        ...     patch.active  # Call trainer.evaluate() or trainer.predict(dataset) here.
        True
        >>> patch.active
        False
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
    for ours, module_name in _DEFINING_MODULES.items():
        for module in map(import_module, (module_name, "transformers.trainer")):
            _originals[module, ours] = getattr(module, ours.__name__)
            setattr(module, ours.__name__, ours)
    trainer = import_module("transformers.trainer").Trainer
    loop = _with_cache_advice(trainer.evaluation_loop)
    _originals[trainer, loop] = trainer.evaluation_loop
    trainer.evaluation_loop = loop
    return TransformersPatch(began=True)


def _with_cache_advice(evaluation_loop: Any) -> Any:
    """Wrap the loop, to explain the error for a key-value cache among the model's outputs.

    The container has such advice itself, but accelerate refuses the cache before it gets there.
    """

    @wraps(evaluation_loop)
    def loop(*args: Any, **kwargs: Any) -> Any:
        try:
            return evaluation_loop(*args, **kwargs)
        except TypeError as error:
            if not (match := re.search(r"Unsupported types.*?(\w*Cache)'", str(error))):
                raise
            advice = 'For that, give evaluate and predict ignore_keys=["past_key_values", "cache"].'
            raise TypeError(f"{describe_cache('One of the outputs', match[1])} {advice}") from error

    return loop


def _find_obstacle(version: str) -> str | None:
    """The reason why this version of transformers cannot be patched, or None if it can."""
    if version.partition(".")[0] not in _KNOWN_MAJOR_VERSIONS:
        return f"it knows the major versions {' and '.join(_KNOWN_MAJOR_VERSIONS)}"
    for ours, module_name in _DEFINING_MODULES.items():
        name = ours.__name__
        try:
            modules = [import_module(module_name), import_module("transformers.trainer")]
        except ImportError as error:
            return f"its Trainer cannot be imported ({error})"
        theirs: Any = getattr(modules[0], name, None)
        if getattr(modules[1], name, None) is not theirs or not isinstance(theirs, type):
            return f"its Trainer does not use {module_name}.{name}"
        if _positional(theirs) != _positional(ours) or _parameters(theirs) - _parameters(ours):
            return f"its {name} takes other arguments"
        methods = {method for method in dir(theirs) if not method.startswith("_")}
        # The Trainer calls no method of DebugUnderflowOverflow, so that class may lack some.
        if ours is EvalLoopContainer and (unknown := methods - set(dir(ours))):
            return f"its {name} also has {', '.join(sorted(unknown))}"
    return None


def _parameters(kind: type) -> set[str]:
    return set(inspect.signature(kind).parameters)


def _positional(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [
        parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY
    ]
