"""`pystate report`: writes the HTML page of a saved incident again."""

import sys
from argparse import Namespace

from pystate.monitor._incidents.saving import rebuild_report


def run(arguments: Namespace) -> int:
    try:
        print(rebuild_report(arguments.path))
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0
