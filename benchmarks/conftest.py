from functools import partial

import pytest
import torch

from benchmarks.manual import rewrite_manual
from benchmarks.race import Race
from benchmarks.results import Results, Row
from pystate._common.text import table
from tests.helpers import EMULATED, ROOT

RESULTS = Results()


def pytest_addoption(parser):
    parser.addoption("--into-docs", action="store_true", help="rewrite the manual's figures")


@pytest.fixture
def race(benchmark):
    """`race(ours, {"peer": function})` times them in turns; its result reports the ratios."""
    torch.manual_seed(0)
    return partial(Race(RESULTS).run, benchmark)


@pytest.fixture
def race_in_pairs(benchmark):
    torch.manual_seed(0)
    return partial(Race(RESULTS).run_in_pairs, benchmark)


@pytest.fixture
def report_memory(benchmark):
    def report(work, peak, at_most):
        if not benchmark._mode:  # Otherwise pytest-benchmark warns that it went unused.
            benchmark.pedantic(lambda: None)
        if not benchmark.disabled:
            RESULTS.rows.append(Row(work, "memory", peak, at_most))

    return report


@pytest.fixture
def report_count(benchmark):
    benchmark.pedantic(lambda: None)

    def report(work, count, steps, at_most=None, peer="", theirs=None):
        if not benchmark.disabled:
            RESULTS.rows.append(Row(work, "count", count, at_most, peer, theirs, rounds=steps))

    return report


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if not RESULTS.rows:
        return
    terminalreporter.section("pystate against its peers")
    figures = f"{table(RESULTS.table())}\n{RESULTS.caption()}"
    if EMULATED:  # The table is built all the same, so that a slip in it shows here.
        terminalreporter.write_line(f"{len(RESULTS.rows)} rows. The emulator's times mean nothing.")
        return
    terminalreporter.write_line(figures)
    RESULTS.save(ROOT / "build" / "benchmarks.json")
    if config.getoption("--into-docs") and exitstatus == 0:
        rewrite_manual(RESULTS, ROOT)
