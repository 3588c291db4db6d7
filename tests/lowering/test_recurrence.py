"""LSTM, GRU and plain RNN on the device."""

import pytest
import torch
from torch import nn

import tico
from tests.lowering.harness import Net, assert_close, calls, check

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 40, num_layers=2, bidirectional=True, batch_first=True),
    "projected lstm": lambda: nn.LSTM(5, 32, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 6, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 6, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    check(LAYERS[name](), torch.randn(4, 3, 5), precision="fp32")


def test_a_given_state_and_a_single_step():
    check(nn.LSTM(5, 6, bidirectional=True), torch.randn(1, 1, 5), (torch.randn(2, 1, 6), torch.randn(2, 1, 6)))


def test_both_directions_share_a_step():
    found = calls(nn.LSTM(5, 6, bidirectional=True), torch.randn(7, 2, 5))
    assert (found["linear"], found["matmul"], found["multiply"]) == (2, 7, 21)


def test_nan_comes_through_where_it_is_tested_for():
    x = torch.randn(3, 2, 5)
    x[1, 0, 0] = torch.nan
    check(Net(lambda m, x: m.rnn(x)[0].nan_to_num(7), rnn=nn.GRU(5, 6)), x)


def test_a_mesh_splits_the_batch():
    module, x = nn.GRU(5, 6, bidirectional=True, batch_first=True).eval(), torch.randn(4, 3, 5)
    with tico.load(tico.convert(module, (x,)), "emulator", mesh=(1, 2), parallel="data", fallback=False) as session:
        assert_close(session(x), module(x), 0.02)


@pytest.mark.ttnn
@pytest.mark.parametrize(("batch", "units"), [(1, 20), pytest.param(64, 1024, marks=pytest.mark.slow)])
def test_a_hundred_steps_in_both_directions_take_1200_launches(batch, units):
    module, x = nn.LSTM(16, units, bidirectional=True, batch_first=True).eval(), torch.randn(batch, 100, 16)
    with tico.load(tico.convert(module, (x,)), "mock", fallback=False) as session:
        session(x)
        assert session.report()["launches"] <= 1200
