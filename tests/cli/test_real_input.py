"""Model files, checkpoints, shapes and arrays as people have them."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tico
from tests.support import Function
from tico.loading.specs import InputSpec
from tico.loading.tensor_files import read_tensors

X = torch.arange(4.0)
LAYERS = "import torch\nclass Triple(torch.nn.Module):\n    def forward(self, x):\n        return x * 3\n"
USE = "\nimport torch\nmodel, example_inputs = Triple(), torch.ones(4)\n"
SCALED = LAYERS.replace("x * 3", "x * factor")
DATACLASS = """from __future__ import annotations
from dataclasses import dataclass
@dataclass
class Config:
    factor: int = 3
factor = Config().factor
"""
PROJECTS = {
    "relative imports": {"a/__init__.py": "", "a/layers.py": LAYERS, "a/model.py": "from .layers import Triple" + USE},
    "a package that imports the model": {
        "src/b/__init__.py": "from .model import model",
        "src/b/layers.py": LAYERS,
        "src/b/nets/__init__.py": "",
        "src/b/model.py": "from b.nets import *\nfrom b.layers import Triple" + USE,
    },
    "a package that cannot be imported": {"c/__init__.py": "import not_installed", "c/model.py": LAYERS + USE},
    "no __init__.py": {"v1.2/layers.py": LAYERS, "v1.2/nets/model.py": "from ..layers import Triple" + USE},
    "imports from the working folder": {"d/layers.py": LAYERS, "d/model.py": "from d.layers import Triple" + USE},
    "a package named like a loaded one": {
        "rich/__init__.py": "",
        "rich/layers.py": LAYERS,
        "rich/model.py": "from rich.layers import Triple" + USE,
    },
    "neighbours named like loaded modules": {
        "e/tokenize.py": LAYERS,
        "e/click.py": "from tokenize import Triple",
        "e/model.py": "import click\nTriple = click.Triple" + USE,
    },
    "a standard module beside one in a package": {
        "f/__init__.py": "",
        "f/colorsys.py": "1 / 0",
        "f/model.py": "import colorsys, f\n" + LAYERS + USE,
    },
    "named like what it imports": {"g/torch.py": LAYERS + USE},
    "a script in a package": {"k/__init__.py": "", "k/wave.py": LAYERS, "k/model.py": "from wave import Triple" + USE},
    "capitals": {"MODEL.PY": LAYERS + USE},
    "a dataclass": {"model.py": DATACLASS + SCALED + USE},
    "argparse": {
        "model.py": "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('-o', default=3)\n"
        "factor = parser.parse_args().o\n" + SCALED + USE
    },
    "a file beside it": {"h/n.txt": "3", "h/model.py": "factor = int(open('n.txt').read())\n" + SCALED + USE},
    "a file in the working folder": {
        "n.txt": "3",
        "i/n.txt": "4",
        "i/model.py": "factor = int(open('n.txt').read())\n" + SCALED + USE,
    },
    "a change of folder": {"j/model.py": "import os\nos.chdir(os.path.dirname(__file__))\n" + LAYERS + USE},
    "declared Latin-1": {"model.py": f"# coding: latin-1\n# modèle\n{LAYERS}{USE}".encode("latin-1")},
    "wrapped": {"model.py": LAYERS + USE + "model = torch.nn.DataParallel(torch.compile(model, backend='eager'))"},
    "a numpy example": {"model.py": LAYERS + USE + "import numpy\nexample_inputs = numpy.ones(4)"},
}


def lay_out(files):
    """Gives the name of the last one."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


@pytest.mark.parametrize("name", PROJECTS)
def test_a_model_in_its_project(tt_export, name):
    before = {module: importlib.import_module(module) for module in ("click", "rich", "tokenize", "torch")}
    tt_export(lay_out(PROJECTS[name]), "-o", "m.circle")
    torch.testing.assert_close(tico.CircleModel.load("m.circle")(X), X * 3)
    assert before.items() <= sys.modules.items()


@pytest.mark.slow
def test_neighbours_displace_nothing_that_torch_imports_later(tt_export):
    names = ("profile", "cProfile", "sympy", "networkx", "colorsys", "statistics", "utils")
    model = lay_out({f"project/{name}.py": "1 / 0" for name in names} | {"project/model.py": LAYERS + USE})
    subprocess.run([sys.executable, "-m", "tico_cli", model, "-o", "m.circle"], check=True)
    torch.testing.assert_close(tico.CircleModel.load("m.circle")(X), X * 3)


@pytest.mark.parametrize(
    ("files", "complaints"),
    [
        ({"model.py": "x = 1\ndef broken(:\n"}, ["model.py:2: def broken(:"]),
        ({"broken.py": "x = (\n", "model.py": "import broken"}, ["broken.py:1: x = ("]),
        ({"model.py": "import not_installed"}, ["not_installed", "model.py:1: import not_installed"]),
        ({"model.py": "open('gone.json')"}, ["gone.json", "model.py:1"]),
        ({"model.py": "import sys\nsys.exit()"}, ["model.py:2: sys.exit()", "__main__"]),
        (
            {"model.py": "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()"},
            ["model.py:4: p.parse_args()", "__main__"],
        ),
        ({"model.py": LAYERS.replace("return x * 3", "raise SystemExit") + USE}, ["model.py:4: raise SystemExit"]),
        (
            {"model.py": LAYERS.replace("x * 3", "x if x.sum() > 0 else -x") + USE},
            ["depends on the values", "model.py:4: return x if x.sum() > 0"],
        ),
        *(
            ({"model.py": f"{LAYERS}{USE}name = 'modèle'".encode(encoding)}, ["Save it as UTF-8"])
            for encoding in ("utf-16", "utf-16-le", "latin-1")
        ),
        ({"model.py": LAYERS + "    def train(self, mode):\n        1 / 0" + USE}, ["model.py:6: 1 / 0"]),
        ({"model.py": LAYERS + USE + "model = torch.jit.script(model)"}, ["ScriptModule"]),
        ({"model.py": ""}, ["no nn.Module"]),
    ],
)
def test_a_fault_in_the_file_is_shown_in_the_users_terms(tt_export, files, complaints):
    error = tt_export(lay_out(files), "-o", "m.circle", status=2).stderr
    assert all(complaint in error for complaint in complaints) and "unexpected" not in error, error
    assert not os.path.exists("m.circle")


@pytest.mark.parametrize(("text", "complaint"), [("", "is empty"), ("version https://git-lfs.github.com", "git lfs")])
@pytest.mark.parametrize("command", ["f.pt2 -o n", "model.py --weights f.pt2 -o n", "run m.circle f.pt2"])
def test_a_file_that_only_stands_in_for_one_is_named(tt_export, linear, command, text, complaint):
    lay_out({"model.py": LAYERS + USE, "f.pt2": text})
    linear[1].save(b"m.circle")
    assert complaint in tt_export(*command.split(), status=2).stderr


def test_weights_from_an_unset_variable_are_not_passed_over_in_silence(tt_export):
    assert "names no file" in tt_export(lay_out({"model.py": LAYERS + USE}), "--weights", "", "-o", "m.circle").stderr


def test_an_input_replaces_the_example_of_a_starred_parameter(tt_export):
    model = lay_out({"model.py": LAYERS.replace("self, x", "self, *xs").replace("x * 3", "xs[0] * 3") + USE})
    tt_export(model, "--input", "xs_0=2x2", "-o", "m.circle")
    torch.testing.assert_close(tico.CircleModel.load("m.circle")(xs_0=X.view(2, 2)), X.view(2, 2) * 3)


@pytest.mark.parametrize(
    "text",
    [
        "x=1 \u00d7 3 \u00d7 8:FP32",
        "x=1X3X8:f32",
        "x=1*3*8:np.float32",
        "x=[1 3 8]:float32",
        "x=(1,3,8,):float32",
        "x=1,\u00a03,\u00a08:float32\r",
        "x=torch.Size([1, 3, 8]):torch.float32",
        "x='[1, 3, 8]:float32'",
        "x:1x3x8:float32",
        "x: float32[1, 3, 8]",
    ],
)
def test_more_ways_to_type_a_shape(text):
    assert InputSpec.parse(text) == InputSpec("x", (1, 3, 8), torch.float32)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--input", "x=-1x4"], "--dynamic"),
        (["--input", "x=1,024"], "Cannot read the input"),
        (["--input", "x=4.0"], "Cannot read the input"),
        (["--input", "x=4", "--input", "x=5"], "x twice"),
        (["--dtype", "int8"], "weights are floats"),
        (["--dynamic", "x"], "Cannot read --dynamic"),
    ],
)
def test_options_that_are_refused(tt_export, options, complaint):
    assert complaint in tt_export(lay_out({"model.py": LAYERS + USE}), "-o", "m.circle", *options, status=2).stderr


ARRAYS = {
    "float64": lambda a: a.astype(np.float64),
    "Fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f4"),
    "negative strides": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "with gaps": lambda a: a.repeat(2, 1)[:, ::2],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "integers": lambda a: a.astype(">u2"),
}


@pytest.fixture(scope="module")
def linear():
    module = nn.Linear(3, 2).eval()
    return module, tico.convert(module, (torch.ones(2, 3),))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ARRAYS)
def test_an_untidy_array_gives_what_a_clean_one_does(tt_export, linear, name):
    (module, model), clean = linear, torch.arange(6.0).reshape(2, 3)
    array = ARRAYS[name](clean.numpy())
    torch.testing.assert_close(model(array), module(clean))
    model.save("m.circle")
    np.save("x.npy", array)
    tt_export("run", "m.circle", "x.npy", "-o", "y.npy", "--device", "cpu")
    torch.testing.assert_close(read_tensors("y.npy")[""], module(clean))


def test_a_wrong_name_count_or_shape_says_what_was_expected_and_what_came(linear):
    x = np.ones((2, 3))
    for args, kwargs, complaint in [
        ((), {"y": x}, r"takes \(input\), and got 'y'"),
        ((x, x), {}, r"takes \(input\), and got 2"),
        ((x.T,), {}, r"should be float32\[2, 3\], and is float32\[3, 2\]"),
    ]:
        with pytest.raises(tico.InputError, match=complaint):
            linear[1](*args, **kwargs)


def test_a_cut_or_damaged_tensor_file_is_refused(tt_export):
    np.save("a.npy", X)
    np.savez_compressed("a.npz", np.arange(1000))
    save_file({"a": X}, "a.safetensors")
    damaged = [Path(name).read_bytes()[:size] for name in ("a.npy", "a.npz", "a.safetensors") for size in (1, 30, -3)]
    packed = Path("a.npz").read_bytes()
    for content in (*damaged, packed[:70] + bytes(20) + packed[90:]):
        Path("damaged").write_bytes(content)
        with pytest.raises(tico.InputError, match="no whole"):
            read_tensors("damaged")


def test_outputs_that_are_views_of_each_other_are_saved(tt_export):
    module, x = Function(lambda x: (x, x, x.t(), x[:1].expand(2, 2))), X.reshape(2, 2)
    tico.convert(module, (x,)).save("m.circle")
    np.save("x.npy", x)
    tt_export("run", "m.circle", "x.npy", "-o", "y.safetensors", "--device", "cpu")
    torch.testing.assert_close([item for _, item in sorted(read_tensors("y.safetensors").items())], list(module(x)))


@pytest.mark.parametrize("mesh", ["1 \u00d7 2", "(1, 2)", "1X2"])
def test_a_mesh_as_people_type_it(tt_export, linear, mesh):
    linear[1].save("m.circle")
    assert "Each of the 2 chips" in tt_export("inspect", "m.circle", "--program", "--mesh", mesh).stdout
