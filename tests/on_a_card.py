"""`pytest --device`: the tests that hold the emulator's numbers to PyTorch's, on real kernels in its place."""

from fnmatch import fnmatchcase

import pytest

from tests.lowering import harness
from tico import TicoError
from tico.devices.backend import Options
from tico.devices.ttnn.backend import EmulatorBackend, TtnnBackend
from tico.devices.ttnn.chips.card import is_simulated, open_card
from tico.devices.ttnn.chips.simulator import open_simulator

CHOSEN = (
    "tests/lowering/*",
    "tests/devices/test_any_device.py::*",
    "tests/generation/test_decoding.py::*",
    "tests/export/test_dynamic.py::test_a_model_on_the_emulator*",
    "tests/export/test_static_results.py::test_the_usual_forms_stay_on_the_device*",
    "tests/export/test_stock_transformers.py::test_an_encoder_gives_zeros*",
    "tests/export/test_stock_transformers.py::test_a_transformer_with_every_mask",
    "tests/test_models.py::test_on_the_emulator*",
)
LEFT_OUT = (
    "tests/lowering/mesh/*",  # a process has one chip or a mesh
    "*[[]cpu]",
)
FP32_BOUND = 0.01
"""The ideal emulator's fp32 is exact and a chip's is not. Each of a chip's products loses about 0.001."""


class OnACard:
    def __init__(self, device):
        self.open = {"simulator": self._simulator, "ttnn": open_card}[device]
        self.chip = None
        try:
            self.chip = self.open(Options())  # held open, since opening it takes seconds
        except TicoError as error:
            raise pytest.UsageError(f"--device {device} cannot run here. {error}") from error
        self.name = f"a {self.chip.arch} {'simulator' if device == 'simulator' or is_simulated() else 'card'}"
        self.users = set()

    def _simulator(self, options):
        """One for all tests, until it aborts. Its process ends with ours."""
        if self.chip is None or self.chip.is_lost:
            self.chip = open_simulator(Options())
            self.chip.close = lambda: None
        return self.chip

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
            return self.open(options)

        for backend in (EmulatorBackend, TtnnBackend):
            monkeypatch.setattr(backend, "open_device", open_device)
        monkeypatch.setitem(harness.TOLERANCES, "fp32", FP32_BOUND)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"{len(self.users)} tests used {self.name}.")

    def pytest_unconfigure(self):
        self.chip.close()
