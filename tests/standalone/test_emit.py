"""`tt-export emit`. tests/old_ttnn runs a script on real kernels."""

import ast
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import tico
from tests.support import ROOT, Function
from tests.zoo import ZOO
from tico.devices.ttnn.chips.mock import mock_environment
from tico.runtime.circle_model import open_model

X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def emitted(tt_export, torch_ttnn):
    def emit(model, *options):
        model.save("model.circle")
        tt_export("emit", "model.circle", "-o", "out", *options)
        script = runpy.run_path("out/ttnn_model.py")
        return script["Model"](script["open_device"]())

    return emit


def assert_close(outputs, expected):
    for actual, wanted in zip(outputs.values(), tree_leaves(expected), strict=True):
        assert actual.shape == wanted.shape and actual.dtype == wanted.dtype
        assert (actual - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_script_computes_what_pytorch_does(emitted, name):
    module, args, kwargs = ZOO[name].tiny()
    script = emitted(tico.convert(module, args, kwargs))
    for _ in range(2):  # the second has prepared weights
        assert_close(script(*kwargs.values()), module(**kwargs))
    nodes = ast.walk(ast.parse(Path("out/ttnn_model.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {getattr(node, "module", node.names[0].name) for node in imports}
    assert imported - sys.stdlib_module_names == {"torch", "ttnn"}


def test_buffers_and_inputs_change_as_in_pytorch(emitted):
    module = Function(lambda m, x: (m.total.add_(x.mul_(2)) * 3, torch.arange(3.0)), total=torch.ones(3, 8))
    script = emitted(tico.convert(module, (X.clone(),)))
    ours, theirs = X.clone(), X.clone()
    for _ in range(2):
        assert_close(script(ours), (module(theirs), theirs))
        assert_close({"x": ours}, theirs)


def test_a_script_saves_its_outputs_and_spares_its_inputs(emitted, monkeypatch):
    monkeypatch.delenv("TT_METAL_MOCK_CLUSTER_DESC_PATH", raising=False)
    module = nn.Linear(8, 4).eval()
    emitted(tico.convert(module, (X,)))
    main = runpy.run_path("out/ttnn_model.py")["main"]
    torch.save({"input": X}, "inputs.pt")
    with pytest.raises(SystemExit, match="would replace the inputs"):
        main("inputs.pt", "./inputs.pt")
    main("inputs.pt", "outputs.pt")
    assert_close(torch.load("outputs.pt"), module(X))


def test_a_script_checks_its_inputs(emitted):
    script = emitted(tico.convert(nn.Embedding(10, 8).eval(), (torch.tensor([[1, 2]]),)))
    with pytest.raises(ValueError, match="may hold 0 to 9"):
        script(torch.tensor([[1, 10]]))
    with pytest.raises(ValueError, match="should be"):
        script(torch.tensor([[1], [2]]))


def test_text_from_the_model_stays_data(emitted):
    text = "a'\"\"\"\\\nraise SystemExit('ran')\r\x00\u2028$body {w} é"
    module = nn.Linear(8, 4).eval()
    model = tico.convert(module, (X,))
    entry = open_model(model).main
    entry.output_names[0] = entry.graph.inputs[0].name = text
    for node in entry.graph.nodes:
        node.source = replace(node.source, file=text, text=text, module=text)
    outputs = emitted(model)(X)
    assert list(outputs) == [text]
    assert_close(outputs, module(X))


def test_dynamic_dimensions_need_inputs(emitted, tt_export):
    module = nn.Linear(8, 4).eval()
    model = tico.convert(module, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    np.save("x.npy", X[:2].numpy())
    assert_close(emitted(model, "-i", "x.npy", "--precision", "bfp8")(X[:2]), module(X[:2]))
    assert "ttnn.bfloat8_b" in Path("out/ttnn_model.py").read_text()
    assert "dynamic dimensions" in tt_export("emit", "model.circle", "-o", "other", status=2).output


def test_a_host_operator_is_refused_with_its_reason(tt_export):
    tico.convert(Function(lambda x: x + 2**40), (torch.arange(4),)).save("model.circle")
    output = tt_export("emit", "model.circle", "-o", "out", status=1).output
    assert "ADD at" in output and "beyond the device's int32" in output
    assert not Path("out").exists()


def test_a_tuned_script_is_kept_unless_forced(emitted, tt_export):
    emitted(tico.convert(nn.ReLU().eval(), (X,)))
    (script := Path("out/ttnn_model.py")).write_text("tuned")
    assert "--force" in tt_export("emit", "model.circle", "-o", "out", status=2).output
    assert script.read_text() == "tuned"
    tt_export("emit", "model.circle", "-o", "out", "--force")
    assert "ttnn.relu(" in script.read_text()


COUNT_LAUNCHES = """
import sys
sys.modules["tico"] = sys.modules["safetensors"] = None
import torch, ttnn, ttnn_model
device = ttnn_model.open_device()
model = ttnn_model.Model(device)
for _ in range(2):
    before = ttnn._ttnn.get_device_operation_id()
    model(*(torch.zeros(shape, dtype=dtype) for _, shape, dtype in ttnn_model.INPUTS))
print(ttnn._ttnn.get_device_operation_id() - before)
ttnn.close_device(device)
"""


@pytest.mark.ttnn
@pytest.mark.parametrize(
    "sample", ["small_cnn.py", pytest.param("minilm.py", marks=[pytest.mark.hub, pytest.mark.slow])]
)
def test_on_the_mock_a_script_launches_what_the_session_does(tt_export, sample):
    tt_export(ROOT / "samples" / sample, "-o", "model.circle", "--no-verify")
    tt_export("emit", "model.circle", "-o", ".")
    with tico.load("model.circle", device="mock") as session:
        launches = session.report()["launches"]
    printed = subprocess.check_output([sys.executable, "-c", COUNT_LAUNCHES], env=mock_environment(), text=True)
    print(f"{sample}: {launches} launches")
    assert int(printed.split()[-1]) == launches > 0
