"""ttnn's program cache stays bounded, however many shapes a session sees."""

from contextlib import closing

import pytest
import torch

import tico
from tests.devices.models import Mlp, X, converted
from tests.lowering.harness import Net
from tico.devices.ttnn import device as device_module
from tico.devices.ttnn.backend import EmulatorBackend
from tico.devices.ttnn.chips.mock import open_mock
from tico.devices.ttnn.emulator import Emulator
from tico.runtime import loaded

SOFTMAX = Net(lambda m, x: x.softmax(-1))


@pytest.fixture
def any_rows(monkeypatch):
    monkeypatch.setattr(device_module, "_MOST_IDLE_PROGRAMS", 2)
    monkeypatch.setattr(loaded, "_CACHED_SHAPES", 2)
    return tico.convert(SOFTMAX, (X,), dynamic_shapes=(({0: torch.export.Dim("rows")},),))


@pytest.mark.ttnn
def test_the_programs_of_closed_shapes_are_dropped(any_rows):
    with closing(open_mock()) as mock, tico.load(any_rows, "mock", fallback=False) as session:
        mock.clear_programs()
        sizes = []
        for rows in range(2, 14):
            session(torch.zeros(rows, 8))
            sizes.append(mock.cached_programs())
    assert 1 < max(sizes) <= 6


def test_the_trace_of_another_session_on_the_chip_is_captured_again(any_rows, ideal_emulator, monkeypatch):
    chip = Emulator()
    monkeypatch.setattr(EmulatorBackend, "open_device", lambda self, options: chip)
    with (
        tico.load(converted(Mlp()), "emulator", "fp32", fallback=False, trace=True) as traced,
        tico.load(any_rows, "emulator", "fp32", fallback=False) as session,
    ):
        for rows in range(2, 30):
            x = torch.randn(rows, 8)
            torch.testing.assert_close(session(x), SOFTMAX(x))
            for scale in (1, rows, -1):
                torch.testing.assert_close(traced(X * scale), Mlp()(X * scale))
    assert chip.cache_epoch > 1
