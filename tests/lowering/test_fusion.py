"""Products, norms and activations: what fuses, and what only looks as if it would."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.lowering.harness import Net, assert_close, calls, check, launching_calls, program_of
from tico.program.specs import BFLOAT4_B, BFLOAT8_B

SLOPE = math.sqrt(2 / math.pi)
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "tanh gelu": lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * torch.pow(x, 3.0)))),
    "factored gelu": lambda x: x * 0.5 * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    "erf gelu": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "silu": lambda x: x * torch.sigmoid(x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_bias_and_activation_go_into_linear(name):
    net = Net(lambda m, x: ACTIVATIONS[name](x @ m.w + m.b), w=torch.randn(16, 40) / 4, b=torch.randn(40))
    assert calls(net, torch.randn(2, 5, 16), precision="fp32") == {"linear": 1}


def test_a_convolution_asks_for_the_exact_gelu():
    program = check(nn.Sequential(nn.Conv2d(4, 4, 3), nn.GELU()), torch.randn(1, 4, 8, 8))
    (config,) = (call.kwargs["conv_config"] for call in program.calls if call.function == "ttnn.conv2d")
    assert repr(config.option("activation")) == "ttnn.UnaryWithParam(ttnn.UnaryOpType.GELU, 0.0)"


def test_another_polynomial_is_no_gelu():
    net = Net(lambda m, x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.05 * x * x * x))))
    assert "gelu" not in calls(net, torch.randn(4, 8), precision="fp32")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: torch.log(x * x + 1), {"multiply": 1, "log1p": 1}),
        (lambda x: torch.log(1 - x), {"neg": 1, "log1p": 1}),
        (lambda x: torch.exp(x) - 1, {"expm1": 1}),
        (lambda x: 1 - torch.exp(x), {"expm1": 1, "neg": 1}),
        (lambda x: torch.log(x * x + 2), {"multiply": 1, "add": 1, "log": 1}),
        (lambda x: torch.exp(x) + 1, {"exp": 1, "add": 1}),
    ],
)
def test_small_numbers_are_not_lost_beside_1(function, expected):
    net = Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(32, 8, bias=False))
    model, small = tico.convert(net, (torch.zeros(4, 32),)), torch.randn(4, 32) / 100  # the example shows no need
    with tico.load(model, "emulator", fallback=False) as session:
        assert_close(session(small), net(small), 0.02)
    assert launching_calls(program_of(model)) == {"linear": 1, **expected}


def test_an_antialiased_resize_is_two_products_unless_the_model_looks_for_nan():
    def resized(x):
        return F.interpolate(x, (5, 9), mode="bicubic", antialias=True)

    x = torch.rand(1, 2, 24, 40)
    assert calls(Net(lambda m, x: resized(x)), x) == {"linear": 2, "permute": 2}
    x[0, 0, 3, 3] = torch.nan
    check(Net(lambda m, x: resized(x).nan_to_num(7.0)), x)


def test_result_that_is_read_twice_keeps_its_activation_apart():
    net = Net(lambda m, x: (y := m.fc(x)) + F.gelu(y), fc=nn.Linear(8, 8))
    assert calls(net, torch.randn(4, 8)) == {"linear": 1, "gelu": 1, "add": 1}


def test_layer_scale_goes_into_the_weights():
    net = Net(lambda m, x: m.fc(x) * m.scale, fc=nn.Linear(8, 12), scale=torch.randn(12))
    assert calls(net, torch.randn(2, 4, 8), precision="fp32") == {"linear": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_with_residual(dtype):
    def forward(m, x, residual):
        wide = (x + residual).float()
        return m.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype)

    net = Net(forward, weight=torch.randn(40, dtype=dtype))
    assert calls(net, *torch.randn(2, 2, 5, 40, dtype=dtype).unbind()) == {"rms_norm": 1}


def test_norm_over_another_axis_is_no_rms_norm():
    net = Net(lambda m, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6))
    assert "rms_norm" not in calls(net, torch.randn(6, 6), precision="fp32")


def test_sum_that_goes_on_is_not_folded_into_the_norm():
    net = Net(lambda m, x, y: m.norm(total := x + y) * total, norm=nn.LayerNorm(40))
    assert calls(net, torch.randn(5, 40), torch.randn(5, 40)) == {"add": 1, "layer_norm": 1, "multiply": 1}


@pytest.mark.parametrize(
    "shapes", [((5, 7), (3, 7, 4)), ((2, 1, 5, 7), (3, 7, 4)), ((2, 3, 2, 5, 7), (2, 3, 2, 7, 4)), ((7,), (7, 4))]
)
def test_matmul_broadcasts(shapes):
    found = calls(Net(lambda m, a, b: a @ b), *map(torch.randn, shapes), precision="fp32")
    assert found["matmul"] == 1


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_softmax_of_large_numbers_on_an_inner_axis(function):
    check(Net(lambda m, x: function(x, 1)), torch.randn(2, 5, 3) * 60, precision="fp32")


@pytest.mark.parametrize(("precision", "dtype"), [("bfp8", BFLOAT8_B), ("bfp4", BFLOAT4_B)])
def test_block_floats_are_for_the_matrix_alone(precision, dtype):
    program = check(nn.Linear(64, 32), torch.randn(4, 64), precision=precision)
    assert [weight.tensor.shape for weight in program.weights if weight.tensor.dtype is dtype] == [(64, 32)]
    assert len(program.weights) == 2


def test_patches_meet_their_class_token_without_a_transpose():
    def forward(m, x):
        patches = m.patches(x).flatten(2).transpose(1, 2)
        return m.norm(torch.cat([m.token, patches], 1) + m.places)

    parts = {"token": torch.randn(1, 1, 8), "places": torch.randn(1, 7, 8), "norm": nn.LayerNorm(8)}
    program = check(Net(forward, patches=nn.Conv2d(3, 8, 2, 2), **parts), torch.randn(1, 3, 4, 6))
    names = [call.function for call in program.calls]
    assert "ttnn.permute" not in names[names.index("ttnn.linear") :]
