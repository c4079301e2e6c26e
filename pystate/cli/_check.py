import json
import sys
from argparse import Namespace

from pystate._common.text import listing
from pystate.debugger import DumpAnalyzer, DumpError
from pystate.debugger._survey import survey


def run(arguments: Namespace) -> int:
    try:
        analyzer = DumpAnalyzer(arguments.dump)
        findings, count = survey(analyzer), len(analyzer.get_iterations())
        if not count:
            raise DumpError(f"{arguments.dump} holds no finished iteration.")
    except (DumpError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    if arguments.json:
        rows = [vars(one) | {"source": one.source and dict(one.source)} for one in findings]
        print(json.dumps(rows, indent=1))
        return int(bool(findings))
    for one in findings:
        when = listing(one.iterations, 8)
        print(f"{one.check}: {one.node} (rank {one.rank}, iteration {when}): {one.detail}")
        if one.source is not None:
            print(f"    {one.source.file_path}:{one.source.line_no}  {one.source.code_line}")
    print(f"{len(findings)} hits in {count} iterations.")
    return int(bool(findings))
