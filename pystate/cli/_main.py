"""Parses the command line of `pystate`, and runs the chosen command."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module

from pystate._common.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `pystate` command on `argv` (by default `sys.argv[1:]`); return the exit status."""
    parser = argparse.ArgumentParser(prog="pystate", description="Fast training utilities.")
    parser.add_argument("--version", action="version", version=f"pystate {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = add("demo", "train a small model until a NaN appears, and show the report")
    demo.add_argument("--out", metavar="FOLDER", help="save the incident and its HTML page there")
    add("doctor", "print how pystate was built, and which CPU features and GPUs it uses")
    check = add("check", "look for common faults in a dump; exit 1 on hits, 2 if it cannot be read")
    check.add_argument("dump", help="the folder that was given to pystate.debugger.record")
    check.add_argument("--json", action="store_true", help="print the hits as JSON")
    diff = add("diff", "compare two dumps or checkpoints; exit 1 if they differ, 2 on an error")
    diff.add_argument(
        "first", metavar="A", help="a dump's folder, or a checkpoint's file or folder"
    )
    diff.add_argument("second", metavar="B", help="the dump or checkpoint to compare A with")
    diff.add_argument(
        "--exact", action="store_true", help="require equal bits, with no tolerance for rounding"
    )
    diff.add_argument("--json", action="store_true", help="print the result as JSON")
    diff.add_argument(
        "--html", metavar="FILE", help="write an HTML page that plots the error against depth"
    )
    diff.add_argument(
        "--names",
        metavar="OLD=NEW",
        action="append",
        default=[],
        help="match names that start with OLD in A to those with NEW in B; may be repeated",
    )
    report = add("report", "regenerate the HTML report of a saved incident")
    report.add_argument("path", help="an incident's folder, such as incidents/step-000058-rank-0")
    _add_run_flags(
        add("run", "run an unchanged training script, and find the operation behind any NaN or inf")
    )
    _add_audit_flags(
        add("audit", "look for mistakes in a script's first updates; exit 1 if any, 2 on an error")
    )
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
        help="a safetensors, torch or NumPy file, the index of a sharded checkpoint, or a folder",
    )
    scan.add_argument(
        "--ignore",
        metavar="NAME",
        action="append",
        default=[],
        help="pass over the tensors with this in their name, such as a mask of infinities; * is a "
        "wildcard; may be repeated",
    )
    scan.add_argument("--json", action="store_true", help="print the result as JSON")

    arguments = parser.parse_args(argv)
    # Each command is a module with a `run`, imported late so that --help need not wait for torch.
    status: int = import_module(f"pystate.cli._{arguments.command}").run(arguments)
    return status


def _add_script_flags(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    command.allow_abbrev = False  # The script's own flags must not be taken for ours.
    flag = partial(command.add_argument, default=argparse.SUPPRESS)
    flag(
        "-m",
        dest="is_module",
        action="store_true",
        default=False,
        help="run a module, as python -m does",
    )
    flag(
        "--group",
        choices=("world", "alone"),
        help="which ranks raise or skip together (default: those of a wrapper such as DDP)",
    )
    flag(
        "--ignore",
        metavar="KIND[:NAME]",
        action="append",
        help="silence a kind of alert, or only for the names that hold NAME, as in "
        "no-gradient:pooler; may be repeated",
    )
    flag(
        "--hang-after",
        metavar="N",
        type=partial(_whole_number, 1),
        help="report a job in which nothing has moved for N seconds (default: 300, or 20 steps)",
    )
    command.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _add_audit_flags(audit: argparse.ArgumentParser) -> None:
    _add_script_flags(audit)
    audit.add_argument(
        "--steps",
        metavar="N",
        type=partial(_whole_number, 1),
        default=350,
        help="stop the script after N updates (default: 350, which is enough for every check)",
    )
    audit.add_argument(
        "--json",
        action="store_true",
        help="print the checklist as JSON, and send the script's own output to stderr",
    )
    audit.add_argument(
        "--html",
        metavar="FILE",
        default="audit.html",
        help="where the page goes; a number is added if that file exists (default: audit.html)",
    )


def _add_run_flags(run: argparse.ArgumentParser) -> None:
    """Add the options of `watch`. Most have no default here, so that those of `watch` apply."""
    _add_script_flags(run)
    flag = partial(run.add_argument, default=argparse.SUPPRESS)
    flag(
        "--out",
        metavar="FOLDER",
        default="incidents",
        help="where incidents are saved (default: incidents)",
    )
    flag(
        "--on-fault",
        choices=("raise", "skip", "warn"),
        help="what to do about a NaN or inf; skip drops the update (default: raise)",
    )
    flag(
        "--on-spike",
        choices=("warn", "skip", "raise", "ignore"),
        help="what to do about a spike of the loss or the gradient norm (default: warn)",
    )
    flag(
        "--on-hang",
        choices=("warn", "abort"),
        help="what to do about a hang; abort also ends the job, with status 124 (default: warn)",
    )
    for name, minimum, summary in (
        ("--max-incidents", 0, "save at most N incidents"),
        (
            "--max-alerts",
            0,
            "report N alerts of each kind, and then only graver ones; 0 turns alerts off",
        ),
        ("--max-skips", 0, "drop at most N updates in a row, and then raise"),
        ("--max-weight-bytes", 0, "save at most N bytes of weights in an incident"),
        ("--max-replay-bytes", 0, "hold at most N bytes for replaying a step"),
        ("--history", 0, "keep the modules' value ranges of the last N steps"),
        ("--ranges-every", 1, "scan each module's output and its gradient every N steps"),
        ("--probe-every", 1, "scan a compiled model's modules in an eager forward every N steps"),
    ):
        flag(name, metavar="N", type=partial(_whole_number, minimum), help=summary)
    flag(
        "--no-tape",
        dest="tape",
        action="store_false",
        default=True,
        help="do not record torch calls outside the model; this is faster, but a culprit is then "
        "found only in the model or the optimizer",
    )


def _whole_number(minimum: int, text: str) -> int:
    """Parse an integer of at least `minimum`. It goes through float so that 2e9 is accepted."""
    with suppress(ValueError):
        if (number := float(text)).is_integer() and number >= minimum:
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is no whole number of {minimum} or more")
