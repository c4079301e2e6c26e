"""`pystate run`: runs a script, and watches each optimizer that the script creates."""

import atexit
import os
import sys
from argparse import Namespace

from pystate._common.alert_kinds import HANG, Ignored
from pystate.cli._script import run_as_main, split_command
from pystate.cli._session import Session, after_import


def run(arguments: Namespace) -> int:
    options = vars(arguments).copy()
    words, is_module = options.pop("words"), options.pop("is_module")
    del options["command"]
    options["out"] = os.path.expanduser(options["out"])
    try:
        target, script_arguments = split_command(words, is_module)
        ignored = Ignored.of(options.get("ignore"), "--ignore")
        is_blind = ignored.covers(HANG) or options.get("max_alerts") == 0
        if is_blind and options.get("on_hang") == "abort":
            raise ValueError('--on-hang abort needs the alert "hang", which is turned off.')
        if os.path.isfile(options["out"]):
            raise ValueError(f"--out {options['out']} is a file. Name a folder.")
    except ValueError as error:
        print(f"pystate run: {error}", file=sys.stderr)
        return 2
    options["out"] = os.path.abspath(options["out"])  # The script may change its directory.
    session = Session(options)
    # This runs after the script's own exit handlers, and after any traceback has been printed.
    atexit.register(session.print_closing_line, os.getpid())
    after_import("torch", session.patch_torch)
    try:
        run_as_main(target, script_arguments, is_module, session.examine)
    except BaseException as error:
        if not session.finish(isinstance(error, SystemExit) and error.code in (None, 0)):
            return 1
        raise
    return 0 if session.finish(has_succeeded=True) else 1
