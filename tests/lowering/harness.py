"""Runs a tiny module on the emulator against PyTorch, and says which ttnn calls that took."""

from collections import Counter
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map

import tico
from tico.devices.backend import Options
from tico.devices.ttnn.backend import EmulatorBackend
from tico.devices.ttnn.emulator import Emulator
from tico.ir import Builder, DType, Graph, Model, Value
from tico.lowering import lower

TOLERANCES = {"bf16": 0.02, "fp32": 1e-5, "bfp8": 0.03, "fast": 0.04, "bfp4": 0.3}


def ideal_emulator(is_ideal=True):
    """Within it each call gives its meaning, so that `fp32` shows a lowering's faults down to float32's rounding."""
    return patch.object(Emulator, "is_ideal", is_ideal)


class Net(torch.nn.Module):
    """`forward(self, *inputs)` as a function, with the layers and tensors that it uses."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                self.add_module(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def program_of(model, precision="bf16", arch=None):
    stored = model._model
    return lower(stored.main.graph.copy(), Options(precision=precision, arch=arch), stored.state)


def launching_calls(program):
    """How often each function is called. Reshapes are left out, since most are views."""
    names = Counter(call.function.rpartition(".")[2] for call in program.calls)
    del names["reshape"]
    return dict(names)


def assert_close(results, expected, tolerance):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert (result.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def check(module, *inputs, precision="bf16"):
    """Assert that all ran on the device and was right, both returned and written into `out`. Gives the Program."""
    model = tico.convert(module.eval(), inputs)
    with torch.no_grad():
        expected = module(*inputs)
    options = dict(device="emulator", precision=precision, fallback=False)
    with ideal_emulator(precision == "fp32"), tico.load(model, **options) as session:
        assert session.report()["host_ops"] == []
        assert_close(session(*inputs), expected, TOLERANCES[precision])
        out = tree_map(torch.empty_like, expected)
        session.run(inputs, out=out)
        assert_close(out, expected, TOLERANCES[precision])
    return program_of(model, precision)


def node_calls(build, x, expected, precision="bf16"):
    """As `calls`, for the Graph that `build(g, x)` makes of a channels-last `x`. The tensors are channels-first."""
    g, x = Builder(), x.movedim(1, -1).contiguous()
    operand = Value(tuple(x.shape), DType.FLOAT32, name="x")
    result = build(g, operand)
    backend = EmulatorBackend(Model({}), Options(precision=precision, fallback=False))
    with ideal_emulator(precision == "fp32"):
        runner = backend.prepare(Graph([operand], g.nodes, [result]))
        assert_close(runner([x]), expected.movedim(1, -1), TOLERANCES[precision])
    backend.close()
    return launching_calls(runner.program)


def calls(module, *inputs, precision="bf16"):
    return launching_calls(check(module, *inputs, precision=precision))
