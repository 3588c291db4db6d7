"""Placement keeps a Program's meaning, and ttnn's own capture shows what it gained."""

import statistics
from functools import cache

import pytest
import torch
from torch import nn, randn

import tico
from tests.devices.ttnn.test_faults import armed, raising
from tests.lowering.harness import assert_close, check, program_of
from tests.lowering.place.blocks import Bottleneck, Stack
from tests.lowering.place.capture import declared_bytes, lowered_for, run_on_the_mock, with_any_sizes
from tico.program.settings import Settings
from tico.program.specs import DRAM, L1


def padded(batch, length, width):
    return randn(batch, length, width), torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


LAYERS = {
    "bert": lambda: (Stack(2, 4, 32, 512, norm_first=False), *padded(3, 70, 128)),
    "vit": lambda: (Stack(2, 2, 64, 512), randn(2, 197, 128)),
    "llama": lambda: (Stack(2, 4, 32, 352, causal=True, gated=True), randn(1, 300, 128)),
}


def built(name):
    torch.manual_seed(0)
    return LAYERS[name]()


def products(program):
    return [call for call in program.calls if call.function == "ttnn.linear"]


@pytest.mark.parametrize("name", LAYERS)
def test_a_placed_layer_gives_pytorchs_numbers(name):
    program = check(*built(name))
    assert all("program_config" in call.kwargs and call.results[0].memory is L1 for call in products(program)[:-1])


def test_an_image_is_reordered_on_the_host():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3, 2), nn.Flatten(2), nn.Linear(225, 2048)
    program = check(nn.Sequential(*layers), randn(2, 3, 31, 31))
    assert program.calls[0].function == "ttnn.conv2d"


@pytest.mark.parametrize(("width", "precision"), [(64, "bf16"), (512, "fp32")])
def test_small_products_and_float32_keep_the_plain_plan(width, precision):
    program = program_of(tico.convert(Stack(1, 2, width // 2, width), (randn(1, 64, width),)), precision)
    assert all(x.memory is DRAM for call in program.calls for x in call.results)


def test_optimize_false_gives_the_plain_plan_and_a_longer_estimate(tt_export):
    module, x = built("vit")
    tico.convert(module, (x,)).save("model.circle")
    seconds = []
    for optimize in (True, False):
        with tico.load("model.circle", "emulator", fallback=False, optimize=optimize) as session:
            assert_close(session(x), module(x).detach(), 0.02)
            seconds.append(session.report()["estimate"]["seconds"])
    assert seconds[0] < seconds[1]
    listings = [tt_export("inspect", "--program", "model.circle", *flag).output for flag in ([], ["--no-optimize"])]
    assert ["per_core_M" in listing for listing in listings] == [True, False]


@pytest.mark.parametrize("fallback", [True, False])
def test_a_refused_plan_gives_way_to_the_plain_one(fallback, monkeypatch, ideal_emulator):
    armed(monkeypatch, "emulator", "linear").append(raising(RuntimeError("TT_THROW\ninfo:\nbuffers clash with L1")))
    module, x = built("vit")
    with tico.load(tico.convert(module, (x,)), "emulator", fallback=fallback) as session:
        with pytest.warns(tico.TicoWarning, match="plain one.*clash with L1"):
            assert_close(session(x), module(x).detach(), 0.02)
        assert session.report()["host_ops"] == []


ENCODERS = {
    "bert": (12, 64, 3072, False),
    "vit": (12, 64, 3072, True),
    "minilm": (12, 32, 1536, False),
    "large": (16, 64, 4096, False),
}
SIZES = [("bert", 4, 512), ("bert", 32, 128), ("vit", 4, 257), ("vit", 32, 128), ("minilm", 16, 256), ("large", 4, 384)]


@cache
def encoder(name):
    heads, size, inner, norm_first = ENCODERS[name]
    shapes = [(2, 40, heads * size), (2, 40)][: 2 - norm_first]
    return with_any_sizes(Stack(3, heads, size, inner, norm_first), shapes)


@pytest.mark.ttnn
@pytest.mark.parametrize("precision", ["bf16", "fast"])
@pytest.mark.parametrize(
    ("name", "batch", "length"),
    [("bert", 8, 384), *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in [("vit", 8, 197), *SIZES])],
)
def test_an_encoder_stays_in_l1_and_fills_the_grid(name, batch, length, precision, mock):
    heads, size, *_ = ENCODERS[name]
    program = lowered_for(encoder(name), [(batch, length, heads * size), (batch, length)], Settings(precision))
    launches = run_on_the_mock(program, mock)
    first, last = (program.calls.index(call) for call in products(program)[4:9:4])
    layer = program.calls[first:last]
    assert sum(launches[call].dram_bytes for call in layer) == 0
    assert statistics.mean(launches[c].cores for c in layer if c.function in ("ttnn.linear", "ttnn.layer_norm")) >= 48
    assert all(launch.buffer_bytes <= declared_bytes(call) for call, launch in launches.items())
    for config in (call.kwargs["program_config"] for call in products(program)):
        assert config.option("out_block_h") == config.option("per_core_M")  # so the weights are read once


@pytest.mark.ttnn
def test_the_mock_takes_products_beside_sharded_convolutions(mock):
    module = nn.Sequential(Bottleneck(256, 64), nn.Conv2d(256, 512, 1), nn.Flatten(2), nn.Linear(784, 64)).eval()
    program = program_of(tico.convert(module, (torch.zeros(2, 256, 28, 28),)))
    assert program.is_placed and run_on_the_mock(program, mock)
