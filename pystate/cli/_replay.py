"""`pystate replay`. The only code that runs is the factory that the user names."""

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

_FACTORY = "It has to return the model, or a tuple of it and a step function or an optimizer."


def run(arguments: Namespace) -> int:
    try:
        incident = load_incident(arguments.folder)
        assert incident.path is not None
        model, step, optimizer = _sort_out(_load_factory(arguments.model, incident.path)())
        again = incident.replay(model, step, optimizer or _stock_optimizer(incident))
    except (OSError, ValueError) as error:
        hint = " Have the factory return it after the model." if str(error).endswith("=.") else ""
        print(f"pystate replay: {error}{hint}", file=sys.stderr)
        return 2
    print(again)
    return 0 if again.verdict == "found" else 1


def _load_factory(name: str, folder: Path) -> Any:
    """The working directory is searched last, and not at all if it belongs to the incident."""
    here = os.getcwd()
    sys.path[:] = [
        one for one in sys.path if not Path(one).resolve().is_relative_to(folder.resolve())
    ]
    if here not in sys.path and not Path(here).is_relative_to(folder.resolve()):
        sys.path.append(here)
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
            f"--model {name} is a {type(factory).__name__}, not a function. {_FACTORY}"
        )
    return factory


def _sort_out(made: Any) -> tuple[nn.Module, Any, Optimizer | None]:
    model, *others = made if isinstance(made, (tuple, list)) and made else [made]
    if not isinstance(model, nn.Module):
        raise ValueError(f"the factory returned a {type(model).__name__}. {_FACTORY}")
    step = next((one for one in others if callable(one) and not isinstance(one, nn.Module)), None)
    return model, step, next((one for one in others if isinstance(one, Optimizer)), None)


def _stock_optimizer(incident: Incident) -> Optimizer | None:
    """One of torch's own is made here. The incident holds its settings and its state."""
    update = incident.path and read_step(incident.path)["update"]
    kinds = [
        x for x in vars(torch.optim).values() if isinstance(x, type) and issubclass(x, Optimizer)
    ]
    by_name: dict[Any, Any] = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}
    kind = by_name.get(update.get("optimizer")) if update else None
    return None if kind is None else kind([torch.zeros(1, 1)])
