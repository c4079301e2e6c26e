"""`pystate audit`: runs a script's first updates, stops it, and prints a checklist.

Only `checklist` imports torch, because the script may first set environment variables for it.
"""

import os
import sys
from argparse import Namespace
from pathlib import Path

from pystate._common.alert_kinds import EXPERIMENTS, KINDS, Ignored
from pystate.cli._audit.supervisor import AuditOptions, Supervisor
from pystate.cli._script import split_command


def run(arguments: Namespace) -> int:
    page = Path(arguments.html).expanduser().absolute()  # The script may change its directory.
    try:
        target, words = split_command(arguments.words, arguments.is_module)
        ignored = Ignored.of(vars(arguments).get("ignore"), "--ignore", (*KINDS, *EXPERIMENTS))
        if page.is_dir() or not os.access(next(filter(Path.exists, page.parents)), os.W_OK):
            raise ValueError(f"{page} cannot be written. Name another file with --html.")
    except ValueError as error:
        print(f"pystate audit: {error}", file=sys.stderr)
        return 2
    watching = {key: vars(arguments).get(key) for key in ("group", "hang_after")}
    options = AuditOptions(arguments.steps, arguments.json, page, ignored, watching)
    Supervisor(options).run(target, words, arguments.is_module)
