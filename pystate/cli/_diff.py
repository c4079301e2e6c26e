"""`pystate diff`: compares two dumps, or two checkpoints."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from pystate.comparison._plot import write_page
from pystate.comparison._recorded.checkpoints import diff_checkpoints
from pystate.comparison._recorded.dumps import diff_dumps
from pystate.comparison._recorded.result import Diff
from pystate.debugger import DumpError

_MAX_SHOWN = 20


def run(arguments: Namespace) -> int:
    try:
        diff = _diff(arguments)
        headline = _headline(diff, arguments.exact)
        text = _text(diff)
        if arguments.html:
            write_page(arguments.html, headline, text, diff.points)
    except (DumpError, OSError, ValueError, LookupError, TypeError) as error:
        print(f"pystate diff: {error}", file=sys.stderr)
        return 2
    print(json.dumps(diff.as_data(), indent=1) if arguments.json else f"{headline}\n{text}".strip())
    return 1 if diff.differences else 0


def _diff(arguments: Namespace) -> Diff:
    first, second = Path(arguments.first), Path(arguments.second)
    for path in (first, second):
        if not path.exists():
            raise ValueError(f"{path} does not exist.")
    if not all("=" in pair for pair in arguments.names):
        raise ValueError("--names takes OLD=NEW: a prefix of names in A, and its counterpart in B.")
    names = dict(pair.split("=", 1) for pair in arguments.names)
    is_dump = _is_dump(first)
    if is_dump != _is_dump(second):
        dump, other = (first, second) if is_dump else (second, first)
        raise ValueError(
            f"{dump} is a dump, but {other} is not. Name two dumps or two checkpoints."
        )
    compare = diff_dumps if is_dump else diff_checkpoints
    return compare(first, second, names, arguments.exact)


def _is_dump(path: Path) -> bool:
    return any(path.glob("rank_*/dump.json")) or (path / "dump.json").exists()


def _headline(diff: Diff, is_exact: bool) -> str:
    if diff.differences:
        count = len(diff.differences)
        return f"They differ in {count} entries." if count > 1 else "They differ."
    how = "in every bit" if is_exact else "within rounding"
    return f"They agree {how}, in {diff.compared} tensors."


def _text(diff: Diff) -> str:
    more = len(diff.differences) - _MAX_SHOWN
    rest = [f"And {more} more, which --json lists."] if more > 0 else []
    return "\n".join([*map(str, diff.differences[:_MAX_SHOWN]), *rest, *diff.notes])
