"""Both ways of using a mesh, on the emulator, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import tico
from tests.lowering.mesh.models import Block, PackedAttention, convnet, mlp
from tests.support import Function

pytestmark = pytest.mark.usefixtures("ideal_emulator")


def report_of_match(module, *args, mesh=(1, 2), hosted=0, precision="fp32", **options):
    """Three runs match PyTorch, which takes a trace through its replay."""
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    with tico.load(tico.convert(module.eval(), args), "emulator", precision, mesh=mesh, **options) as session:
        for _ in range(3):
            for actual, expected in zip(tree_leaves(session(*args)), tree_leaves(module(*args)), strict=True):
                torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
            args = [x.flip(0) for x in args]
        report = session.report()
    assert len(report["host_ops"]) == hosted
    return report


@pytest.mark.parametrize(("batch", "mesh", "rows"), [(4, (1, 2), 2), (3, (1, 2), 2), (1, (1, 2), 1), (5, (2, 2), 2)])
def test_a_batch_is_split_evenly_or_not(batch, mesh, rows):
    report = report_of_match(convnet(), torch.randn(batch, 3, 16, 16), mesh=mesh)
    assert (report["mesh"], report["parallel"], report["rows_per_chip"]) == (list(mesh), "data", rows)


def test_the_batch_is_followed_to_other_axes_and_into_merged_ones():
    def forward(self, x, shared):
        tokens = torch.cat([self.token.expand(3, 1, 4), x], 1) + shared
        twice = torch.cat([x, -x])
        return tokens.transpose(0, 1).flatten(0, 1), twice, twice[3:].sum(1), (x.mT @ x).permute(1, 2, 0), shared * 2

    report_of_match(Function(forward, token=torch.randn(1, 1, 4)), torch.randn(3, 5, 4), torch.randn(6, 4))


def test_a_dynamic_batch_is_split_at_each_size():
    module = mlp()
    model = tico.convert(module, (torch.randn(4, 32),), dynamic_shapes=({0: torch.export.Dim("n")},))
    with tico.load(model, "emulator", "fp32", mesh=(1, 2)) as session:
        for batch in (1, 2, 7):
            x = torch.randn(batch, 32)
            torch.testing.assert_close(session(x), module(x))
            assert session.report()["rows_per_chip"] == (batch + 1) // 2


MIXING = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "similarity": lambda x: x @ x.T,
    "transposed sum": lambda x: x + x.T,
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "one row": lambda x: x[1],
    "running sum": lambda x: x.cumsum(0),
    "pairs of rows": lambda x: x.reshape(2, 8).softmax(-1),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "chosen rows": lambda x: x[x.argmax(1)],
    "row number": lambda x: x * torch.arange(4)[:, None],
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_is_refused_with_its_line(name):
    model = tico.convert(Function(MIXING[name]), (torch.randn(4, 4),))
    with pytest.raises(tico.TicoError, match=r"batch cannot be split.*test_meshes\.py:\d+"):
        tico.load(model, "emulator", mesh=(1, 2))


def test_a_buffer_may_count_calls_but_not_rows():
    def counting(self, x):
        return x * self.total.add_(1)

    def summing(self, x):
        return self.total.add_(x) * 2

    report_of_match(Function(counting, total=torch.zeros(4)), torch.randn(3, 4))
    with pytest.raises(tico.TicoError, match=r"batch cannot be split.*total"):
        report_of_match(Function(summing, total=torch.zeros(3, 4)), torch.randn(3, 4))


def test_the_host_works_on_each_chips_rows():
    module = Function(lambda x: x * (x * 9).long().clamp(0, 2**40))  # the device has no such integer
    with pytest.warns(tico.TicoWarning, match="on the host"):
        report_of_match(module, torch.randn(3, 4), hosted=1)


def test_an_index_is_checked_on_every_chip():
    module = Function(lambda self, ids: self.table(ids + 1), table=nn.Embedding(9, 32))
    model = tico.convert(module, (torch.tensor([[0], [1]]),))
    with tico.load(model, "emulator", mesh=(1, 2)) as session, pytest.raises(tico.TicoError, match="index 9"):
        session(torch.tensor([[0], [8]]))


@pytest.mark.parametrize("parallel", ["data", "tensor"])
@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "trace": True}], ids=["fp32", "traced"])
def test_a_transformer_block(parallel, options):
    block = Block()
    report = report_of_match(block, *block.get_example_inputs(), parallel=parallel, **options)
    assert report.get("all_reduces") == {"data": None, "tensor": 2}[parallel]


def test_packed_projections_are_split_by_head():
    assert report_of_match(PackedAttention(), torch.randn(2, 6, 64), parallel="tensor")["all_reduces"] == 1


@pytest.mark.parametrize(("heads", "key_heads", "all_reduces"), [(3, 3, 1), (6, 3, 1), (2, 1, 2)])
def test_attention_stays_whole_unless_its_heads_divide(heads, key_heads, all_reduces):
    block = Block(heads, key_heads)
    assert report_of_match(block, *block.get_example_inputs(), parallel="tensor")["all_reduces"] == all_reduces


@pytest.mark.parametrize("chips", [2, 4])
def test_each_chip_holds_its_share_of_the_weights(chips):
    module = nn.Sequential(mlp(), mlp())
    report = report_of_match(module, torch.randn(5, 32), mesh=(1, chips), parallel="tensor")
    matrices = sum(x.nbytes for x in module.parameters() if x.ndim == 2)
    biases = 2 * 32 * 128 * 4  # of the first layers, each in a row of tiles
    assert (report["all_reduces"], report["split_weight_bytes"]) == (2, (matrices + biases) // chips)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.mlp[2](self.mlp[0](x).softmax(-1)),
        lambda self, x: (self.mlp[2](inner := self.mlp[0](x)), inner),
    ],
    ids=["mixed columns", "inner value returned"],
)
def test_tensor_parallel_refuses_a_model_with_nothing_to_split(forward):
    with pytest.raises(tico.TicoError, match="no pair of linear layers"):
        report_of_match(Function(forward, mlp=mlp()), torch.randn(2, 32), parallel="tensor")


def test_bad_options_are_named():
    model = tico.convert(mlp(), (torch.randn(2, 32),))
    for options, complaint in [
        *(({"mesh": mesh}, "rows and columns") for mesh in ("1x2", 2, (0, 2), (1, 2, 1), (1, 2.0))),
        ({"mesh": (1, 2), "parallel": "pipeline"}, "data, tensor"),
        ({"parallel": "tensor"}, "needs several chips"),
        ({"mesh": (8, 8), "device": "mock"}, "mock has 32 wormhole chips at most"),
    ]:
        with pytest.raises(tico.TicoError, match=complaint):
            tico.load(model, **{"device": "emulator", **options})
