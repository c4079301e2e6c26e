import argparse
from collections.abc import Sequence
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
    report = add("report", "write an incident's HTML page again")
    report.add_argument("path", help="an incident's folder, such as incidents/step-000058-rank-0")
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
