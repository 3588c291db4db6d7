"""Files that earlier releases wrote still open, and still give what PyTorch gave."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import tico
from tests.support import ROOT
from tico.circle import FORMAT_VERSION
from tico.circle_model import open_model

FILES = sorted((ROOT / "tests/stored").glob("v*/*.circle"))


def test_every_format_version_has_files():
    assert {path.parent.name for path in FILES} == {f"v{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_file_gives_its_outputs(path, fold):
    model, tensors = tico.CircleModel(open_model(path, fold=fold)), load_file(path.with_suffix(".safetensors"))
    for call in range(2):
        inputs, expected = (
            [tensors[k] for k in sorted(tensors) if k.startswith(f"{side}.{call}.")] for side in ("input", "output")
        )
        torch.testing.assert_close(tree_leaves(model(*inputs)), expected)
