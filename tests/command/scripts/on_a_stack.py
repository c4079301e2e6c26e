"""Arguments: a trainer or "loop", the stack, the fault, and the numbers of the batches."""

import os
import sys
import warnings

import torch.distributed as dist

from pystate._common.distributed import yield_to_gloo_at_exit
from tests.integrations.stacked import TRAINERS, samples
from tests.monitor.stacks import STACKS, train

warnings.simplefilter("ignore")
yield_to_gloo_at_exit()  # The trainers make their own groups.
trainer, stack, fault, *numbers = sys.argv[1:]
numbers = list(map(int, numbers))
if trainer == "loop":
    answer = train(STACKS[stack], numbers, fault, "bare").fingerprint
else:
    answer = TRAINERS[trainer](stack, "out", samples(numbers, fault))
os.write(1, f"\nanswer {answer}\n".encode())
dist.destroy_process_group()
