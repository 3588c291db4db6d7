"""Faults planted one at a time: each must fail, and be traced to its own line and cause."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
import tico.export.converters
import tico.lowering.rules
from tests.support import Function
from tico import rewrites
from tico.export.registry import ATEN_DECOMPOSITIONS, CONVERTERS, aten
from tico.ir import Rewrite, ops
from tico.ir.decompositions.registry import _IN_FILES
from tico.lowering import fusion
from tico.lowering.select.registry import RULES
from tico.passes import PassBase, PassResult


class Net(nn.Module):
    """A fault anywhere has right operators before it and after it."""

    def __init__(self):
        super().__init__()
        self.conv, self.batch, self.pool = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2)
        self.project, self.norm, self.head = nn.Linear(16, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        for vector in (self.batch.weight, self.batch.running_var, self.norm.weight):
            nn.init.uniform_(vector, 0.3, 3)
        for vector in (self.batch.running_mean, self.norm.bias, self.project.bias):
            nn.init.normal_(vector)
        self.eval()

    def forward(self, x):
        x = F.leaky_relu(x, 0.3)
        x = self.conv(x)
        x = self.batch(x)
        x = self.pool(x)
        x = self.project(x.flatten(2))
        x = self.norm(x)
        y = F.gelu(x)
        x = torch.sub(x, y, alpha=3)
        x = torch.cumsum(x, 1)
        x = F.pad(x, (1, 0), value=2.0)
        x = x[..., :8]
        x = torch.tanh(x * 0.2)
        x = torch.softmax(x * 4, -1)
        x = x - x.mean(1, keepdim=True)
        x = self.head(x * 16)
        return torch.relu(x)


@pytest.fixture
def net():
    return Net(), (torch.randn(2, 3, 8, 8),)


def traced(report, text, stage):
    assert not report.passed
    found = report.divergence
    assert found and text in found.source.text and found.stage == stage, report.text(layers=True)
    assert found.source.file == "test_faults.py" and f"test_faults.py:{found.source.line}" in str(report)
    return found


def changing(index, change):
    """A converter that gets one argument wrong."""
    return lambda real: lambda g, *args, **kw: real(g, *args[:index], change(g, args[index]), *args[index + 1 :], **kw)


def replacing(**wrong):
    return lambda real: lambda *args, **kwargs: real(*args, **kwargs | wrong)


def flipped(g, x):
    return g.op(ops.REVERSE_V2, x, axis=x.rank - 1)


CONVERTER_FAULTS = {
    "default slope": (aten.leaky_relu.default, changing(1, lambda g, slope: 0.01), "F.leaky_relu"),
    "flipped kernel": (aten.conv2d.default, changing(1, flipped), "self.conv"),
    "mean not subtracted": (aten.batch_norm.default, changing(3, lambda g, x: g.mul(x, 0)), "self.batch"),
    "bias dropped": (aten.linear.default, changing(2, lambda g, bias: None), "self.project"),
    "wrong epsilon": (aten.layer_norm.default, changing(4, lambda g, epsilon: 1e-2), "self.norm"),
    "approximation": (aten.gelu.default, replacing(approximate="tanh"), "F.gelu"),
    "alpha ignored": (aten.sub.Tensor, replacing(alpha=1), "torch.sub"),
    "wrong axis": (aten.cumsum.default, changing(1, lambda g, axis: 2), "torch.cumsum"),
    "padding on the other side": (aten.pad.default, changing(1, lambda g, pad: pad[::-1]), "F.pad"),
    "off by one": (aten.slice.Tensor, lambda real: lambda g, x, *_: real(g, x, 2, 1, 9, 1), "x[..., :8]"),
    "another function": (aten.tanh.default, lambda real: lambda g, x: g.op(ops.LOGISTIC, x), "torch.tanh"),
    "NaN": (aten.softmax.int, changing(0, lambda g, x: g.op(ops.LOG, x)), "torch.softmax"),
}


@pytest.mark.parametrize("fault", CONVERTER_FAULTS)
def test_a_wrong_converter(fault, net, monkeypatch):
    operator, spoil, text = CONVERTER_FAULTS[fault]
    monkeypatch.setitem(CONVERTERS, operator, spoil(CONVERTERS[operator]))
    module, args = net
    found = traced(tico.verify(module, tico.convert(module, args), args), text, "converter")
    assert found.culprit == str(operator)


REWRITE_FAULTS = {
    "fuse_activations": (ops.RELU, lambda g, node: node.inputs[0], "torch.relu"),
    "remove_identities": (ops.MUL, lambda g, n: n.inputs[0] if n.inputs[1].scalar == 4 else None, "x * 4"),
    "merge_movement": (ops.SLICE, lambda g, node: node.inputs[0].node.inputs[0], "x[..., :8]"),
    "share_subexpressions": (ops.GELU, lambda g, node: node.inputs[0], "F.gelu"),
}


@pytest.mark.parametrize("name", REWRITE_FAULTS)
def test_a_wrong_rewrite(name, net, monkeypatch):
    op, apply, text = REWRITE_FAULTS[name]
    monkeypatch.setattr(rewrites, "REWRITES", [Rewrite(name, frozenset([op]), apply), *rewrites.REWRITES])
    module, args = net
    assert traced(tico.verify(module, tico.convert(module, args), args), text, "rewrite").culprit == name


def other_attribute(**wrong):
    return lambda real: lambda tt, *operands, **attrs: real(tt, *operands, **attrs | wrong)


RULE_FAULTS = {
    "slope": (ops.LEAKY_RELU, other_attribute(alpha=1.0), "F.leaky_relu", "ttnn.leaky_relu"),
    "stray activation": (ops.CONV_2D, other_attribute(activation="RELU"), "self.conv", "ttnn.conv2d"),
    "epsilon": (ops.LAYER_NORM, other_attribute(epsilon=10.0), "self.norm", "ttnn.layer_norm"),
    "axis": (ops.CUMSUM, other_attribute(axis=0), "torch.cumsum", "ttnn.cumsum"),
    "temperature": (ops.SOFTMAX, other_attribute(beta=0.3), "torch.softmax", "ttnn.softmax"),
    "swapped operands": (ops.SUB, lambda real: lambda tt, a, b, **kw: real(tt, b, a, **kw), "torch.sub", "ttnn.sub"),
    "another call": (ops.TANH, lambda real: lambda tt, x: tt.sin(tt.tiles(tt.g.mul(x, 3))), "torch.tanh", "ttnn.sin"),
    "no bias": (
        ops.FULLY_CONNECTED,
        lambda real: lambda tt, x, weight, *bias, **attrs: real(tt, x, weight, **attrs),
        "self.project",
        "ttnn.linear",
    ),
}


@pytest.mark.parametrize("fault", RULE_FAULTS)
def test_a_wrong_rule(fault, net, monkeypatch):
    op, spoil, text, call = RULE_FAULTS[fault]
    monkeypatch.setitem(RULES, op, [replace(rule, apply=spoil(rule.apply)) for rule in RULES[op]])
    module, args = net
    report = tico.verify(module, tico.convert(module, args), args, device="emulator")
    assert call in " ".join(traced(report, text, "lowering").calls) and call in str(report)


def test_a_wrong_fusion(net, monkeypatch):
    wrong = Rewrite("fuse_gelu", frozenset([ops.GELU]), lambda g, node: g.op(ops.TANH, *node.inputs))
    monkeypatch.setattr(fusion, "PATTERNS", [wrong, *fusion.PATTERNS])
    module, args = net
    report = tico.verify(module, tico.convert(module, args), args, device="emulator")
    assert traced(report, "F.gelu", "rewrite").culprit == "fuse_gelu"


WEIGHT_FAULTS = {
    "head.weight": lambda weight: weight.t().clone(),
    "project.weight": lambda weight: weight.half().float().index_fill(0, torch.tensor(3), 0),
    "norm.bias": lambda bias: bias + 0.01,
    "conv.weight": lambda weight: weight.flip(1),
}


@pytest.mark.parametrize("name", WEIGHT_FAULTS)
def test_a_wrong_weight(name, net, tmp_path):
    module, args = net
    right = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    module.load_state_dict(right | {name: WEIGHT_FAULTS[name](right[name])})
    tico.convert(module, args).save(tmp_path / "model.circle")
    module.load_state_dict(right)
    path = name.partition(".")[0]
    found = traced(tico.verify(module, tmp_path / "model.circle", args), f"self.{path}", "weight")
    assert (found.culprit, found.source.module) == (name, path)


class TanhToSin(PassBase):
    def call(self, exported_program):
        graph = exported_program.graph
        nodes = graph.find_nodes(op="call_function", target=aten.tanh.default)
        for node in nodes:
            with graph.inserting_before(node):
                new = graph.call_function(aten.sin.default, node.args)
            new.meta.update(node.meta)
            node.replace_all_uses_with(new)
            graph.erase_node(node)
        return PassResult(bool(nodes))


def test_a_wrong_pass(net):
    module, args = net
    report = tico.verify(module, tico.convert(module, args, passes=[TanhToSin]), args)
    assert traced(report, "torch.tanh", "pass").culprit == "TanhToSin"


def test_a_wrong_decomposition_in_the_writer(net, monkeypatch):
    monkeypatch.setitem(_IN_FILES, ops.LAYER_NORM, list(map(replacing(epsilon=0.1), _IN_FILES[ops.LAYER_NORM])))
    module, args = net
    traced(tico.verify(module, tico.convert(module, args), args), "self.norm", "writer")


def test_a_wrong_decomposition(net, monkeypatch):
    monkeypatch.delitem(CONVERTERS, aten.tanh.default)
    monkeypatch.setitem(ATEN_DECOMPOSITIONS, aten.tanh.default, lambda x: torch.sigmoid(x) * 2 - 1)
    module, args = net
    traced(tico.verify(module, tico.convert(module, args), args), "torch.tanh", "decomposition")


def test_a_fault_in_a_file_with_dynamic_shapes(net, monkeypatch):
    operator, spoil, text = CONVERTER_FAULTS["wrong axis"]
    module, args = net
    with monkeypatch.context() as patch:
        patch.setitem(CONVERTERS, operator, spoil(CONVERTERS[operator]))
        model = tico.convert(module, args, dynamic_shapes=[{0: torch.export.Dim("batch")}])
    report = tico.verify(module, model, (torch.randn(5, 3, 8, 8),))
    traced(report, text, "file")
    assert sum(layer.is_wrong for layer in report.layers) == 1


def test_a_fault_that_shows_only_in_the_second_call(monkeypatch):
    def forward(self, x):
        y = x + self.total
        self.total.copy_(torch.tanh(y))
        return y

    monkeypatch.setitem(CONVERTERS, aten.tanh.default, lambda g, x: g.op(ops.SIN, x))
    module, args = Function(forward, total=torch.zeros(8)), (torch.randn(8),)
    report = tico.verify(module, tico.convert(module, args), args)
    assert [output.passed for output in report.outputs] == [True, False]
    traced(report, "torch.tanh", "converter")


def test_rounding_is_told_from_a_fault():
    def forward(x):
        shifted = torch.tanh(x) + 300
        return shifted - 300

    module, args = Function(forward), (torch.randn(4, 32),)
    model = tico.convert(module, (torch.zeros(4, 32),))  # on other values, it would see the need for float32
    report = tico.verify(module, model, args, device="emulator")
    assert "ttnn." in traced(report, "300", "precision").calls[0]


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_without_a_fault_no_layer_is_wrong(device, net):
    module, args = net
    report = tico.verify(module, tico.convert(module, args), args, device=device, layers=True)
    assert report.passed and report.divergence is None
    assert len(report.layers) >= 15 and all(layer.isolated.passed for layer in report.layers)
    assert {"conv", "pool", "project", "norm", "head"} <= {layer.source.module for layer in report.layers}


def test_isolated_errors_do_not_inherit(net, monkeypatch):
    op, spoil, *_ = RULE_FAULTS["stray activation"]
    monkeypatch.setitem(RULES, op, [replace(rule, apply=spoil(rule.apply)) for rule in RULES[op]])
    module, args = net
    layers = tico.verify(module, tico.convert(module, args), args, device="emulator").layers
    assert [layer.source.module for layer in layers if not layer.isolated.passed] == ["conv"]
    assert sum(not layer.accumulated.passed for layer in layers) > 3


def test_layers_find_their_counterparts_in_a_file_from_an_exported_program():
    module = Function(lambda x: x.sin().reshape(4, 6).cumsum(0).view(6, 4).cumsum(0).view(4, 6).cumsum(0).view(6, 4))
    args = (torch.randn(24),)
    report = tico.verify(
        module, tico.convert_from_exported_program(torch.export.export(module, args)), args, layers=True
    )
    assert len(report.layers) == 8 and all(layer.accumulated.passed for layer in report.layers)
