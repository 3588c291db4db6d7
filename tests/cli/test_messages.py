"""An error blames the right thing, in words that a user can act on."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import tico
from tests.support import Function

X = torch.randn(8, 6)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("frobnicate", "no command or file 'frobnicate'. The commands are: export, run"),
        ("convert model.py -o m.circle", "no command or file 'convert'"),
        ("list-ops", "no command or file 'list-ops'"),
        ("rnu m.circle", "Did you mean 'run'?"),
        ("build m.circle", "no command 'build'"),
        ("m.circle x.npy", "Put a command before it"),
        ("build", "Missing option '-o'"),
        ("model.py", "Missing option '-o'"),
    ],
)
def test_an_unknown_command_is_not_taken_for_a_model(tt_export, command, complaint):
    Path("build").mkdir()
    assert complaint in tt_export(*command.split(), status=2).stderr


@pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")
def test_a_missing_package_is_named_with_the_command_that_installs_it(tt_export):
    Path("folder").mkdir()
    Path("folder/config.json").write_text(json.dumps({"model_type": "timm_wrapper", "architecture": "resnet18"}))
    error = tt_export("folder", "-o", "m.circle", status=2).stderr
    assert "pip install timm" in error and "Name a model" not in error


def test_a_condition_on_sizes_is_put_as_sizes_that_work():
    module = Function(lambda x: x.reshape(x.shape[0] // 4, 4, x.shape[1] // 3, 3).sum((1, 3)))
    model = tico.convert(module, (X,), dynamic_shapes=(({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),))
    with pytest.raises(tico.InputError, match=r"than args_0: \[14, 10\].*work:\n.*\[12, 9\]\n.*\[16, 12\]$"):
        model(torch.randn(14, 10))
    for x in (torch.randn(12, 9), torch.randn(16, 12)):
        torch.testing.assert_close(model(x), module(x))


@pytest.mark.parametrize(
    ("function", "dim", "complaint"),
    [
        (lambda x: x.reshape(-1, 4, 6), Dim("n"), r"(?s)every size that dynamic_shapes allows for n.*n = 4\*_n$"),
        (lambda x: x + 1 if x.shape[0] ** 0.5 > 2 else x, Dim.DYNAMIC, "depends on dimension 0 of args_0"),
    ],
)
def test_a_condition_that_stops_the_export_is_put_in_words(function, dim, complaint):
    with pytest.raises(tico.ExportError, match=complaint) as caught:
        tico.convert(Function(function), (X,), dynamic_shapes=(({0: dim},),))
    assert "guard" not in str(caught.value)


@pytest.mark.parametrize(
    "line", ["return x if x.sum() > 0 else -x", "return torch.histc(x)", "x = x * 2; x.data = x + 1; return x"]
)
@pytest.mark.parametrize("folder", ["site-packages", "project"])
def test_only_the_users_own_lines_are_to_be_rewritten(line, folder, tmp_path, monkeypatch):
    (file := tmp_path / folder / "layers.py").parent.mkdir()
    file.write_text(f"import torch\nclass Layer(torch.nn.Module):\n    def forward(self, x):\n        {line}\n")
    spec = importlib.util.spec_from_file_location("layers", file)
    monkeypatch.setitem(sys.modules, "layers", layers := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(layers)
    with pytest.raises(tico.ExportError, match=r"layers.py:4") as caught:
        tico.convert(Function(lambda self, x: self.layer(x), layer=layers.Layer()), (X,))
    error = str(caught.value)
    assert any(advice in error for advice in ("Write it like", "Write these", "Use copy_")) == (folder == "project")
    assert ("For the code in layers" in error) == (folder != "project")


def test_a_layer_of_torchs_own_is_named_by_its_path():
    with pytest.raises(tico.ExportError, match=r"(?s)\(in 1\).*For the code in torch") as caught:
        tico.convert(nn.Sequential(nn.ReLU(), nn.FractionalMaxPool2d(2, output_size=2)).eval(), (X[None, None],))
    assert "Write" not in str(caught.value)
