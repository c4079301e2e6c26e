"""Runs a program, whose first rank stops to work on something else after its third update."""

import os
import runpy
import sys
import time
from itertools import count

from torch.optim.optimizer import register_optimizer_step_post_hook

SECONDS = 4
_updates = count(1)


def pause(*_):
    if next(_updates) == 3 and os.environ.get("RANK", "0") == "0":
        for _ in range(10 * SECONDS):
            time.sleep(0.1)


register_optimizer_step_post_hook(pause)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
