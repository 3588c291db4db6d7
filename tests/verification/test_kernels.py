"""Each call against the emulator. An emulator with a planted fault stands for the real kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.generation import tiny
from tests.standalone.test_repro import Faulty, changed
from tests.support import Function
from tico.devices.ttnn.backend import SimulatorBackend
from tico.jobs.exporting.generation import check_generation

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def plant(monkeypatch):
    def plant(function, change):
        device = Faulty(function, changed(change))
        monkeypatch.setattr(SimulatorBackend, "open_device", lambda *_: device)

    return plant


def verified(module, **options):
    return tico.verify(module.eval(), tico.convert(module, (X,)), (X,), device="simulator", **options)


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1), nn.Linear(32, 32, bias=False), nn.Softmax(-1))


def test_sound_kernels_agree_call_by_call(plant):
    plant("", None)
    report = verified(network(), layers=True)
    assert report.passed and [kernel.function for kernel in report.kernels] == ["ttnn.linear", "ttnn.softmax"] * 2
    assert all(0 < kernel.error == kernel.emulator_error < 0.02 for kernel in report.kernels)
    assert "All 4 calls agree" in report.text() and "on its own operands" in report.text(layers=True)


@pytest.mark.parametrize("layers", [False, True])
def test_the_first_kernel_to_differ_is_blamed_and_not_those_that_inherit_its_error(plant, layers):
    plant("ttnn.softmax", lambda y: y.flip(-1))
    report = verified(network(), layers=layers)
    assert not report.passed and [bool(kernel.failure) for kernel in report.kernels] == [False, True, False, True]
    place = report.divergence
    assert (place.stage, place.culprit, place.source.module) == ("device", "ttnn.softmax", "1")
    assert "First kernel to differ from the emulator: ttnn.softmax" in report.text()


def test_a_move_must_be_exact_even_where_the_outputs_pass(plant):
    plant("ttnn.pad", lambda y: y * 1.002)
    report = verified(Function(lambda x: F.pad(x, (0, 3))), layers=True, precision="fp32")
    assert report.passed and report.divergence is None
    assert "First kernel to differ from the emulator: ttnn.pad" in report.text()


def test_one_wrong_element_in_a_large_result_is_found(plant):
    plant("ttnn.linear", lambda y: y.index_put((torch.tensor(3), torch.tensor(5)), y[3, 5] + y.max() / 2))
    (kernel,) = verified(nn.Linear(32, 4096), layers=True).kernels
    assert kernel.error < 0.03 and "largest error" in kernel.failure


def test_decoding_is_checked_call_by_call(plant, tmp_path):
    plant("ttnn.transformer.paged_scaled_dot_product_attention_decode", lambda y: F.pad(y[..., :16], (0, 16)))
    module, model = tiny.exported("llama")
    model.save(tmp_path / "model.circle")
    report = check_generation(module, str(tmp_path / "model.circle"), tico.Tolerance(), True, "simulator")
    assert [output.passed for output in report.outputs] == [True, False]
    assert report.divergence.culprit.endswith("attention_decode")
