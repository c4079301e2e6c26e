import json
import sys
from argparse import Namespace
from pathlib import Path

from pystate.comparison._plot import write_page
from pystate.comparison._recorded.checkpoints import diff_checkpoints
from pystate.comparison._recorded.dumps import diff_dumps
from pystate.comparison._recorded.result import Diff
from pystate.debugger import DumpError

_MOST_SHOWN = 20


def run(arguments: Namespace) -> int:
    try:
        diff = _diff(arguments)
        headline, text = _headline(diff, arguments.exact), _text(diff)
        if arguments.html:
            write_page(arguments.html, headline, text, diff.points)
    except (DumpError, OSError, ValueError, LookupError, TypeError) as error:
        print(f"pystate diff: {error}", file=sys.stderr)
        return 2
    print(json.dumps(diff.as_data(), indent=1) if arguments.json else f"{headline}\n{text}".strip())
    return int(bool(diff.partings))


def _diff(arguments: Namespace) -> Diff:
    first, second = Path(arguments.first), Path(arguments.second)
    for path in (first, second):
        if not path.exists():
            raise ValueError(f"{path} does not exist.")
    if not all("=" in one for one in arguments.names):
        raise ValueError("--names takes OLD=NEW: a prefix in the first, and that in the second.")
    names = dict(one.split("=", 1) for one in arguments.names)
    are_dumps = [
        any(path.glob("rank_*/dump.json")) or (path / "dump.json").exists()
        for path in (first, second)
    ]
    if are_dumps[0] != are_dumps[1]:
        dump, other = (first, second) if are_dumps[0] else (second, first)
        raise ValueError(
            f"{dump} is a dump, but {other} is not. Name two dumps or two checkpoints."
        )
    return (diff_dumps if are_dumps[0] else diff_checkpoints)(first, second, names, arguments.exact)


def _headline(diff: Diff, is_exact: bool) -> str:
    if diff.partings:
        count = len(diff.partings)
        return f"They differ{f' in {count} entries' if count > 1 else ''}."
    how = "in every bit" if is_exact else "within rounding"
    return f"They agree {how}, in {diff.compared} tensors."


def _text(diff: Diff) -> str:
    more = len(diff.partings) - _MOST_SHOWN
    rest = [f"And {more} more, which --json lists."] if more > 0 else []
    return "\n".join([*map(str, diff.partings[:_MOST_SHOWN]), *rest, *diff.notes])
