"""Shared by tests/ and benchmarks/."""

import os

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that is skipped for a missing package. A skipif for the platform stays",
    )


@pytest.hookimpl(tryfirst=True)  # `-m gpu` must see the markers that this adds.
def pytest_collection_modifyitems(config, items):
    gpus = torch.cuda.device_count()
    is_emulated = "CUDASIM_BUILD" in os.environ
    needs = {
        "two_gpus": gpus > 1,
        "emulated": is_emulated,
        "real_gpu": not is_emulated,
        "cpu_only": False,
    }
    unfit = set()
    for item in items:
        if item.get_closest_marker("two_gpus") or item.get_closest_marker("emulated"):
            item.add_marker("gpu")
        if item.get_closest_marker("gpu"):
            unmet = [name for name, is_met in needs.items() if not is_met]
            if not gpus or any(map(item.get_closest_marker, unmet)):
                unfit.add(item)
    # Deselected, not skipped: hundreds of expected skips would hide one that is worth a look.
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]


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
