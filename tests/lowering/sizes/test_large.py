"""Operators at sizes that ttnn takes only in parts, or in another form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

import tico
from tests.lowering.harness import Net, launching_calls, program_of
from tests.lowering.kernel_cases import Case
from tico.program.calls import FUNCTIONS, Refused
from tico.program.specs import BFLOAT16, DEVICE, DRAM, ROW_MAJOR, Memory, Spec

LONG = 132_001
"""Just too long for a row of int32 to be sliced whole, and with no divisor that would help."""


def pre_emphasis(x):
    return x[..., 1:] - 0.97 * x[..., :-1]


def coloured(*shape):
    return Net(lambda m, classes: m.colours[classes], colours=torch.rand(21, 3)), randint(21, shape)


def sampled(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


def integers(*shape):
    return randint(-(2**30), 2**30, shape, dtype=torch.int32)


# Each is about the smallest that takes its path, with how often its Program must make the calls that show it.
SMALLEST = {
    "images": (Case(lambda: (nn.Conv2d(3, 4, 3, 1, 1), randn(70, 3, 64, 64))), {"conv2d": 2, "concat": 1}),
    "dead taps": (Case(lambda: (nn.Conv2d(64, 8, 3, 1, 500, 500), randn(1, 64, 9, 9))), {"linear": 1}),
    "wide average": (Case(lambda: (nn.AvgPool2d(1280, ceil_mode=True), randn(1, 32, 7, 7) + 1)), {"mean": 1}),
    "wide maximum": (Case(lambda: (nn.MaxPool2d((99, 2), ceil_mode=True), randn(1, 8, 50, 6)), "fp32"), {"max": 1}),
    "long average": (Case(lambda: (nn.AvgPool1d(50, 20), randn(1, 2, 200)), "fp32"), {"add": 7}),
    "lookup": (Case(lambda: coloured(1, 257, 257)), {"embedding": 1}),
    "one long row": (Case(lambda: (lambda x: x[:, 1:] + x[:, :-1], integers(1, LONG)), bound=0), {"slice": 2}),
    "long rows": (Case(lambda: (lambda x: x.roll(7, -1), integers(2, LONG)), bound=0), {"concat": 1}),
    "long rows swap": (Case(lambda: (lambda x: x.transpose(0, 1), integers(2, 2, LONG)), bound=0), {"to_layout": 0}),
    "frames": (Case(lambda: (lambda x: torch.cat([x[1:], x[:1]]).view(-1, 160).T, randn(2, 160_000))), {"concat": 1}),
    "many indices": (
        Case(lambda: (lambda t, at: t[at], integers(5, 2), randint(5, (65_537,))), bound=0),
        {"gather": 1},
    ),
}
FULL_SIZE = {
    "batch of 256": lambda: (nn.Conv2d(512, 512, 3, 1, 1), torch.zeros(256, 512, 7, 7)),
    "1,000 boxes": lambda: (nn.Conv2d(256, 256, 3, 1, 1), torch.zeros(1000, 256, 7, 7)),
    "dilation of 36": lambda: (nn.Conv2d(2048, 256, 3, 1, 36, 36), torch.zeros(1, 2048, 64, 128)),
    "window wider than its image": lambda: (nn.AvgPool2d(1280, ceil_mode=True), torch.zeros(1, 32, 7, 7)),
    "lookup": lambda: coloured(1, 512, 512),
    "grid_sample": lambda: (sampled, torch.zeros(1, 3, 512, 512), torch.zeros(1, 512, 512, 2)),
    "30 seconds of sound": lambda: (pre_emphasis, torch.zeros(1, 480_000)),
}


@pytest.mark.parametrize("device", ["emulator", pytest.param("simulator", marks=pytest.mark.simulator)])
@pytest.mark.parametrize("name", SMALLEST)
def test_the_numbers_are_pytorchs(name, device):
    case, expected = SMALLEST[name]
    found = launching_calls(program_of(tico.convert(*case.build()), case.precision))
    assert {function: found.get(function, 0) for function in expected} == expected, found
    case.check(device)


@pytest.mark.ttnn
@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_mock_takes_the_full_size_in_few_launches(name, mock):
    module, inputs = Case(FULL_SIZE[name]).build()
    with tico.load(tico.convert(module, inputs), "mock", fallback=False) as session:
        assert session(*inputs).shape == module.to("meta")(*(x.to("meta") for x in inputs)).shape
        assert session.report()["launches"] <= 100


def rows(*shape, memory=DRAM):
    return Spec(shape, BFLOAT16, ROW_MAJOR, memory)


def row(name, *args, **kwargs):
    return pytest.param(FUNCTIONS[f"ttnn.{name}"], args, kwargs, id=name)


def convolution(batch, side, channels, gap):
    sizes = dict(in_channels=channels, out_channels=256, batch_size=batch, input_height=side, input_width=side)
    window = dict(kernel_size=(3, 3), padding=(gap, gap), dilation=(gap, gap))
    image, weight = rows(batch, side, side, channels), rows(256, channels, 3, 3, memory=Memory.HOST)
    return row("conv2d", device=DEVICE, input_tensor=image, weight_tensor=weight, **sizes, **window)


TOO_LARGE = [
    convolution(1000, 14, 256, 1),
    convolution(1, 128, 2048, 36),
    row("slice", rows(1, 480_000), [0, 1], [1, 480_000], [1, 1]),
    row("reshape", rows(1, 480_000), (3000, 160)),
    row("permute", rows(2, 3, 480_000), [1, 0, 2]),
    row("concat", [rows(1, 960_000)] * 2, 0),
    row("expand", rows(1, 480_000), [2, 480_000]),
]


@pytest.mark.parametrize(("function", "args", "kwargs"), TOO_LARGE)
def test_what_the_mock_refuses_is_refused_without_it(function, args, kwargs):
    with pytest.raises(Refused, match="L1"):
        function.result_specs(args, kwargs)
