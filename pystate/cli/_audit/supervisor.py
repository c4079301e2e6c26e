"""Runs the script, and decides when it stops.

A stop may come in any thread, under any of torch's modes, and while other ranks wait. So the thread
that meets it is parked for good, and one of our own makes the checklist and ends the process. No
`finally` block or exit handler of the script's runs after that.
"""

import _thread
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from pystate._common.alert_kinds import KINDS, Ignored
from pystate._common.patches import patched
from pystate._common.processes import kill_descendants
from pystate._common.text import counted
from pystate.cli._audit.guard import Guard
from pystate.cli._audit.peers import Peers
from pystate.cli._script import run_as_main
from pystate.cli._session import Session, after_import

if TYPE_CHECKING:
    from pystate.monitor._script.rehearsal import Rehearsal

_PASSES_WITHOUT_AN_UPDATE = 2100
_PARK = signal.SIGURG
_SECONDS_TO_PARK, _SECONDS_BETWEEN_LINES = 10, 10


class AuditOptions(NamedTuple):
    steps: int
    is_json: bool
    page: Path
    ignored: Ignored
    watching: dict[str, Any]
    """Further options for `watch`."""


class Stop(NamedTuple):
    reason: str
    """A whole sentence, or nothing if the script has made its updates."""
    has_failed: bool = False
    is_the_end: bool = False


class Supervisor:
    def __init__(self, options: AuditOptions) -> None:
        self._options = options
        rules = [
            f"{kind}:{name}" if name else kind
            for kind, name in options.ignored.rules
            if kind in KINDS
        ]
        watching = {"out": None, "tape": True, "ranges_every": 1, "on_fault": "warn"}
        self._session = Session(watching | options.watching | {"ignore": rules})
        self._guard = Guard(self._before_damage, self._session.is_a_rank)
        self._peers = Peers()
        self._rehearsal: Rehearsal | None = None
        self._stop: Stop | None = None
        self._is_parked = threading.Event()
        self._process = os.getpid()
        self._passes: Counter[int] = Counter()
        self._from_forks, self._to_supervisor = os.pipe()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._patches = ExitStack()
        # The script may replace or close its own streams.
        self._output, self._errors = (
            open(os.dup(number), "w", errors="backslashreplace")  # noqa: SIM115
            for number in (1, 2)
        )

    def run(self, target: str, arguments: list[str], is_module: bool) -> NoReturn:
        self._target = target
        if self._options.is_json:
            os.dup2(2, 1)
        self._session.before_discovery = self._join_watches
        after_import("torch", self._session.patch_torch)
        self._guard.start()
        self._patches.enter_context(patched("os:_exit", self._halting_instead))
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(_PARK, lambda *_: self._stop and self._halt(self._stop))
        self._thread.start()
        self._guard.spared_thread = self._thread.ident
        self._say(f"running {target} for {counted(self._options.steps, 'update')}.")
        stop = Stop("The script ended by itself.", is_the_end=True)
        try:
            run_as_main(target, arguments, is_module, lambda _: None)
        except SystemExit as error:
            if error.code not in (None, 0):
                stop = Stop(f"The script exited with {error.code!r:.300}.", has_failed=True)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            stop = Stop(f"The script raised {error!r:.300}.", has_failed=True)
        if os.getpid() != self._process:  # A fork has run to the script's end.
            os._exit(int(stop.has_failed))
        self._halt(stop)

    # These run in the script's threads.

    def _join_watches(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from pystate._instrument.intercept import never_compiled, never_inlined
        from pystate.monitor._script.rehearsal import Rehearsal

        self._rehearsal, look = Rehearsal(), never_compiled(lambda: self._look())

        def looking_first(run_backward: Callable[..., Any]) -> Callable[..., Any]:
            def look_and_run(*args: Any, **kwargs: Any) -> Any:
                look()
                return run_backward(*args, **kwargs)

            return look_and_run

        register_optimizer_step_post_hook(never_inlined(lambda *_: look()))
        self._patches.enter_context(patched("torch.autograd:_engine_run_backward", looking_first))

    def _look(self) -> None:
        if threading.current_thread() is self._thread or os.getpid() != self._process:
            return
        assert self._rehearsal is not None
        self._peers.connect()
        self._rehearsal.take_stock()
        updates = self._rehearsal.updates
        self._passes[updates] += 1
        if self._stop is not None or updates >= self._options.steps:
            self._halt(Stop(""))
        if self._rehearsal.incidents:
            self._halt(Stop("The script was stopped at its first NaN or inf."))
        if (passes := self._passes[updates]) > _PASSES_WITHOUT_AN_UPDATE:
            self._halt(Stop(f"The script was stopped after {passes:,} passes without an update."))

    def _before_damage(self, deed: str) -> NoReturn:
        frames = (
            one for one in reversed(traceback.extract_stack()) if _is_the_scripts(one.filename)
        )
        where = next((f" at {one.filename}:{one.lineno}" for one in frames), "")
        reason = f"The script was stopped{where}, as it was about to {deed}."
        if not deed.startswith("start"):
            reason += " To audit more of it, give it a new folder for its outputs."
        if os.getpid() != self._process:
            os.write(self._to_supervisor, reason.encode(errors="replace"))
            threading.Event().wait()
        self._halt(Stop(reason))

    def _halting_instead(self, exit_now: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        def halt_or_exit(status: int) -> NoReturn:
            if os.getpid() != self._process or threading.get_ident() == self._guard.spared_thread:
                exit_now(status)
            self._halt(Stop(f"The script exited with {status}.", bool(status), not status))

        return halt_or_exit

    def _on_interrupt(self, *_: object) -> None:
        if os.getpid() == self._process:
            self._say("interrupted.")
            self._exit(130)

    def _halt(self, stop: Stop) -> NoReturn:
        self._peers.connect()
        self._stop = self._stop or stop
        if threading.current_thread() is threading.main_thread() or not stop.reason:
            self._is_parked.set()
        while True:
            with suppress(BaseException):  # A signal's handler may raise.
                time.sleep(3600)

    # These run in our own.

    def _supervise(self) -> None:
        status = 2
        try:
            stop = self._await_stop()
            self._park_the_script()
            status = self._conclude(stop)
        except BaseException:
            traceback.print_exc(file=self._errors)
        finally:
            self._exit(status)

    def _await_stop(self) -> Stop:
        said_at, said = time.monotonic(), 0
        while self._stop is None:
            if select.select([self._from_forks], [], [], 0.05)[0]:
                self._stop = Stop(os.read(self._from_forks, 4096).decode(errors="replace"))
            elif (posted := self._peers.read("stop")) is not None:
                self._stop = self._stop or Stop(*posted)
            elif self._rehearsal is not None and self._rehearsal.has_hung:
                self._stop = self._stop or Stop("The script was stopped at a hang.")
            updates = self._rehearsal.updates if self._rehearsal else 0
            if updates > said and time.monotonic() > said_at + _SECONDS_BETWEEN_LINES:
                self._say(f"{updates} of {self._options.steps} updates.")
                said_at, said = time.monotonic(), updates
        if self._rehearsal is not None:
            self._rehearsal.stop_looking_for_hangs()
        self._peers.post("stop", self._stop)
        return self._stop

    def _park_the_script(self) -> None:
        """Its main thread may be waiting for another rank or thread, and then needs no parking."""
        if not self._is_parked.wait(1) and self._rehearsal is not None:
            from torch.nn.modules.module import register_module_forward_pre_hook

            register_module_forward_pre_hook(lambda *_: self._look())
            self._is_parked.wait(_SECONDS_TO_PARK)
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]

    def _conclude(self, stop: Stop) -> int:
        if self._rehearsal is None and self._peers.count == 1:
            reason = f"No torch optimizer was used in this process. {stop.reason}"
            if self._options.is_json:
                empty: dict[str, Any] = {key: [] for key in ("findings", "notes", "checklist")}
                facts = {"exit_status": 2, "updates": 0, "page": None, "remarks": [reason]}
                print(json.dumps(facts | empty, indent=2), file=self._output, flush=True)
            self._say(f"could not audit. {reason}", always=True)
            return 2
        from pystate.cli._audit.checklist import Conclusion

        conclusion = Conclusion(self._options, self._session, self._rehearsal, self._say)
        if self._peers.rank:
            report = conclusion.report_of_rank(stop)
            _park_when_it_wakes()
            self._peers.post(f"report/{self._peers.rank}", report)
            self._peers.wait_for("done")
            return 0
        reports = {0: conclusion.report_of_rank(stop), **self._peers.collect("report")}
        status = conclusion.publish(self._target, reports, self._guard.close(), self._output)
        _park_when_it_wakes()
        self._peers.post("done", True)
        return status

    def _say(self, text: str, always: bool = False) -> None:
        if always or os.environ.get("RANK", "0") == "0":
            print(f"pystate audit: {text}", file=self._errors, flush=True)

    def _exit(self, status: int) -> NoReturn:
        try:
            self._guard.spared_thread = threading.get_ident()
            _park_when_it_wakes()
            self._guard.close()
            kill_descendants()
            self._errors.flush()
        finally:
            os._exit(status)


def _park_when_it_wakes() -> None:
    """The main thread may be waiting for a rank or a worker, whose end would raise there."""
    _thread.interrupt_main(_PARK)


def _is_the_scripts(file: str) -> bool:
    prefixes = sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]) + os.sep, "<"
    is_library = "-packages" in file or file.startswith(tuple(f"{x}/lib" for x in prefixes[:2]))
    return not (is_library or file.startswith(prefixes[2:]) or file.endswith("bin/pystate"))
