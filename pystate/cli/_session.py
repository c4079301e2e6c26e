"""Watches each optimizer that a script creates, for `pystate run` and `pystate audit`.

This module does not import torch, because the script may first set environment variables for it.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pystate._common.patches import patched

if TYPE_CHECKING:
    from pystate.monitor._script.discovery import Discovery

_RANK_VARIABLES = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
FOUND_NOTHING = (
    "nothing was watched, because no torch optimizer was used in this process. Processes "
    "that a script starts are not watched. For inference, call pystate.watch(model)."
)


class Session:
    """Connects the running script to a `Discovery`, which is created with the first optimizer."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.discovery: Discovery | None = None
        self.before_discovery: Callable[[], None] | None = None
        self._options = options
        self._patches = ExitStack()
        is_slurm_task = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1
        self.is_a_rank = is_slurm_task or any(name in os.environ for name in _RANK_VARIABLES)

    def patch_torch(self, _: ModuleType) -> None:
        """Wrap `torch.optim.Optimizer`, to learn of each optimizer that is created or unpickled.

        The monitor must not be imported yet, since its own import may be what is importing torch.
        """

        def reporting(method: Callable[..., None]) -> Callable[..., None]:
            @wraps(method)
            def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> None:
                method(optimizer, *args, **kwargs)
                self._start().after_new_optimizer(optimizer)

            return wrapper

        from pystate._common.deliveries import deliveries

        self._patches.enter_context(deliveries.recording())
        if self._options.get("max_alerts") != 0:
            from pystate._common.journal import journal

            journal.is_whole = True
            self._patches.enter_context(journal.recording())
        for name in ("__init__", "__setstate__"):
            self._patches.enter_context(patched(f"torch.optim:Optimizer.{name}", reporting))
        self._patches.enter_context(
            patched("torch.autograd:_engine_run_backward", self._reporting_backward)
        )

    def _reporting_backward(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        """A script may update some weights by hand."""

        def report_and_run(roots: Any, *args: Any, **kwargs: Any) -> Any:
            (self.discovery or self._start()).before_any_backward(
                roots, bool(kwargs.get("accumulate_grad"))
            )
            return run_backward(roots, *args, **kwargs)

        return report_and_run

    def finish(self, has_succeeded: bool) -> bool:
        """Make the last checks. Return False if they have found a fault, which is then printed."""
        faults = [] if self.discovery is None else self.discovery.finish(has_succeeded)
        for fault in faults:
            print(fault, file=sys.stderr)
        return not faults

    def print_closing_line(self, process: int) -> None:
        if self.discovery is not None and self.discovery.has_found:
            line = self.discovery.closing_line()
        else:
            line = FOUND_NOTHING if os.environ.get("RANK", "0") == "0" else None
        if line is not None and os.getpid() == process:
            with suppress(OSError, ValueError):  # The script may have closed its output.
                sys.stdout.flush()
            print(f"pystate: {line}", file=sys.__stderr__)

    def examine(self, error: SystemExit) -> None:
        if self.discovery is not None:
            self.discovery.examine(error)

    def _start(self) -> "Discovery":
        if self.discovery is None:
            from pystate.monitor._script.discovery import Discovery

            if self.before_discovery is not None:
                self.before_discovery()
            self.discovery = Discovery(self._options, self.is_a_rank)
        return self.discovery


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module `name` once it has been imported, which may be now."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher(MetaPathFinder):
    """An import hook that calls back once a module has been executed.

    It stays installed until then, because libraries also look a module up without importing it.
    """

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if loader is None:
            return spec
        execute = loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            execute(module)
            vars(loader).pop("exec_module", None)  # Another watcher may have done so.
            sys.meta_path.remove(self)
            self._callback(module)

        loader.exec_module = execute_and_notify
        return spec
