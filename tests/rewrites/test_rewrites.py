import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Function, assert_exports, operators


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(vector, 0.5, 2)
    return norm


@pytest.mark.parametrize(
    ("conv", "name"),
    [
        (lambda: nn.Conv2d(4, 4, 3, bias=False), "CONV_2D"),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), "DEPTHWISE_CONV_2D"),
        (lambda: nn.ConvTranspose2d(4, 4, 2, 2), "TRANSPOSE_CONV"),
    ],
)
def test_batch_norm_and_activation_fold_into_a_convolution(conv, name):
    model = assert_exports(nn.Sequential(conv(), batch_norm(4), nn.ReLU6()), torch.randn(2, 4, 6, 6))
    assert operators(model) == {name: 1, "TRANSPOSE": 2}


def test_they_fold_into_a_1d_convolution_too():
    module = nn.Sequential(nn.Conv1d(3, 4, 3), batch_norm(4, nn.BatchNorm1d), nn.ReLU())
    assert operators(assert_exports(module, torch.randn(2, 3, 6))) == {"CONV_2D": 1, "TRANSPOSE": 2, "RESHAPE": 2}


def test_a_result_with_another_reader_is_not_fused():
    module = Function(lambda m, x: (y := m.conv(x), m.norm(y).relu()), conv=nn.Conv2d(3, 4, 1), norm=batch_norm(4))
    assert operators(assert_exports(module, torch.randn(1, 3, 4, 4)))["MUL"] == 1


def test_nhwc_is_carried_through_branches():
    def branches(m, x):
        x = x + m.a(x).sigmoid()
        joined = torch.cat([F.pad(x, (1, 0)), F.pad(m.b(x) * x.mean((2, 3), keepdim=True), (0, 1))], 1)
        return m.c(joined[:, 1:, ::2])

    module = Function(branches, a=nn.Conv2d(4, 4, 3, padding=1), b=nn.Conv2d(4, 4, 1), c=nn.Conv2d(7, 2, 2))
    assert operators(assert_exports(module, torch.randn(2, 4, 6, 5)))["TRANSPOSE"] == 2


def test_constants_fold_and_repeats_are_shared():
    module = Function(
        lambda m, x: (x + (m.w.t() * 2).cos()).exp() * (x + (m.w.t() * 2).cos()).exp(), w=torch.randn(3, 2)
    )
    assert operators(assert_exports(module, torch.randn(2, 3))) == {"ADD": 1, "EXP": 1, "MUL": 1}


def test_folding_never_blows_up_the_file(tmp_path):
    def wide(m, x):
        return x + (m.v[:, None] * m.v).sin() + m.v.repeat(500, 1) + torch.ones(500, 500).tril()

    assert_exports(Function(wide, v=torch.randn(500)), torch.randn(500, 500)).save(tmp_path / "m.circle")
    assert (tmp_path / "m.circle").stat().st_size < 30_000


def test_reshapes_and_transposes_merge():
    model = assert_exports(
        lambda x: x.permute(1, 2, 0).permute(2, 0, 1).reshape(6, 4).reshape(3, 8), torch.randn(2, 3, 4)
    )
    assert operators(model) == {"RESHAPE": 1}


def test_constant_neighbouring_indices_become_a_slice():
    x = torch.randn(2, 6)
    model = assert_exports(lambda x: x[torch.arange(2)[:, None, None], torch.arange(6)], x)
    assert operators(model) == {"RESHAPE": 1}
    assert "GATHER" in operators(assert_exports(lambda x: x[:, torch.tensor([1, 3, 2])], x))
