"""`precision="fast"`: what it narrows, what it leaves alone, and that it stays close to PyTorch."""

import pytest
import torch
from torch import nn, randn

import tico
from tests.lowering.harness import assert_close, check
from tests.lowering.place.blocks import Bottleneck, Stack
from tests.lowering.place.test_placement import LAYERS, built, padded, products
from tico.circle.contents import FORMAT_VERSION
from tico.program.cost.launches import option, passes_of
from tico.program.specs import BFLOAT8_B, BFLOAT16, GELU_FROM_TABLE
from tico.runtime.session import loaded_model


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_two_passes_and_stays_close(name):
    program = check(*built(name), precision="fast")
    assert {(call.args[1].dtype, passes_of(call)) for call in products(program)} == {(BFLOAT8_B, 2)}


def test_only_the_hidden_values_become_block_floats():
    qkv, out, up, down, *_ = products(check(*built("vit"), precision="fast"))
    assert [call.results[0].dtype for call in (qkv, out, up, down)] == [BFLOAT16, BFLOAT16, BFLOAT8_B, BFLOAT16]
    assert option(up, "fused_activation") == GELU_FROM_TABLE


@pytest.mark.parametrize(("length", "dtype"), [(64, BFLOAT8_B), (70, BFLOAT16)])
def test_a_boolean_mask_of_whole_tiles_does_too(length, dtype):
    torch.manual_seed(0)
    program = check(Stack(2, 4, 32, 512, norm_first=False), *padded(3, length, 128), precision="fast")
    assert [call.kwargs["attn_mask"].dtype for call in program.calls if "attn_mask" in call.kwargs] == [dtype] * 2


def test_grouped_filters_keep_their_accuracy():
    torch.manual_seed(0)
    module = nn.Sequential(Bottleneck(64, 32), nn.Conv2d(64, 64, 3, groups=64))
    program = check(module, randn(1, 64, 12, 12), precision="fast")
    passes = [passes_of(call) for call in program.calls if call.function == "ttnn.conv2d"]
    assert set(passes[:-1]) == {2} and passes[-1] == 3


def test_a_module_can_be_left_out():
    module, x = built("vit")
    precision = {"": "fast", "layers.1": "bf16"}
    with tico.load(tico.convert(module, (x,)), "emulator", precision, fallback=False) as session:
        assert_close(session(x), module(x).detach(), 0.03)
        program = loaded_model(session).latest_runner().program
    assert [passes_of(call) for call in products(program)] == [2] * 4 + [3] * 4


@pytest.mark.parametrize(("precision", "version"), [("bfp8", 1), ("fast", FORMAT_VERSION)])
def test_a_file_that_stores_it_needs_format_version_2(precision, version, tt_export, tmp_path):
    source = "import torch\nmodel = torch.nn.Linear(64, 64).eval()\nexample_inputs = (torch.randn(2, 64),)\n"
    (tmp_path / "model.py").write_text(source)
    assert tt_export(str(tmp_path / "model.py"), "-o", "model.circle", "--precision", precision).exit_code == 0
    with open("model.circle", "rb") as file:
        assert f'"format":{version}'.encode() in file.read().replace(b" ", b"")
    with tico.load("model.circle", "emulator") as session:
        assert session.report()["precision"] == {"": precision}
