"""Layouts, memory, state and the host."""

import pytest
import torch
from torch import nn

import tico
from tests.lowering.harness import Net, assert_close, check, program_of
from tico.devices.backend import Options
from tico.ir import Builder, DType, Graph, Value, ops
from tico.ir.data import Blob, BytesData
from tico.lowering import lower
from tico.lowering.select import registry
from tico.program.calls import refuse_unless, written_operand
from tico.program.figures import figures_of
from tico.program.specs import FLOAT32


def test_sum_of_three_allocates_nothing_beside_its_inputs():
    inputs = torch.randn(3, 32, 32).unbind()
    before = [x.clone() for x in inputs]
    program = check(Net(lambda m, a, b, c: a + b + c), *inputs)
    assert [written_operand(call) is not None for call in program.calls] == [True, True]
    assert figures_of(program)["peak_activation_bytes"] == 3 * 32 * 32 * 2
    assert all(map(torch.equal, inputs, before))


def test_operand_that_is_read_later_is_not_overwritten():
    program = check(Net(lambda m, x: x.view(1, 4, 8).exp() * x), torch.randn(4, 8))
    assert [written_operand(call) is not None for call in program.calls if call.function == "ttnn.exp"] == [False]


def test_embedding_is_made_in_the_layout_of_its_readers():
    net = nn.Sequential(nn.Embedding(10, 64), nn.LayerNorm(64))
    assert figures_of(check(net, torch.randint(10, (2, 32))))["layout_changes"] == 0


def test_form_is_made_once_for_all_readers():
    def forward(m, x):
        y = nn.functional.interpolate(x, scale_factor=2).permute(0, 2, 3, 1)
        return y.exp(), y.tanh(), y.sin()

    assert figures_of(check(Net(forward), torch.randn(1, 4, 3, 3)))["layout_changes"] == 1


def test_angles_from_positions_are_float32():
    net = Net(lambda m, positions: (positions[:, None] * m.rates).sin(), rates=torch.rand(8))
    program = check(net, torch.arange(3001, 3007))
    assert {call.results[0].dtype for call in program.calls if call.function == "ttnn.sin"} == {FLOAT32}


@pytest.mark.parametrize("trace", [False, True])
def test_states_that_swap(trace):
    def forward(m, x):
        old = m.a.clone()
        m.a.copy_(m.b + x)
        m.b.copy_(old)
        return old

    net, x = Net(forward, a=torch.randn(4, 8), b=torch.randn(4, 8)), torch.randn(4, 8)
    with tico.load(tico.convert(net, (x,)), device="emulator", precision="fp32", trace=trace) as session:
        for _ in range(4):
            assert_close(session(x), net(x), 1e-6)
        assert (session.report()["host_ops"], session.report()["transfers"]) == ([], 2)


def test_refusal_takes_back_the_rule_and_is_announced(monkeypatch):
    def refuse(tt, x, *, beta):
        tt.exp(tt.tiles(x, dtype=FLOAT32))
        refuse_unless(False, "this test says so")

    monkeypatch.setitem(registry.RULES, ops.SOFTMAX, [registry.Rule(refuse)])
    net, x = Net(lambda m, x: x.tanh().softmax(-1) * 2), torch.randn(4, 8)
    model = tico.convert(net, (x,))
    assert [call.function for call in program_of(model).calls] == ["ttnn.tanh", "ttnn.multiply"]
    with pytest.warns(tico.TicoWarning, match="SOFTMAX.*this test says so"), tico.load(model, "emulator") as session:
        assert_close(session(x), net(x), 0.02)
    with pytest.raises(tico.TicoError, match="this test says so"):
        tico.load(model, "emulator", fallback=False)


def test_lowering_reads_no_weight():
    def forbid(view):
        raise AssertionError("a weight was read")

    def weight(*shape):
        return Value.constant(BytesData(Blob(memoryview(torch.zeros(shape).numpy()), forbid), shape, DType.FLOAT32))

    g, x = Builder(), Value((1, 8, 128), DType.FLOAT32)
    projections = [g.op(ops.FULLY_CONNECTED, x, weight(128, 128), weight(128)) for _ in range(3)]
    y = g.op(ops.ATTENTION, *(g.transpose(g.reshape(p, (1, 8, 4, 32)), (0, 2, 1, 3)) for p in projections), scale=1.0)
    program = lower(Graph([x], g.nodes, [y]), Options())
    assert [weight.tensor.shape for weight in program.weights] == [(128, 384), (1, 384)]
