"""`pystate check`: looks for common faults in a dump that the debugger has recorded."""

import json
import sys
from argparse import Namespace

from pystate._common.text import listing
from pystate.debugger import DumpAnalyzer, DumpError
from pystate.debugger._survey import survey


def run(arguments: Namespace) -> int:
    try:
        analyzer = DumpAnalyzer(arguments.dump)
        hits = survey(analyzer)
        iteration_count = len(analyzer.get_iterations())
        if not iteration_count:
            raise DumpError(f"{arguments.dump} holds no finished iteration.")
    except (DumpError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    if arguments.json:
        rows = [vars(hit) | {"source": hit.source and dict(hit.source)} for hit in hits]
        print(json.dumps(rows, indent=1))
        return 1 if hits else 0
    for hit in hits:
        iterations = listing(hit.iterations, 8)
        print(f"{hit.check}: {hit.node} (rank {hit.rank}, iteration {iterations}): {hit.detail}")
        if hit.source is not None:
            print(f"    {hit.source.file_path}:{hit.source.line_no}  {hit.source.code_line}")
    print(f"{len(hits)} hits in {iteration_count} iterations.")
    return 1 if hits else 0
