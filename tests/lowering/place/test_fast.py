"""`precision="fast"`: what it narrows, what it leaves alone, and that it stays close to PyTorch."""

import pytest
import torch
from torch import nn, randn

import tico
from tests.lowering.harness import assert_close, check
from tests.lowering.place.blocks import Stack
from tests.lowering.place.test_placement import LAYERS, built, padded, products
from tico.circle.contents import FORMAT_VERSION
from tico.program.cost.launches import option, passes_of
from tico.program.specs import BFLOAT8_B, BFLOAT16, GELU_FROM_TABLE
from tico.runtime.session import loaded_model


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_two_passes_and_stays_close(name):
    program = check(*built(name), precision="fast")
    assert {(call.args[1].dtype, passes_of(call)) for call in products(program)} == {(BFLOAT8_B, 2)}


def test_only_what_goes_from_product_to_product_becomes_block_floats():
    program = check(*built("vit"), precision="fast")
    qkv, out, up, down, *_ = products(program)
    assert [call.results[0].dtype for call in (qkv, out, up, down)] == [BFLOAT8_B, BFLOAT16, BFLOAT8_B, BFLOAT16]
    assert {x.dtype for call in program.calls if "attention" in call.function for x in call.args} == {BFLOAT8_B}


@pytest.mark.parametrize(
    ("has_norm", "scales", "tables"),
    [(True, (1, 1), 2), (False, (1, 1), 0), (True, (0.2, 1), 1), (True, (0.7, 0.7), 0), (True, (3, 0.8), 2)],
)
def test_gelu_comes_from_the_table_only_where_its_argument_is_known_to_be_large(has_norm, scales, tables):
    torch.manual_seed(0)
    layers = []
    for scale in scales:
        layers += [nn.LayerNorm(128) if has_norm else nn.Identity(), nn.Linear(128, 128), nn.GELU()]
        layers[-2].weight.data *= scale
    model, x = tico.convert(nn.Sequential(*layers).eval(), (randn(512, 128),)), randn(512, 128)
    with tico.load(model, "emulator", "fast", fallback=False) as session:
        assert_close(session(x), nn.Sequential(*layers)(x).detach(), 0.08 if tables else 0.02)
        calls = products(loaded_model(session).latest_runner().program)
    assert sum(option(call, "fused_activation") == GELU_FROM_TABLE for call in calls) == tables


@pytest.mark.parametrize(("length", "dtype"), [(64, BFLOAT8_B), (70, BFLOAT16)])
def test_a_boolean_mask_of_whole_tiles_does_too(length, dtype):
    torch.manual_seed(0)
    program = check(Stack(2, 4, 32, 512, norm_first=False), *padded(3, length, 128), precision="fast")
    assert [call.kwargs["attn_mask"].dtype for call in program.calls if "attn_mask" in call.kwargs] == [dtype] * 2


def test_small_and_grouped_filters_keep_their_accuracy():
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 128, 1), nn.Conv2d(128, 256, 3), nn.GELU(), nn.Conv2d(256, 256, 3, groups=2)
    program = check(nn.Sequential(*layers), randn(1, 32, 12, 12), precision="fast")
    pointwise, *others = (call for call in program.calls if call.function in ("ttnn.linear", "ttnn.conv2d"))
    assert (pointwise.args[1].dtype, passes_of(pointwise)) == (BFLOAT16, 3)
    assert [(option(call, "weights_dtype"), passes_of(call)) for call in others] == [(BFLOAT8_B, 2), (BFLOAT16, 3)]
    assert option(others[0], "activation") != GELU_FROM_TABLE


def test_a_bfp4_matrix_takes_one_pass():
    torch.manual_seed(0)
    assert set(map(passes_of, products(check(nn.Linear(64, 64), randn(8, 64), precision="bfp4")))) == {1}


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
