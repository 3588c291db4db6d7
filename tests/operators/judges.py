"""Holding an exported file to PyTorch: on cpu folded and unfolded, and on LiteRT."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import tico
from tests.litert import run_on_litert
from tico.runtime.circle_model import open_model


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def check(function, args, path, *, dynamic=None, others=(), litert=True, tolerance=2e-5):
    """`dynamic` has the dynamic axes of each argument, and `others` more arguments. Gives the file's operators."""
    module = Calls(function).eval()
    shapes = dynamic and (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic),)
    tico.convert(module, args, dynamic_shapes=shapes).save(path)
    for inputs in (args, *others):
        with torch.no_grad():
            expected = tree_leaves(copy.deepcopy(module)(*inputs))
        results = {
            f"cpu, {fold=}": tree_leaves(tico.CircleModel(open_model(path, fold=fold))(*inputs))
            for fold in (True, False)
        }
        if litert:
            results["LiteRT"] = run_on_litert(path, list(inputs))
        torch.testing.assert_close(
            results, dict.fromkeys(results, expected), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    (entry,) = open_model(path).entries.values()
    return [node.op.name for node in entry.graph.nodes]
