"""Shared by tests/ and benchmarks/."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that is skipped for a missing package. A skipif for the platform stays",
    )


def pytest_collection_modifyitems(config, items):
    # Deselected, not skipped: hundreds of expected skips would hide one that is worth a look.
    if not torch.cuda.is_available():
        on_gpu = {item for item in items if item.get_closest_marker("gpu")}
        config.hook.pytest_deselected(items=list(on_gpu))
        items[:] = [item for item in items if item not in on_gpu]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    is_by_marker = call.when == "setup" and item.get_closest_marker("skipif")
    return report if is_by_marker else _fail_if_skipped(report, item.config)


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--strict-skips"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}. With --strict-skips, that is a failure."
    return report
