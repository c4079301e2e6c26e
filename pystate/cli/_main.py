import argparse
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module

from pystate._common.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pystate", description="Fast training utilities.")
    parser.add_argument("--version", action="version", version=f"pystate {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = add("demo", "train a small model until it goes NaN, and show the report")
    demo.add_argument("--out", metavar="FOLDER", help="save the incident and its HTML page there")
    add("doctor", "print what was built and what is in use")
    check = add("check", "look for common faults in a dump; exit 1 on hits, 2 if it cannot be read")
    check.add_argument("dump", help="the folder that was given to pystate.debugger.record")
    check.add_argument("--json", action="store_true", help="print the hits as JSON")
    diff = add("diff", "compare two dumps or checkpoints; exit 1 if they differ, 2 on an error")
    diff.add_argument(
        "first", metavar="A", help="a dump's folder, or a checkpoint's file or folder"
    )
    diff.add_argument("second", metavar="B", help="another of the same kind")
    diff.add_argument("--exact", action="store_true", help="count a difference in any bit")
    diff.add_argument("--json", action="store_true", help="print the result as JSON")
    diff.add_argument("--html", metavar="FILE", help="write a page with the error against depth")
    diff.add_argument(
        "--names",
        metavar="OLD=NEW",
        action="append",
        default=[],
        help="a prefix of names in A, and that in B",
    )
    report = add("report", "write an incident's HTML page again")
    report.add_argument("path", help="an incident's folder, such as incidents/step-000058-rank-0")
    _add_run_flags(add("run", "watch a training script as it is, and blame its whole step"))
    replay = add("replay", "replay an incident; exit 1 if no culprit is found, 2 on an error")
    replay.add_argument("folder", help="an incident's folder")
    replay.add_argument(
        "--model",
        required=True,
        metavar="MODULE:FACTORY",
        help="a function without arguments that returns the model, as package.module:factory",
    )
    scan = add(
        "scan", "look for NaN and inf in checkpoints; exit 1 if any, 2 if one cannot be read"
    )
    scan.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a safetensors or torch file, an index, or a folder",
    )
    scan.add_argument("--json", action="store_true", help="print the result as JSON")

    arguments = parser.parse_args(argv)
    # Each command is a module with a `run`, imported late so that --help need not wait for torch.
    status: int = import_module(f"pystate.cli._{arguments.command}").run(arguments)
    return status


def _add_run_flags(run: argparse.ArgumentParser) -> None:
    """A flag that is not given is left out, so that the default of `watch` counts."""
    run.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    run.allow_abbrev = False  # The script's own flags must not be taken for ours.
    flag = partial(run.add_argument, default=argparse.SUPPRESS)
    flag("-m", dest="is_module", action="store_true", default=False, help="run a module")
    flag("--out", metavar="FOLDER", default="incidents", help="where incidents are saved")
    flag("--on-fault", choices=("raise", "skip", "warn"), help="what a fault does; it raises")
    flag("--on-spike", choices=("warn", "skip", "raise", "ignore"), help="and a spike; it warns")
    flag("--group", choices=("world", "alone"), help="who must agree, if no wrapper shows it")
    for name, least, summary in (
        ("--max-incidents", 0, "how many incidents are saved"),
        ("--max-alerts", 0, "how many alerts of each kind are given"),
        ("--max-skips", 0, "how many updates in a row may be dropped"),
        ("--max-weight-bytes", 0, "the most weights that an incident holds"),
        ("--max-replay-bytes", 0, "the most that is held in order to replay a step"),
        ("--history", 0, "how many steps' module ranges are kept"),
        ("--ranges-every", 1, "scan the modules' ranges every N steps"),
        (
            "--probe-every",
            1,
            "run a compiled model's forward eagerly every N steps, for its ranges",
        ),
    ):
        flag(name, metavar="N", type=partial(_whole_number, least), help=summary)
    flag(
        "--no-tape",
        dest="tape",
        action="store_false",
        default=True,
        help="blame only the model and the optimizer, which costs less",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _whole_number(least: int, text: str) -> int:
    """A size may be written as 2e9."""
    with suppress(ValueError):
        if (number := float(text)).is_integer() and number >= least:
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is no whole number of {least} or more")
