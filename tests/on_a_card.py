"""`pytest --device ttnn`: the tests that hold the emulator's numbers to PyTorch's, on the real ttnn in its place."""

import os
from fnmatch import fnmatchcase

import pytest

from tests.lowering import harness
from tico import TicoError
from tico.runtime.backend import Options
from tico.runtime.card import open_card
from tico.runtime.program_backend import EmulatorBackend, TtnnBackend

CHOSEN = (
    "tests/lowering/*",
    "tests/devices/test_any_device.py::*",
    "tests/generation/test_decoding.py::*",
    "tests/export/test_dynamic.py::test_a_model_on_the_emulator*",
    "tests/test_models.py::test_on_the_emulator*",
)
LEFT_OUT = (
    "tests/lowering/test_verifier.py::*",  # Programs that are wrong on purpose
    "*[[]cpu]",
)
FP32_BOUND = 0.01
"""The ideal emulator's fp32 is exact and a chip's is not. Each of a chip's products loses about 0.001."""


class OnACard:
    def __init__(self):
        try:
            self.chip = open_card(Options())  # held open, since opening it takes seconds
        except TicoError as error:
            raise pytest.UsageError(f"--device ttnn cannot run here. {error}") from error
        self.name = f"a {self.chip.arch} {'simulator' if os.environ.get('TT_METAL_SIMULATOR') else 'card'}"
        self.users = set()

    def pytest_report_header(self):
        return f"device: {self.name}, wherever a test names the emulator"

    def pytest_collection_modifyitems(self, config, items):
        def is_wanted(item):
            listed = [any(fnmatchcase(item.nodeid, pattern) for pattern in group) for group in (CHOSEN, LEFT_OUT)]
            # Those marked ttnn use the mock, and a process has either that or a chip.
            return listed == [True, False] and not item.get_closest_marker("ttnn")

        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)
        for parameters in (item.callspec.params for item in items if hasattr(item, "callspec")):
            if "tolerance" in parameters:
                parameters["tolerance"] = max(parameters["tolerance"], FP32_BOUND)

    @pytest.fixture(autouse=True)
    def _chip_for_emulator(self, request, monkeypatch):
        def open_device(backend, options):
            self.users.add(request.node.nodeid)
            return open_card(options)

        for backend in (EmulatorBackend, TtnnBackend):
            monkeypatch.setattr(backend, "open_device", open_device)
        monkeypatch.setitem(harness.TOLERANCES, "fp32", FP32_BOUND)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"{len(self.users)} tests used {self.name}.")

    def pytest_unconfigure(self):
        self.chip.close()
