"""`pystate replay`: replays a saved incident on a model from the user's factory function.

Nothing in the incident's folder is imported or run as code.
"""

import os
import pkgutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pystate.monitor import Incident, load_incident
from pystate.monitor._incidents.saved_step import read_step

_FACTORY_ADVICE = (
    "It has to return the model, or a tuple of it and a step function or an optimizer."
)


def run(arguments: Namespace) -> int:
    try:
        incident = load_incident(arguments.folder)
        assert incident.path is not None
        factory = _load_factory(arguments.model, incident.path)
        model, step, optimizer = _unpack_factory_result(factory())
        replayed = incident.replay(model, step, optimizer or _torch_optimizer_for(incident))
    except (OSError, ValueError) as error:
        # A message that ends in "step=." or "optimizer=." asks for an argument of Incident.replay.
        hint = " Have the factory return it after the model." if str(error).endswith("=.") else ""
        print(f"pystate replay: {error}{hint}", file=sys.stderr)
        return 2
    print(replayed)
    return 0 if replayed.verdict == "found" else 1


def _load_factory(name: str, folder: Path) -> Any:
    """Import the factory, but never from the incident's folder, which may not be trusted.

    The working directory is searched last.
    """
    cwd = os.getcwd()
    sys.path[:] = [
        entry for entry in sys.path if not Path(entry).resolve().is_relative_to(folder.resolve())
    ]
    if cwd not in sys.path and not Path(cwd).is_relative_to(folder.resolve()):
        sys.path.append(cwd)
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"--model {name} could not be loaded: {error}. Write it as package.module:factory, "
            "with a module that is installed or lies in the working directory."
        ) from None
    if isinstance(factory, nn.Module):
        return lambda: factory
    if not callable(factory):
        raise ValueError(
            f"--model {name} is a {type(factory).__name__}, not a function. {_FACTORY_ADVICE}"
        )
    return factory


def _unpack_factory_result(result: Any) -> tuple[nn.Module, Any, Optimizer | None]:
    """Pick the model, the step function and the optimizer out of what the factory returned."""
    model, *others = result if isinstance(result, (tuple, list)) and result else [result]
    if not isinstance(model, nn.Module):
        raise ValueError(f"the factory returned a {type(model).__name__}. {_FACTORY_ADVICE}")
    step = next(
        (item for item in others if callable(item) and not isinstance(item, nn.Module)), None
    )
    optimizer = next((item for item in others if isinstance(item, Optimizer)), None)
    return model, step, optimizer


def _torch_optimizer_for(incident: Incident) -> Optimizer | None:
    """Build an optimizer of the incident's class, if that class is one of `torch.optim`.

    A dummy parameter is enough, since the incident holds the settings and the state.
    """
    update = incident.path and read_step(incident.path)["update"]
    kinds = [
        value
        for value in vars(torch.optim).values()
        if isinstance(value, type) and issubclass(value, Optimizer)
    ]
    by_name: dict[Any, Any] = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}
    kind = by_name.get(update.get("optimizer")) if update else None
    return None if kind is None else kind([torch.zeros(1, 1)])
