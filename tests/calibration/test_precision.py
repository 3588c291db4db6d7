"""Formats by module path, the choice that a file stores, and the search for one."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tico
from tests.support import ROOT, Function
from tests.zoo import ZOO
from tico.program import precision
from tico.runtime.circle_model import open_model
from tico.runtime.session import loaded_model

X = torch.randn(32, 64, generator=torch.Generator().manual_seed(1))


class Branches(nn.Module):
    """The result hardly depends on `faint`."""

    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))
        self.faint = nn.Linear(64, 32)

    def forward(self, x):
        return self.main(x) + self.faint(x).tanh() / 100


def converted(module, *args, **kwargs):
    return tico.convert(module.eval(), args, kwargs)


def calls(model, function, **options):
    with tico.load(model, device="emulator", fallback=False, **options) as session:
        return [call for call in loaded_model(session).latest_runner().program.calls if call.function == function]


def matrices(model, **options):
    return {call.args[1].shape: call.args[1].dtype.name for call in calls(model, "ttnn.linear", **options)}


def pcc(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].item()


def test_the_longest_path_decides_even_where_an_activation_is_fused():
    found = matrices(converted(Branches(), X), precision={"": "bfp4", "main": "bfp8", "main.2": "bf16"})
    assert found == {(64, 96): "BFLOAT8_B", (96, 32): "BFLOAT16", (64, 32): "BFLOAT4_B"}


def test_an_override_reaches_a_convolution():
    model = converted(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), torch.rand(1, 8, 9, 9))
    configs = [call.kwargs["conv_config"] for call in calls(model, "ttnn.conv2d", precision={"2": "bfp8"})]
    assert [config.option("weights_dtype").name for config in configs] == ["BFLOAT16", "BFLOAT8_B"]


def test_an_fp32_module_computes_in_float32(ideal_emulator):
    module = Branches()
    with tico.load(converted(module, X), device="emulator", precision={"main": "fp32"}) as session:
        # What is left is the bfloat16 of `faint`, and of the sum.
        torch.testing.assert_close(session(X), module(X), rtol=2**-8, atol=2e-4)


@pytest.fixture(scope="module")
def bert():
    module, args, kwargs = ZOO["minilm"].tiny()
    return module, tico.convert(module, args, kwargs), kwargs


def test_fused_projections_take_the_widest_of_their_formats(bert):
    asked = {"": "bfp4", "encoder.layer.0.attention.self.key": "bfp8"}
    products = calls(bert[1], "ttnn.linear", precision=asked)
    assert [call.args[1].dtype.name for call in products if call.args[1].shape == (64, 192)] == [
        "BFLOAT8_B",
        "BFLOAT4_B",
    ]


@pytest.mark.parametrize("path", ["embeddings", "encoder.layer.0", "encoder.layer.1.attention.self.value"])
def test_fp32_and_bfloat16_modules_work_together(bert, path):
    module, model, kwargs = bert
    with tico.load(model, device="emulator", precision={path: "fp32"}, fallback=False) as session:
        actual = session(**kwargs).last_hidden_state
    torch.testing.assert_close(actual, module(**kwargs).last_hidden_state, rtol=0.03, atol=0.05)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"mian": "bfp8"}, "module 'mian'.*such as: main"),
        ({"mai": "bfp8"}, "module 'mai'"),
        ({3: "bfp8"}, "module 3"),
        ({"main": "int8"}, "of 'main' is 'int8'"),
        (["bfp8"], "Choose one of"),
        ("auto", "stores none"),
    ],
)
def test_a_wrong_precision_is_explained(asked, message):
    with pytest.raises(tico.InputError, match=message):
        tico.load(converted(Branches(), X), device="emulator", precision=asked)


def test_the_choice_keeps_its_bound_on_other_inputs_and_travels_with_the_file(tmp_path):
    module = Branches()
    model = converted(module, X)
    formats = tico.choose_precision(model, [X, (X.flip(1),), {"x": -X}], min_pcc=0.999)
    assert formats == {"": "bf16", "main.0": "fast", "main.2": "fast", "faint": "bfp4"}
    model.save(path := tmp_path / "model.circle")
    chosen = {(64, 96): "BFLOAT8_B", (96, 32): "BFLOAT8_B", (64, 32): "BFLOAT4_B"}
    assert matrices(path) == matrices(path, precision="auto") == chosen
    with tico.load(path, device="emulator") as session:
        assert session.report()["precision"] == formats
        unseen = torch.randn(32, 64)
        assert pcc(session(unseen), module(unseen)) >= 0.999
    assert tico.verify(module, path, (X,), device="emulator").passed


def test_the_error_is_spent_where_it_saves_time():
    """Both layers are as large and as harmful, and one has 64 times the rows."""

    def forward(m, few, many):
        return m.few(few), m.many(many)

    torch.manual_seed(0)
    layers = {name: nn.Linear(256, 256) for name in ("few", "many")}
    inputs = torch.randn(32, 256), torch.randn(2048, 256)
    model = converted(Function(forward, **layers), *inputs)
    formats = tico.choose_precision(model, [inputs], min_pcc=0.9998)
    assert formats["many"] == "fast" and formats["few"] in ("bf16", "bfp8")


def test_only_an_explicit_precision_overrules_the_stored_one():
    model = converted(Branches(), X)
    precision.store(open_model(model), "bfp4")
    assert inspect.signature(tico.load).parameters["precision"].default == "bf16"
    assert set(matrices(model).values()) == {"BFLOAT4_B"}
    assert set(matrices(model, precision="bf16").values()) == {"BFLOAT16"}


def test_a_stored_format_of_a_later_release_is_refused_unless_overruled():
    model = converted(Branches(), X)
    open_model(model).settings["precision"] = {"formats": {"": "bfp2"}}
    with pytest.raises(tico.FileFormatError, match="does not know"):
        tico.load(model, device="emulator")
    assert set(matrices(model, precision="bfp8").values()) == {"BFLOAT8_B"}


def test_projections_that_are_fused_get_one_format(bert):
    module, _, kwargs = bert
    formats = tico.choose_precision(tico.convert(module, (), kwargs), [kwargs], min_pcc=0.999)
    assert len({formats[f"encoder.layer.0.attention.self.{name}"] for name in ("query", "key", "value")}) == 1
    assert "bfp4" in formats.values()


@pytest.mark.parametrize(
    ("calibration", "min_pcc", "message"),
    [([], 0.99, "got none"), (X, 0.99, "in a list"), ([X], 1, "between 0 and 1"), ([X], 1 - 1e-9, "nothing smaller")],
)
def test_a_search_that_cannot_work_stores_nothing(calibration, min_pcc, message):
    model = converted(Branches(), X)
    with pytest.raises(tico.InputError, match=message):
        tico.choose_precision(model, calibration, min_pcc)
    assert set(matrices(model).values()) == {"BFLOAT16"}


def test_the_stored_file_of_the_first_release_keeps_its_choice():
    path = ROOT / "tests/stored/v1/precision.circle"
    assert matrices(path) == {(16, 32): "BFLOAT8_B", (32, 8): "BFLOAT4_B"}


SAMPLE = ROOT / "samples/small_cnn.py"


def test_the_command_line_chooses_stores_and_overrules(tt_export):
    tt_export(SAMPLE, "-o", "plain.circle", "--no-verify")
    (image,) = open_model("plain.circle").main.graph.inputs
    np.save("image.npy", torch.rand(image.static_shape).numpy())
    auto = ["--precision", "auto", "--calibration", "image.npy"]
    assert "on 1 calibration input" in tt_export(SAMPLE, "-o", "m.circle", *auto, "--min-pcc", "0.9").output
    assert "Precision: bfp" in tt_export("inspect", "m.circle").output
    assert re.search("bfloat[48]_b", tt_export("inspect", "m.circle", "--program").output)
    listing = tt_export("inspect", "m.circle", "--program", "--precision", "bf16").output
    assert not re.search("bfloat[48]_b", listing)
    assert (
        "nothing smaller" in tt_export(SAMPLE, "-o", "no.circle", *auto, "--min-pcc", "0.99999999999", status=1).output
    )
    assert not Path("no.circle").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "nowhere=bfp8"], "module 'nowhere'"),
        (["--precision", "int8"], "MODULE=FORMAT"),
        (["--precision", "bfp8", "--precision", "bfp4"], "Keep one"),
        (["--min-pcc", "0.9"], "are for --precision auto"),
    ],
)
def test_the_command_line_explains_a_wrong_precision(tt_export, options, message):
    assert message in tt_export(SAMPLE, "-o", "m.circle", *options, status=2).output
