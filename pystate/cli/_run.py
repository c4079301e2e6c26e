"""`pystate run`. It imports no torch itself: a script may first set variables for torch."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pystate.cli._script import run_as_main

if TYPE_CHECKING:
    from pystate.monitor._discovery import Discovery

_RANK_VARIABLES = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
_FOUND_NOTHING = (
    "pystate: nothing was watched, because no torch optimizer was used in this process. Processes "
    "that a script starts are not watched. For inference, call pystate.watch(model)."
)


def run(arguments: Namespace) -> int:
    options = vars(arguments).copy()
    words, is_module = options.pop("words"), options.pop("is_module")
    del options["command"]
    target, *rest = (words[1:] if words[:1] == ["--"] else words) or [None]
    if target is None or not (is_module or os.path.exists(target)):
        problem = (
            "name a script, or -m and a module" if target is None else f"{target} does not exist"
        )
        print(f"pystate run: {problem}.", file=sys.stderr)
        return 2
    if os.path.isfile(options["out"]):
        print(f"pystate run: --out {options['out']} is a file. Name a folder.", file=sys.stderr)
        return 2
    options["out"] = os.path.abspath(options["out"])  # The script may change its directory.
    session, process = _Session(options), os.getpid()
    _after_import("torch", session.follow_optimizers)
    try:
        run_as_main(target, rest, is_module, session.examine)
    finally:
        if session.discovery is not None:
            session.discovery.finish()
        is_first = os.getpid() == process and os.environ.get("RANK", "0") == "0"
        if is_first and not (session.discovery and session.discovery.has_found):
            print(_FOUND_NOTHING, file=sys.stderr)
    return 0


class _Session:
    def __init__(self, options: dict[str, Any]) -> None:
        self.discovery: Discovery | None = None
        self._options = options
        is_a_task = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1
        self._is_a_rank = is_a_task or any(name in os.environ for name in _RANK_VARIABLES)

    def follow_optimizers(self, torch: ModuleType) -> None:
        """Nothing of the monitor is imported yet, as it may be what is importing torch."""
        base = torch.optim.Optimizer

        def follow(method: Callable[..., None]) -> Callable[..., None]:
            @wraps(method)
            def followed(optimizer: Any, *args: Any, **kwargs: Any) -> None:
                method(optimizer, *args, **kwargs)
                self._start().after_new_optimizer(optimizer)

            return followed

        base.__init__, base.__setstate__ = follow(base.__init__), follow(base.__setstate__)

    def examine(self, error: SystemExit) -> None:
        if self.discovery is not None:
            from pystate.monitor._exits import examine_everywhere
            from pystate.monitor._live.raised import frames_of

            examine_everywhere(error, frames_of(error))

    def _start(self) -> "Discovery":
        if self.discovery is None:
            from pystate.monitor._discovery import Discovery

            self.discovery = Discovery(self._options, self._is_a_rank)
        return self.discovery


def _after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, then))


class _ImportWatcher(MetaPathFinder):
    """It stays until the module has run: libraries also look for a module without importing it."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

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

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            del loader.exec_module
            sys.meta_path.remove(self)
            self._then(module)

        loader.exec_module = execute_and_tell
        return spec
