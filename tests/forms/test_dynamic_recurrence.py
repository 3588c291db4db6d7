"""Recurrent layers over a dynamic length, which a file holds as a loop."""

import io

import pytest
import torch
from torch import nn

import tico
from tests.forms.judge import assert_runs, expected_of, reopened
from tests.operators.judges import check
from tests.support import operators
from tico.circle import read_model, write_model
from tico.ir.decompositions.recurrent import CELLS
from tico.runtime.circle_model import open_model

LENGTH = ({0: torch.export.Dim("steps")},)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, num_layers=2, bidirectional=True, batch_first=True, proj_size=2)
        self.gru, self.rnn = nn.GRU(4, 6), nn.RNN(4, 2, bias=False, bidirectional=True)

    def forward(self, x):
        y, last = self.lstm(x)
        return y, last, self.gru(y.transpose(0, 1)), self.rnn(y[0])


@pytest.mark.slow
def test_layers_on_cpu_and_litert(tmp_path):
    others = [(torch.randn(3, 9, 3),), (torch.randn(1, 1, 3),)]
    found = check(Layers(), (torch.randn(2, 4, 3),), tmp_path / "m.circle", dynamic=[(0, 1)], others=others)
    assert (found.count("RECURRENT"), found.count("WHILE")) == (4, 0)


@pytest.mark.parametrize("device", ["emulator", "litert", pytest.param("mock", marks=pytest.mark.ttnn)])
def test_each_length_runs_unrolled(device):
    module, calls = nn.LSTM(3, 5, bidirectional=True).eval(), [(torch.randn(n, 2, 3),) for n in (4, 1)]
    model = reopened(tico.convert(module, calls[0], dynamic_shapes=LENGTH))
    assert_runs(model, calls, expected_of(module, calls), device)


def test_only_a_dynamic_length_needs_version_2(tmp_path):
    module, x = nn.GRU(3, 5).eval(), torch.randn(4, 2, 3)
    for shapes, loops in ((None, 0), (LENGTH, 1)):
        tico.convert(module, (x,), dynamic_shapes=shapes).save(path := tmp_path / "m.circle")
        assert operators(tico.CircleModel(open_model(path, fold=False)))["WHILE"] == loops
        assert (b'"subgraphs"' in path.read_bytes()) == bool(loops)


def test_a_loop_that_does_something_else_is_not_folded():
    model, x = tico.convert(nn.RNN(3, 5).eval(), (torch.ones(4, 2, 3),), dynamic_shapes=LENGTH), torch.ones(3, 2, 3)
    write_model(open_model(model), file := io.BytesIO())
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(CELLS, "rnn_tanh", CELLS["rnn_relu"])  # as if the reader knew another decomposition
        opened = tico.CircleModel(read_model(file.getbuffer(), "the model"))
    assert operators(opened)["RECURRENT"] == 0
    torch.testing.assert_close(opened(x), model(x))
