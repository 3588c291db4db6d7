"""Markers: `ttnn`, `simulator` and `hub` tests skip, with a reason, where they cannot run; see also --slow."""

import importlib.util
import os
import sys
from functools import cache

import pytest
import torch
from click.testing import CliRunner

from tests.standalone.torch_ttnn import Name
from tico.devices.ttnn.cache.disk_cache import cache_folder
from tico.devices.ttnn.chips import sfpi
from tico_cli import main


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow or simulator")
    parser.addoption("--strict-skips", action="store_true", help="fail a ttnn or hub test that would be skipped")
    parser.addoption(
        "--device",
        choices=["emulator", "simulator", "ttnn"],
        default="emulator",
        help="simulator and ttnn run the device tests alone, on real kernels",
    )


def pytest_configure(config):
    if (device := config.getoption("--device")) != "emulator":
        from tests.on_a_card import OnACard

        config.pluginmanager.register(OnACard(device))


def _is_slow(item):
    return any(map(item.get_closest_marker, ("slow", "simulator")))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]


@cache
def hub_is_reachable():
    from huggingface_hub import hf_hub_download

    try:
        return bool(hf_hub_download("microsoft/resnet-50", "config.json"))
    except Exception:
        return False


def pytest_runtest_setup(item):
    if any(map(item.get_closest_marker, ("ttnn", "simulator"))) and importlib.util.find_spec("ttnn") is None:
        version = "{}.{}".format(*sys.version_info)
        pytest.skip(f"ttnn is not installed: it has wheels for Python 3.10 and 3.12 on Linux, and this is {version}")
    if item.get_closest_marker("simulator") and not os.environ.get("TT_EXPORT_TTSIM"):
        pytest.skip("TT_EXPORT_TTSIM names no simulator")
    if item.get_closest_marker("hub") and not hub_is_reachable():
        pytest.skip("the Hugging Face hub cannot be reached")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.config.getoption("--strict-skips") and any(map(item.get_closest_marker, ("ttnn", "hub")))
    if required and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"This test may not be skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _own_weight_cache(tmp_path_factory):
    """So that the tests neither fill nor trust the user's weights. Kernels take seconds each, so those are shared."""
    kept = cache_folder()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TT_EXPORT_CACHE", str(tmp_path_factory.mktemp("weight_cache")))
        patch.setattr(sfpi, "cache_folder", lambda: kept)
        yield


@pytest.fixture
def ideal_emulator(monkeypatch):
    """Each call gives its meaning, rounded once. For tests that hold a Program to tighter bounds than kernels keep."""
    monkeypatch.setattr("tico.devices.ttnn.emulator.Emulator.is_ideal", True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def tt_export(tmp_path, monkeypatch):
    """Run the command line in an empty folder, and assert its exit status. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args, status=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status and "Traceback" not in result.output, result.output
        return result

    yield run
    for name, module in list(sys.modules.items()):  # the next test has other files of the same names
        if str(vars(module).get("__file__") or vars(module).get("__path__")).count(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def torch_ttnn(monkeypatch):
    monkeypatch.setitem(sys.modules, "ttnn", Name("ttnn"))
