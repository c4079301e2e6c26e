"""What watch adds to the memory of a training run."""

import gc
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import pystate
from tests.helpers import run_python


class WithTable(nn.Linear):
    def __init__(self, megabytes):
        super().__init__(8, 8)
        self.register_buffer("table", torch.ones(megabytes * 250_000))

    def forward(self, x, mask=None):
        return super().forward(x[..., :8] * self.table[:8].sum() / 8).tanh()


def constant_buffer(model):
    for _ in range(40):
        model(torch.ones(8)).sum().backward()


def recurrent_cell(model):
    h = torch.ones(8)
    for _ in range(300):
        h = model(h)
    h.sum().backward()


def expanded_mask(model):
    model(torch.ones(8), torch.zeros(1000, 1000).expand(196, -1, -1)).sum().backward()


def large_batches(model):
    for _ in range(60):
        model(torch.ones(2_400_000)).sum().backward()


# The megabytes of the model's buffer, and those that watch may add. Of these, 8 are for its own
# code and 36 KiB for each call's random state.
WORK = {
    "40 accumulated batches, a constant 32 MB buffer": (constant_buffer, 32, 42),
    "a cell called 300 times, a 4 MB buffer": (recurrent_cell, 4, 24),
    "a 4 MB mask expanded to 784 MB": (expanded_mask, 0, 12),
    "60 accumulated batches of 9.6 MB": (large_batches, 0, 277),
}


def peak_growth(name, watched):
    work, megabytes, _ = WORK[name]
    torch.manual_seed(0)
    model = WithTable(megabytes)
    optimizer, watch = torch.optim.AdamW(model.parameters()), pystate.watch
    before = resident()
    watching = watched and watch(model, optimizer, out=None)
    for _ in range(4):
        work(model)
        optimizer.step()
        optimizer.zero_grad()
    assert not watched or watching.step == 4
    return resident("VmHWM") - before  # getrusage would give the peak of the parent process.


def resident(field="VmRSS"):
    gc.collect()
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.parametrize("name", WORK)
def test_what_is_kept_for_a_replay(report_memory, benchmark, name):
    def in_a_new_process(watched):
        code = (
            f"import benchmarks.test_watch_memory as b; print(b.peak_growth({name!r}, {watched}))"
        )
        return int(run_python(code).stdout)

    measure = partial(peak_growth, name) if benchmark.disabled else in_a_new_process
    report_memory(f"watch, {name}", max(0, measure(True) - measure(False)), WORK[name][2] * 1e6)


def test_growth_over_10_000_steps(report_memory, benchmark):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)), nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    with pystate.watch(model, optimizer, out=None) as watching:
        for step in range(600 if benchmark.disabled else 10_500):
            if step == 500:
                before = resident()
            watching.run(lambda x: model(x).square().mean().backward(), torch.randn(4, 8))
            optimizer.step()
            optimizer.zero_grad()
        report_memory("watch, growth over 10,000 steps", max(0, resident() - before), at_most=2e6)
