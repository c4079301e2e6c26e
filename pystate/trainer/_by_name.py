"""Looks up torch's optimizer and schedule classes by name, and constructs them."""

from typing import Any

from torch import optim
from torch.optim import lr_scheduler

from pystate.trainer._torch_lib.registry import unknown_name

_ALIASES = {"ada": "adagrad", "lambda": "lambdalr", "step": "steplr", "cyclic": "cycliclr"}
_ALIASES |= {"multi_step": "multisteplr", "exponential": "exponentiallr"}


def optimizer_class(name: str) -> Any:
    return _look_up("optimizer", name, optim, optim.Optimizer)


def schedule_class(name: str) -> Any:
    return _look_up("schedule", name, lr_scheduler, lr_scheduler.LRScheduler)


def default_lr(kind: type) -> float:
    """The rate for an optimizer class. LBFGS scales its steps itself, so its default is 1."""
    return 1.0 if issubclass(kind, optim.LBFGS) else 1e-4


def construct(kind: Any, target: Any, options: dict[str, Any], argument: str) -> Any:
    """Call `kind(target, **options)`. If that is rejected, the error names `argument`."""
    try:
        return kind(target, **options)
    except TypeError as error:
        raise ValueError(
            f"{kind.__name__} cannot be made with {argument}={options}: {error}."
        ) from None


def _look_up(what: str, name: str, module: Any, base: type) -> Any:
    known = {
        key.lower(): kind
        for key, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base and key[0] != "_"
    }
    known |= {short: known[full] for short, full in _ALIASES.items() if full in known}
    if name.lower() not in known:
        raise ValueError(unknown_name(what, name, known))
    return known[name.lower()]
