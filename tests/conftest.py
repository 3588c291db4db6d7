"""Markers: `ttnn` tests skip where it is missing, unless --require-ttnn; `slow` ones run only with --slow."""

import importlib.util
import sys

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take long")
    parser.addoption("--require-ttnn", action="store_true", help="fail a ttnn test that would be skipped")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("ttnn") and importlib.util.find_spec("ttnn") is None:
        version = "{}.{}".format(*sys.version_info)
        pytest.skip(f"ttnn is not installed: it has wheels for Python 3.10 and 3.12 on Linux, and this is {version}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.get_closest_marker("ttnn") and item.config.getoption("--require-ttnn"):
        report.outcome, report.longrepr = "failed", f"A ttnn test was skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
