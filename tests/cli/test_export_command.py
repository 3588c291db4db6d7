from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tico
from tests.support import ROOT
from tests.zoo import ZOO
from tico.loading.specs import InputSpec
from tico.runtime.circle_model import open_model

HEADER = "import torch\nfrom torch import nn\n"
NET = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
    def forward(self, x):
        return super().forward(x)
"""
EXAMPLES = "    def get_example_inputs(self):\n        return {}\n"


def write(text, name="model.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEADER + text)
    return name


def input_types():
    return [str(value.type) for value in open_model("m.circle").main.graph.inputs]


@pytest.mark.parametrize(
    "text",
    [
        NET + EXAMPLES.format("(torch.randn(3, 4),)"),
        NET + EXAMPLES.format("torch.randn(3, 4)"),
        NET + EXAMPLES.format("(), {'x': torch.randn(3, 4)}"),
        "model = nn.Linear(4, 2)\nexample_inputs = (torch.randn(3, 4),)\nif __name__ == '__main__':\n    1 / 0",
    ],
)
def test_the_forms_of_a_model_file(tt_export, text):
    assert "Matches PyTorch on cpu" in tt_export(write(text), "-o", "m.circle").stdout
    assert input_types() == ["float32[3, 4]"]


def test_a_file_with_neighbours_a_bom_and_crlf_in_another_folder(tt_export):
    write(NET, "mes modèles/layers_of_mine.py")
    text = "\ufeffimport torch\r\nfrom layers_of_mine import Net\r\nmodel = Net()\r\nexample_inputs = torch.ones(4)\r\n"
    Path("mes modèles/model.py").write_bytes(text.encode())
    tt_export("mes modèles/model.py", "-o", "m.circle")
    assert input_types() == ["float32[4]"]


def test_one_of_several_modules_is_named(tt_export):
    name = write(NET + "class Other(nn.ReLU):\n    pass\n")
    assert "model.py:Other" in tt_export(name, "-o", "m.circle", status=2).stderr
    assert "--input" in tt_export("model.py:Net", "-o", "m.circle", status=2).stderr
    assert "It takes: x" in tt_export("model.py:Net", "-o", "m.circle", "--input", "y=4", status=2).stderr
    tt_export("model.py:Net", "-o", "m.circle", "--input", "x=5x4:float32", "--dtype", "float32")
    assert input_types() == ["float32[5, 4]"]


def test_dtype_applies_to_typed_inputs_too(tt_export):
    tt_export(write(NET), "-o", "m.circle", "--input", "x=5x4", "--dtype", "bf16")
    assert input_types() == ["bfloat16[5, 4]"]


@pytest.mark.parametrize(
    "text", ["x=1x3x8:float32", "x=1,3,8:fp32", " x = [1, 3, 8] : torch.float32", "x=(1, 3, 8):float"]
)
def test_shapes_as_people_type_them(text):
    assert InputSpec.parse(text) == InputSpec("x", (1, 3, 8), torch.float32)


@pytest.mark.parametrize("text", ["1x3", "x=1x-3", "x=1xx3", "x=1x3:float33", "x="])
def test_a_malformed_input_is_refused(text):
    with pytest.raises(tico.InputError):
        InputSpec.parse(text)


@pytest.mark.parametrize(
    "save",
    [
        save_file,
        torch.save,
        lambda weights, path: torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, path
        ),
    ],
)
def test_weights_are_loaded(tt_export, save):
    trained, x = nn.Linear(4, 2), torch.randn(4)
    save(trained.state_dict(), "weights")
    tt_export(write(NET), "--input", "x=4", "--weights", "weights", "-o", "m.circle")
    torch.testing.assert_close(tico.CircleModel.load("m.circle")(x), trained(x))


class Runs:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_weights_that_do_not_fit_or_hold_code_are_refused(tt_export):
    command = (write(NET), "--input", "x=4", "--weights", "w.pt", "-o", "m.circle")
    torch.save({"weight": torch.ones(2, 4)}, "w.pt")
    assert "it lacks bias" in tt_export(*command, status=2).stderr
    torch.save({"weight": Runs()}, "w.pt")
    assert "without running code" in tt_export(*command, status=2).stderr
    assert not Path("ran").exists() and not Path("m.circle").exists()


def test_a_pt2_with_other_weights(tt_export):
    trained, x = nn.Linear(4, 2), torch.randn(3, 4)
    torch.export.save(torch.export.export(nn.Linear(4, 2), (x,)), "m.pt2")
    save_file(trained.state_dict(), "w.safetensors")
    tt_export("m.pt2", "--weights", "w.safetensors", "-o", "m.circle")
    torch.testing.assert_close(tico.CircleModel.load("m.circle")(x), trained(x))


def test_errors_show_the_users_line_and_a_traceback_only_with_debug(tt_export):
    name = write(NET.replace("super().forward(x)", "x.histc(), torch.rand_like(x)"))
    error = tt_export(name, "--input", "x=4", "-o", "m.circle", status=2).stderr
    assert "aten.histc" in error and "aten.rand_like" in error and "model.py:8: return x.histc()" in error
    with pytest.raises(tico.ExportError):
        tt_export(name, "--input", "x=4", "-o", "m.circle", "--debug")
    assert "model.py:3: size = 1 / 0" in tt_export(write("size = 1 / 0"), "-o", "m.circle", status=2).stderr


def test_the_output_may_not_be_the_input(tt_export):
    assert "would be lost" in tt_export(write(NET), "-o", "./model.py", status=2).stderr


def test_trace_passes(tt_export):
    assert "RemoveNop" in tt_export(ROOT / "samples/small_cnn.py", "-o", "m.circle", "--trace-passes").stderr


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gpt2", ["--input", "input_ids=2x9"], ["int64[2, 9]"] * 2),
        ("vit", ["--dtype", "bfloat16"], ["bfloat16[1, 3, 56, 56]"]),
        ("whisper", [], ["float32[1, 16, 80]", "int64[1, 32]"]),
    ],
)
def test_a_hugging_face_folder(tt_export, name, options, expected):
    ZOO[name].tiny()[0].save_pretrained("folder")
    tt_export("hf:folder", "-o", "m.circle", *options)
    assert input_types() == expected


def test_a_checkpoint_keeps_its_dtype(tt_export):
    ZOO["smollm2"].tiny()[0].bfloat16().save_pretrained("folder")
    tt_export("folder", "-o", "m.circle")
    assert str(open_model("m.circle").main.graph.outputs[0].dtype) == "bfloat16"


def test_dynamic_dimensions(tt_export):
    command = (write(NET), "--input", "x=1x5x4", "-o", "m.circle", "--dynamic")
    tt_export(*command, "x:0,-2")
    assert input_types() == ["float32[s0, s1, 4]"]
    assert "below 3" in tt_export(*command, "x:3", status=2).stderr
    assert "specialized" in tt_export(*command, "x:2", status=2).stderr
