"""Whole models against PyTorch. `pytest --slow tests/test_models.py` runs all eleven with their real weights."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tico
from tests.litert import run_on_litert
from tests.support import ROOT
from tests.zoo import ZOO
from tico.loading.subject import load_subject
from tico.runtime.circle_model import open_model
from tico.runtime.structure import bind


class Exported:
    def __init__(self, folder, module, args, kwargs):
        self.module, self.args, self.kwargs, self.path = module, args, kwargs, folder / "model.circle"
        tico.convert(module, args, kwargs).save(self.path)
        with torch.no_grad():
            self.expected = tree_leaves(module(*args, **kwargs))

    def on(self, device):
        with tico.load(self.path, device, fallback=False) as session:
            return tree_leaves(session(*self.args, **self.kwargs))

    def assert_within_1e_4(self, outputs):
        for actual, expected in zip(outputs, self.expected, strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))

    def assert_right_on_cpu_and_litert(self):
        self.assert_within_1e_4(self.on("cpu"))
        assert tico.verify(self.module, self.path, self.args, self.kwargs).passed  # unfolded
        self.assert_within_1e_4(
            run_on_litert(self.path, bind(open_model(self.path).main, self.args, self.kwargs), xnnpack=True)
        )

    def assert_right_on_the_emulator(self):
        for actual, expected in zip(self.on("emulator"), self.expected, strict=True):
            assert actual.dtype == expected.dtype and (actual - expected).norm() < 0.1 * expected.norm()
            assert torch.corrcoef(torch.stack([actual.flatten(), expected.flatten()]).double())[0, 1] >= 0.995

    def assert_the_mock_accepts_it(self):
        outputs = self.on("mock")
        assert [(x.shape, x.dtype, x.is_meta) for x in outputs] == [(x.shape, x.dtype, True) for x in self.expected]


def sample(name, folder):
    subject = load_subject(str(ROOT / "samples" / f"{name}.py"))
    return Exported(folder, subject.module, subject.args, subject.kwargs)


PRETRAINED = [pytest.param(name, marks=pytest.mark.hub) for name in ("minilm", "resnet50", "distilgpt2")]
RANDOM = ["small_cnn", "unet", "mobilenet", "lstm", "custom_operator"]


@pytest.fixture(scope="module", params=[*PRETRAINED, *RANDOM, *(f"tiny-{name}" for name in ZOO)])
def model(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("model"), request.param
    exported = Exported(folder, *ZOO[name[5:]].tiny()) if name.startswith("tiny-") else sample(name, folder)
    yield exported
    exported.path.unlink()


def test_on_cpu_and_litert(model):
    model.assert_right_on_cpu_and_litert()


def test_on_the_emulator(model):
    model.assert_right_on_the_emulator()


@pytest.mark.ttnn
def test_on_the_mock(model):
    model.assert_the_mock_accepts_it()


@pytest.mark.hub
def test_resnet50_is_a_clean_graph(tmp_path):
    nodes = open_model(sample("resnet50", tmp_path).path, fold=False).main.graph.nodes
    assert len(nodes) <= 80 and sum(node.op.name == "TRANSPOSE" for node in nodes) <= 2


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ZOO)
def test_the_real_zoo(name, tmp_path):
    exported = Exported(tmp_path, *ZOO[name].real())
    exported.assert_right_on_cpu_and_litert()
    exported.path.unlink()
