import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.support import Function, assert_exports, operators
from tico.passes import (
    LowerToResizeNearestNeighbor,
    LowerToSlice,
    MergeConsecutiveCat,
    PassBase,
    PassResult,
    RemoveNop,
    RemoveRedundantAssertionNodes,
    registry,
)

aten = torch.ops.aten


def after(one, function, *args, table=None):
    """The operators left once a pass has run, having checked that the program still computes the same."""
    module = function if isinstance(function, nn.Module) else Function(function)
    program = torch.export.export(module, args)
    program = program if table is None else program.run_decompositions(table)
    modified = one().call(program).modified
    assert not one().call(program).modified
    torch.testing.assert_close(program.module()(*[x.clone() for x in args]), module(*[x.clone() for x in args]))
    return modified, [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def test_the_five_are_registered():
    five = {LowerToResizeNearestNeighbor, LowerToSlice, MergeConsecutiveCat, RemoveNop, RemoveRedundantAssertionNodes}
    assert five <= set(registry.values())


@pytest.mark.parametrize(
    ("options", "operator"),
    [
        ({"scale_factor": 2}, "RESIZE_NEAREST_NEIGHBOR"),
        ({"scale_factor": (3, 2)}, "RESIZE_NEAREST_NEIGHBOR"),
        ({"size": (9, 4)}, "RESIZE_NEAREST_NEIGHBOR"),
        ({"size": (8, 11), "mode": "nearest-exact"}, "RESIZE_NEAREST_NEIGHBOR"),
        ({"scale_factor": 1.7}, "GATHER"),
        ({"scale_factor": (0.7, 2.3), "mode": "nearest-exact"}, "GATHER"),
    ],
)
def test_nearest_upsampling_picks_pytorchs_pixels(options, operator):
    image = torch.randn(2, 3, 5, 7)
    assert operator in operators(assert_exports(lambda x: F.interpolate(x, **options), image))
    assert_exports(lambda x: F.interpolate(x, **options), image, disable=["LowerToResizeNearestNeighbor"])


def test_nearest_upsampling_is_found_in_its_decomposition():
    table = torch.export.default_decompositions()
    table.update(torch._decomp.get_decompositions([aten.upsample_nearest2d]))
    modified, left = after(
        LowerToResizeNearestNeighbor, nn.Upsample(scale_factor=2), torch.randn(1, 2, 3, 4), table=table
    )
    assert modified and "tico.resize_nearest_neighbor.default" in left
    assert not any("index" in name or "upsample" in name for name in left)


@pytest.mark.parametrize(
    "pick", [lambda x: x[-1], lambda x: x.select(-1, -3), lambda x: x[:, 2], lambda x: x[0, 1, -1]]
)
def test_select_becomes_a_slice_and_a_reshape(pick):
    modified, left = after(LowerToSlice, pick, torch.randn(3, 5, 4))
    assert modified and set(left) == {"aten.slice.Tensor", "aten.reshape.default"}


def test_index_select_becomes_a_slice_only_for_one_constant_index():
    x = torch.randn(3, 5)
    for indices, expected in (([3], "aten.slice.Tensor"), ([3, 1], "aten.index_select.default")):
        module = Function(lambda m, x: x.index_select(-1, m.picks), picks=torch.tensor(indices))
        assert after(LowerToSlice, module, x)[1] == [expected]
    assert not after(LowerToSlice, lambda x, i: x.index_select(0, i), x, torch.tensor([1]))[0]


def test_an_index_in_a_buffer_that_changes_is_no_constant():
    def step(m, x):
        picked = x.index_select(0, m.place)
        m.place.add_(1)
        return picked

    assert_exports(Function(step, place=torch.tensor([0])), torch.randn(4, 2))


def test_nested_cats_merge_however_the_axis_is_spelled():
    parts = [torch.randn(1, 2, 3, n) for n in (1, 2, 3)]
    nested = lambda a, b, c: torch.cat([torch.cat([a, torch.cat([b, a], 3)], -1), c], 3)  # noqa: E731
    assert after(MergeConsecutiveCat, nested, *parts) == (True, ["aten.cat.default"])
    assert not after(
        MergeConsecutiveCat, lambda a: torch.cat([torch.cat([a, a], 1), torch.cat([a, a], 1)], 2), parts[0]
    )[0]


def test_an_inner_cat_stays_for_its_other_users():
    def both(a, b):
        inner = torch.cat([a, b])
        return torch.cat([inner, a]), inner * 2

    assert after(MergeConsecutiveCat, both, torch.randn(2), torch.randn(3))[1].count("aten.cat.default") == 2


def test_nops_go():
    def busy(x):
        x = F.dropout(aten.alias(x.clone().detach()), 0.5, training=False)
        return x.to(torch.float32).view(2, 3)[:, 0:9].expand(2, 3).relu()

    left = after(RemoveNop, busy, torch.randn(2, 3))[1]
    assert [name for name in left if "assert" not in name] == ["aten.relu.default"]


@pytest.mark.parametrize(
    "function", [lambda x: (x.clone().add_(1), x), lambda x: x.t().clone(memory_format=torch.contiguous_format).view(6)]
)
def test_removing_copies_changes_no_result(function):
    assert after(RemoveNop, function, torch.randn(2, 3))[1]


def test_assertions_go():
    modified, left = after(RemoveRedundantAssertionNodes, lambda x: x.to(torch.int32), torch.randn(3))
    assert modified and not any("assert" in name for name in left)


class ReluToTanh(PassBase):
    def call(self, exported_program):
        found = exported_program.graph.find_nodes(op="call_function", target=aten.relu.default)
        for node in found:
            with node.graph.inserting_before(node):
                node.replace_all_uses_with(node.graph.call_function(aten.tanh.default, node.args))
            node.graph.erase_node(node)
        return PassResult(bool(found))


def test_a_users_pass_runs_and_leaves_their_program_alone():
    x = torch.randn(4)
    torch.testing.assert_close(tico.convert(nn.ReLU().eval(), (x,), passes=[ReluToTanh()])(x), x.tanh())
    program = torch.export.export(nn.ReLU(), (x,))
    torch.testing.assert_close(tico.convert_from_exported_program(program, passes=[ReluToTanh])(x), x.tanh())
    torch.testing.assert_close(program.module()(x), x.relu())


class Restless(PassBase):
    def call(self, exported_program):
        return PassResult(True)


class Breaks(PassBase):
    def call(self, exported_program):
        *_, last, output = exported_program.graph.nodes
        output.append(last)
        return PassResult(False)


@pytest.mark.parametrize(
    ("one", "complaint"), [(Restless, "still report changes: Restless"), (Breaks, "Breaks left a broken")]
)
def test_a_bad_pass_is_named(one, complaint):
    with pytest.raises(tico.ExportError, match=complaint):
        tico.convert(nn.ReLU().eval(), (torch.randn(2),), passes=[one()])


def test_an_unknown_name_to_disable_is_refused():
    with pytest.raises(tico.InputError, match="RemoveNop"):
        tico.convert(nn.ReLU().eval(), (torch.randn(2),), disable=["RemoveNope"])


def test_the_trace_shows_changes_to_the_graph_and_to_constants(capsys):
    class ZeroBias(PassBase):
        def call(self, exported_program):
            modified = bool(exported_program.state_dict["layer.bias"].any())
            exported_program.state_dict["layer.bias"] = nn.Parameter(torch.zeros(2))
            return PassResult(modified)

    module = Function(lambda m, x: m.layer(x)[-1], layer=nn.Linear(3, 2))
    tico.convert(module, (torch.randn(4, 3),), passes=[ZeroBias()], trace_passes=True)
    trace = capsys.readouterr().err
    assert "- %select" in trace.partition("LowerToSlice, round 1:")[2]
    assert "+ constant layer.bias" in trace.partition("ZeroBias, round 1:")[2]
    assert module.layer.bias.any()
