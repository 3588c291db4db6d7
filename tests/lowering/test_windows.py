"""Convolutions, pools and resizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.lowering.harness import Net, calls, check, launching_calls, node_calls, program_of
from tico.ir import ops
from tico.program.specs import DRAM

IMAGE = (2, 6, 9, 11)
CONVOLUTIONS = {
    "strided": (lambda: nn.Conv2d(6, 5, 3, 2, 1), IMAGE),
    "dilated": (lambda: nn.Conv2d(6, 5, (3, 2), padding=(2, 0), dilation=2), IMAGE),
    "uneven padding": (lambda: nn.Conv2d(6, 5, 2, padding="same"), IMAGE),
    "grouped": (lambda: nn.Conv2d(6, 9, 3, groups=3), IMAGE),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, padding=1, groups=6), IMAGE),
    "depthwise times two": (lambda: nn.Conv2d(6, 12, 3, groups=6), IMAGE),
    "1-D": (lambda: nn.Conv1d(6, 5, 4, 2), (2, 6, 20)),
    "one pixel wide": (lambda: nn.Conv2d(6, 5, (3, 1), (2, 1), (1, 0)), (1, 6, 40, 1)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 5, (4, 3), (2, 3), 1, (1, 2)), IMAGE),
    "transposed 1-D": (lambda: nn.ConvTranspose1d(6, 5, 8, 4, 2), (1, 6, 7)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    make, shape = CONVOLUTIONS[name]
    assert calls(make(), torch.randn(shape), precision="fp32")["conv2d"] == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(6, 5, 1),
        lambda: nn.Conv2d(6, 5, 4, 4),
        lambda: nn.ConvTranspose2d(6, 5, 2, 2),
        lambda: nn.Conv2d(6, 5, (1, 10)),
    ],
    ids=["pointwise", "patches", "transposed patches", "narrow result"],
)
def test_convolution_as_a_product(make):
    found = calls(make(), torch.randn(IMAGE))
    assert (found["linear"], found.get("conv2d")) == (1, None)


@pytest.mark.parametrize(("outputs", "groups"), [(5, 1), (9, 3), (6, 6), (12, 6)])
def test_weights_that_are_inputs(outputs, groups):
    net = Net(lambda m, x, w, b: F.conv2d(x, w, b, (2, 1), 1, (1, 2), groups).relu())
    assert "conv2d" not in calls(net, torch.randn(IMAGE), torch.randn(outputs, 6 // groups, 3, 2), torch.randn(outputs))


def test_3d_convolution():
    x, weight, bias = torch.randn(2, 3, 5, 4, 6), torch.randn(4, 3, 2, 3, 3), torch.randn(4)
    geometry = {"stride": (2, 1, 1), "dilation": (2, 1, 1)}

    def build(g, x):
        filters = g.tensor(weight.permute(2, 3, 4, 1, 0))
        return g.op(ops.CONV_3D, x, filters, g.tensor(bias), padding=((1, 1),) * 3, **geometry)

    assert node_calls(build, x, F.conv3d(x, weight, bias, padding=1, **geometry), "fp32")["conv2d"] == 1


def pool(op, size, step, padding=((0, 0), (0, 0)), **attrs):
    return lambda g, x: g.op(op, x, kernel=(size, size), stride=(step, step), padding=padding, **attrs)


AROUND, AFTER = ((1, 1), (1, 1)), ((0, 1), (0, 1))
POOLS = {
    "max": (nn.MaxPool2d(3, 2, 1), pool(ops.MAX_POOL_2D, 3, 2, AROUND)),
    "max, ceil": (nn.MaxPool2d(2, ceil_mode=True), pool(ops.MAX_POOL_2D, 2, 2, AFTER)),
    "max, dilated": (nn.MaxPool2d(2, 1, dilation=2), pool(ops.MAX_POOL_2D, 2, 1, dilation=(2, 2))),
    "avg": (
        nn.AvgPool2d(3, 2, 1),
        lambda g, x: pool(ops.AVERAGE_POOL_2D, 3, 2)(g, g.pad(x, ((0, 0), *AROUND, (0, 0)))),
    ),
    "avg, inside only": (nn.AvgPool2d(3, 2, 1, count_include_pad=False), pool(ops.AVERAGE_POOL_2D, 3, 2, AROUND)),
    "avg, ceil": (nn.AvgPool2d(2, ceil_mode=True), pool(ops.AVERAGE_POOL_2D, 2, 2, AFTER)),
}


@pytest.mark.parametrize("name", POOLS)
def test_pool_is_one_call_or_composed_in_float32(name):
    (module, build), x, function = POOLS[name], torch.randn(IMAGE) - 2, f"{name[:3]}_pool2d"
    assert node_calls(build, x, module(x)) == {function: 1}
    assert function not in node_calls(build, x, module(x), "fp32")


def test_global_pool_is_a_mean():
    x = torch.randn(2, 6, 9, 9) - 2
    assert node_calls(pool(ops.AVERAGE_POOL_2D, 9, 1), x, F.avg_pool2d(x, 9)) == {"mean": 1}


@pytest.mark.parametrize("options", [{"scale_factor": (2, 3)}, {"size": (13, 5)}], ids=str)
def test_nearest(options):
    assert ("upsample" in calls(nn.Upsample(**options), torch.randn(IMAGE))) == ("scale_factor" in options)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize(("size", "corners"), [((18, 22), False), ((4, 17), True)])
def test_bilinear(size, corners, precision):
    x, mode = torch.randn(IMAGE), {"align_corners": corners, "half_pixel_centers": not corners}
    expected = F.interpolate(x, size, mode="bilinear", align_corners=corners)
    found = node_calls(lambda g, x: g.op(ops.RESIZE_BILINEAR, x, size=size, **mode), x, expected, precision)
    assert found["multiply"] <= 4


def residual_block():
    def forward(m, x):
        x = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        return (m.expand(F.silu(m.norm(m.middle(x)))) + x).relu()

    layers = {"stem": nn.Conv2d(3, 32, 3, padding=1), "middle": nn.Conv2d(32, 16, 3, padding=1)}
    return Net(forward, norm=nn.BatchNorm2d(16), expand=nn.Conv2d(16, 32, 1), **layers)


def test_chain_stays_flattened_and_sharded():
    program = check(residual_block(), torch.randn(1, 3, 16, 16))
    names = [call.function.removeprefix("ttnn.") for call in program.calls]
    assert names[names.index("conv2d") :][:5] == ["conv2d", "max_pool2d", "conv2d", "conv2d", "add"]
    assert launching_calls(program)["to_memory_config"] == 1


def test_1d_chain_is_transposed_only_at_its_start():
    net = Net(lambda m, x: F.gelu(m.b(F.gelu(m.a(x)))).mT, a=nn.Conv1d(4, 8, 3), b=nn.Conv1d(8, 8, 3, 2))
    assert calls(net, torch.randn(1, 4, 40)) == {"permute": 1, "conv2d": 2}


@pytest.mark.ttnn
def test_what_is_too_large_for_l1_is_sliced():
    x = torch.zeros(1, 3, 1024, 1024)
    model = tico.convert(residual_block(), (x,))
    stem = next(call for call in program_of(model).calls if call.function == "ttnn.conv2d")
    assert stem.results[0].memory is DRAM
    with tico.load(model, device="mock", fallback=False) as session:
        assert session(x).shape == (1, 32, 512, 512)
