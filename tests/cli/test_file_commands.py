import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tico
from tests.support import ROOT, Function
from tico.loading.tensor_files import read_tensors


class Two(nn.Module):
    def forward(self, a, b):
        return {"difference": a - b, "file": a * 2}


@pytest.fixture
def pair(tt_export):
    a, b = torch.randint(9, (2, 2, 3)).float()
    tico.convert(Two().eval(), (a, b)).save("m.circle")
    np.save("a.npy", np.asfortranarray(a.numpy().astype(">f8")))
    np.save("b.npy", b)
    np.savez("named.npz", b=b, a=a)
    np.savez("ordered.npz", a, b)
    save_file({"a": a.clone(), "b": b.clone()}, "in.safetensors")
    return a, b


@pytest.mark.parametrize(
    ("inputs", "output", "device"),
    [
        (["a.npy", "b.npy"], "out.npz", "cpu"),
        (["b=b.npy", "--input", "a=a.npy"], "out.npz", "cpu"),
        (["named.npz"], "out.safetensors", "cpu"),
        (["ordered.npz"], "out.npz", "auto"),
        (["in.safetensors"], "out.safetensors", "emulator"),
    ],
)
def test_run(tt_export, pair, inputs, output, device):
    assert "Ran on" in tt_export("run", "m.circle", *inputs, "-o", output, "--device", device).stdout
    torch.testing.assert_close(read_tensors(output), Two()(*pair))


def test_run_to_an_npy(tt_export, pair):
    tico.convert(nn.Tanh().eval(), pair[:1]).save("m.circle")
    tt_export("run", "m.circle", "a.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), pair[0].tanh())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["a.npy"], "takes a: float32[2, 3], b: float32[2, 3], and got 1"),
        (["a.npy", "c=b.npy"], "got 'c'"),
        (["named.npz", "-o", "out.npy"], "2 outputs"),
        (["named.npz", "-o", "named.npz"], "would be lost"),
        (["m.circle"], "no whole .npy"),
        (["missing.npy"], "Cannot read missing.npy"),
    ],
)
def test_run_refuses(tt_export, pair, arguments, complaint):
    assert complaint in tt_export("run", "m.circle", *arguments, status=2).stderr


def test_inspect(tt_export, pair):
    text = tt_export("inspect", "m.circle", "--program").stdout
    assert "input   a: float32[2, 3]" in text and "output  difference" in text and "SUB" in text and "ttnn.sub" in text


@pytest.mark.ttnn
def test_check_and_run_on_the_mock(tt_export, pair):
    report = json.loads(tt_export("check", "m.circle", "--json").stdout)
    with tico.load("m.circle", "mock") as session:
        assert report == session.report() and report["host_ops"] == [] and report["launches"] >= 2
    assert "accepted every call" in tt_export("check", "m.circle").stdout
    assert "gives no numbers" in tt_export("run", "m.circle", "named.npz", "--device", "mock").stdout


@pytest.mark.skipif(importlib.util.find_spec("ttnn") is not None, reason="ttnn is installed")
def test_without_ttnn_check_says_what_to_install(tt_export, pair):
    assert "[ttnn]" in tt_export("check", "m.circle", status=2).stderr


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the page lists the operators of torch 2.13")
def test_the_operators_page_is_current(tt_export):
    # The rest of the page comes from torch's decompositions, and so varies with its version.
    ours = [
        text.partition("are decomposed")[0]
        for text in (tt_export("ops").stdout, (ROOT / "docs/operators.md").read_text())
    ]
    assert ours[0] == ours[1], "Run: tt-export ops > docs/operators.md"


def imported_by(arguments):
    program = f"import sys, tico, tico_cli; tico_cli.main({arguments}, standalone_mode=False); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "m.circle"]])
def test_help_and_inspect_import_no_torch(pair, arguments):
    modules = imported_by(arguments)
    assert "tico" in modules and "torch" not in modules


def test_running_imports_neither_export_nor_passes_nor_ttnn(pair):
    modules = imported_by(["run", "m.circle", "named.npz", "--device", "emulator"])
    assert "tico.lowering" in modules and not {"tico.export", "tico.passes", "ttnn"} & modules


def test_an_output_with_a_name_that_safetensors_reserves(tt_export, tmp_path):
    tico.convert(Function(lambda x: {"__metadata__": x + 1}), (torch.zeros(2),)).save("m.circle")
    np.save("x.npy", np.zeros(2))
    assert ".npz" in tt_export("run", "m.circle", "x.npy", "-o", "y.safetensors", status=2).stderr
    assert not (tmp_path / "y.safetensors").exists()
