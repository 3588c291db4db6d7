"""Small modules from functions, and holding an export to PyTorch."""

import copy
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import tico
from tico.runtime.circle_model import open_model

ROOT = Path(__file__).parents[1]


class Function(nn.Module):
    """`forward` is the function. With parts (modules, parameters, buffers), the function gets the module first."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args) if self.has_parts else self.function(*args)


def operators(model):
    """How often each Graph operator occurs."""
    return Counter(node.op.name for node in open_model(model).main.graph.nodes)


def assert_exports(module, *args, **options):
    """The file matches PyTorch in structure, shape, dtype and value, folded and unfolded. Returns the model."""
    module = module.eval() if isinstance(module, nn.Module) else Function(module)
    model = tico.convert(module, args, **options)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save(path := Path(folder) / "model.circle")
        for fold in (True, False):
            loaded, reference = tico.CircleModel(open_model(path, fold=fold)), copy.deepcopy(module)
            for _ in range(2):  # for state
                actual, expected = loaded(*copy.deepcopy(args)), reference(*copy.deepcopy(args))
                assert type(actual) is type(expected)
                torch.testing.assert_close(actual, expected, equal_nan=True)
    return model
