"""A large state that starts as zeros never passes through the host."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch

import tico
from tests.support import Function
from tico.devices.backend import Options
from tico.devices.ttnn.chips.simulator import open_simulator
from tico.devices.ttnn.execution import store
from tico.ir.data import ZeroData
from tico.program.per_chip import on_chip
from tico.program.specs import BFLOAT8_B, TILE, Spec
from tico.runtime.circle_model import open_model
from tico.runtime.session import loaded_model


def counters():
    def forward(self, x):
        return self.first.add_(x) + self.second.add_(2 * x)

    model = tico.convert(
        Function(forward, first=torch.zeros(40, 64), second=torch.zeros(40, 64)), (torch.ones(40, 64),)
    )
    state = open_model(model).state
    state.update({name: ZeroData(data.shape, data.dtype) for name, data in state.items()})
    return model


@pytest.mark.parametrize("device", ["emulator", pytest.param("simulator", marks=pytest.mark.simulator)])
def test_it_starts_and_is_reset_as_zeros_and_a_report_leaves_it_alone(device, monkeypatch):
    monkeypatch.setattr(store, "_LARGE_BYTES", 0)
    x = torch.ones(40, 64)
    with tico.load(counters(), device, fallback=False) as session:
        assert session(x).unique().tolist() == [3]
        loaded_model(session).latest_runner()._launches = None  # so that it counts them with a run of its own
        session.report()
        assert session(x).unique().tolist() == [6]
        session.reset()
        assert session(x).unique().tolist() == [3]


@pytest.mark.ttnn
def test_the_chip_clears_it(monkeypatch):
    monkeypatch.setattr(store, "_LARGE_BYTES", 0)
    with patch.object(store, "to_device", side_effect=AssertionError), tico.load(counters(), "mock") as session:
        session.reset()
        assert session.report()["launches"] > 0


@pytest.mark.simulator
@pytest.mark.parametrize("mesh", [(1, 1), (1, 2)], ids=str)
def test_real_kernels_clear_block_floats_on_every_chip(mesh):
    spec = Spec((3, 2, 32, 64), BFLOAT8_B, TILE)
    with closing(open_simulator(Options(mesh=mesh))) as device:
        cache = device.zeros(spec, device.upload(torch.full(spec.shape, 7.0), spec))
        assert not any(on_chip(device.download(cache), chip).any() for chip in range(mesh[1]))
