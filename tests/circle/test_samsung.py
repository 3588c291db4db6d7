"""Files that Samsung TICO 0.3.0 wrote give what PyTorch gave.

Each is `tico.convert(module, (x,)).save(path)` by that package with torch 2.13, of a tiny module with random weights.
Beside it lie an input and the module's own outputs. A dynamic one's input has another batch than its export had.
"""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import tico
from tests.support import ROOT

FOLDER = ROOT / "tests/stored/samsung"


def stored(name):
    tensors = load_file(FOLDER / f"{name}.safetensors")
    return tensors.pop("input"), [tensors[key] for key in sorted(tensors)]


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.circle")))
def test_on_cpu(name):
    x, expected = stored(name)
    torch.testing.assert_close(tree_leaves(tico.CircleModel.load(FOLDER / f"{name}.circle")(x)), expected)


@pytest.mark.parametrize("name", ["mlp", "convnet", "attention", "dynamic_batch"])
def test_on_the_emulator_without_the_host(name):
    x, expected = stored(name)
    with tico.load(FOLDER / f"{name}.circle", device="emulator", fallback=False) as session:
        torch.testing.assert_close([session(x)], expected, rtol=0.03, atol=0.03)


def test_an_input_has_its_name_from_forward():
    x, expected = stored("slices")
    torch.testing.assert_close(list(tico.CircleModel.load(FOLDER / "slices.circle")(x=x)), expected)


def test_saved_again_it_is_a_file_of_ours(tmp_path):
    x, expected = stored("dynamic_batch")
    tico.CircleModel.load(FOLDER / "dynamic_batch.circle").save(tmp_path / "again.circle")
    torch.testing.assert_close([tico.CircleModel.load(tmp_path / "again.circle")(x)], expected)
