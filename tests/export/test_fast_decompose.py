"""Which programs are spared torch's second trace, and that with or without it they compute what PyTorch does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, ExportedProgram

import tico
from tests.support import Function, assert_exports
from tico.passes import PassBase, PassResult


@pytest.fixture
def second_traces(monkeypatch):
    traced, original = [], ExportedProgram.run_decompositions
    monkeypatch.setattr(ExportedProgram, "run_decompositions", lambda *args: traced.append(1) or original(*args))
    return traced


def residual(x):
    y = x.cos()
    y += x
    return F.relu(y, inplace=True), y


def read_before_the_write(x):
    y = x + 1
    before = y[0] * 2
    return before, y.mul_(3)[1]


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        y = (x @ x.t()).relu_()
    return y + 1


def with_gradients(x):
    with torch.enable_grad():
        y = x.sin()
    return y * x


def with_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x.round() @ x.round().t()


def view_out_of_a_block(x):
    y = x + 1
    with torch.autocast("cpu", enabled=False):
        row = y[0]
    row.zero_()
    return y


def through(view):
    def write(x):
        y = x + 1
        view(y).mul_(2)
        return y

    return write


def seen_by(view):
    def write(x):
        y = x + 1
        alias = view(y)
        y.mul_(2)
        return alias + 0

    return write


def sibling(x):
    left, right = (x + 1).chunk(2, 1)
    left.zero_()
    return torch.cat([left, right])


SPARED = {
    "a residual": residual,
    "a view that is read before the write": read_before_the_write,
    "a view whose base is not read again": lambda x: (x + 1)[1:, ::2].sigmoid_(),
    "a chain": lambda x: x.clone().clamp_(-1, 1).pow_(2).masked_fill_(x > 0, 3).sub_(x, alpha=2),
    "fill and copy": lambda x: (x.cos().fill_(2), x.sin().zero_(), x.long().copy_(x[0] * 3)),
    "a wider operand": lambda x: x.half().add_(x / 3),
    "a comparison keeps the dtype": lambda x: x.clone().gt_(0) * 3,
    "bits": lambda x: (x > 0).__iand__(x < 1),
    "a view that needs the old strides": lambda x: x.t().contiguous().t().long().copy_(x).t().view(-1),
    "a reshape that copies": through(lambda y: y.t().reshape(-1)),
    "a cast that copies": seen_by(lambda y: y.double()),
    "idle dropout": lambda x: F.dropout(x + 1, 0.5, False, inplace=True),
    "a write after an idle dropout": lambda x: F.dropout(x + 1, 0.5, False).add_(x),
    "a composite": lambda x: (x.diff(dim=0, prepend=x[:1]), x.diff(dim=1), x.diff(n=2)),
    "a composite with several results": lambda x: x.tensor_split(2, 1),
    "one operand twice, and then two": lambda x: (torch.kron(x, x), torch.kron(x, -x)),
    "a decomposition of ours": lambda x: (x.abs() + 1).lgamma_(),
    "autocast that is off": without_autocast,
    "a block with gradients": with_gradients,
}
DOUBTFUL = {
    "a write through a slice": through(lambda y: y[0]),
    "a write through a reshape": through(lambda y: y.reshape(-1)),
    "a write through detach": through(torch.detach),
    "a write through a composite view": through(lambda y: y.tensor_split(2)[1]),
    "a write through an idle dropout": through(lambda y: F.dropout(y[1:], 0.5, False)),
    "an idle dropout that is read later": seen_by(lambda y: F.dropout(y, 0.0)[1]),
    "an idle dropout in a block": through(torch.enable_grad()(lambda y: F.dropout(y, 0.5, False))),
    "a write through an unsafe chunk": through(lambda y: y.unsafe_chunk(2)[1]),
    "an unsafe split that is read later": seen_by(lambda y: y.unsafe_split(2)[0].unsafe_split_with_sizes([1, 1])[1]),
    "a transpose that is read later": seen_by(torch.t),
    "a part that is read later": seen_by(lambda y: y.chunk(2)[1]),
    "another part of the same tensor": sibling,
    "an input": lambda x: x.add_(1) * 2,
    "a view of an input": lambda x: x.flatten()[2:].neg_().sum(),
    "a buffer": Function(lambda m, x: m.total.add_(x) * 2, total=torch.ones(3, 4)),
    "a view of a buffer": Function(lambda m, x: m.total[0].add_(x[1]) * 2, total=torch.ones(3, 4)),
    "a change of shape": lambda x: (x + 1).t_() * 2,
    "out": lambda x: torch.add(x, 1, out=x.cos()),
    "strides": lambda x: (x + 1)[1:].mul_(2).as_strided((2, 2), (1, 2), 4),
    "autocast": with_autocast,
    "a view out of a block": view_out_of_a_block,
}


@pytest.mark.parametrize("name", [*SPARED, *DOUBTFUL])
def test_only_doubtful_programs_are_traced_again(name, second_traces):
    assert_exports((SPARED | DOUBTFUL)[name], torch.randn(3, 4, generator=torch.Generator().manual_seed(0)))
    assert bool(second_traces) == (name in DOUBTFUL)


def test_a_given_program_writes_through_an_idle_dropout_and_is_left_alone():
    module, x = Function(through(lambda y: F.dropout(y, 0.5, False))), torch.randn(3, 4)
    program = torch.export.export(module, (x,))
    code = program.graph_module.code
    torch.testing.assert_close(tico.convert_from_exported_program(program)(x), module(x))
    assert program.graph_module.code == code


def test_a_custom_operator_that_writes_is_refused():
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    operator = torch.library.custom_op("shortcut::double", double, mutates_args=("x",))
    with pytest.raises(tico.ExportError, match="custom operator that writes"):
        tico.convert(Function(lambda x: (operator(y := x + 1), y)), (torch.randn(4),))


def test_a_write_to_a_view_that_overlaps_itself_is_refused():
    with pytest.raises(tico.ExportError, match="overlap"):
        tico.convert(Function(lambda x: (x + 1).unfold(0, 2, 1).mul_(2)), (torch.randn(4),))


@pytest.mark.parametrize(
    ("function", "is_spared"), [(residual, True), (through(lambda y: y[1:]), False), (lambda x: x.diff(dim=0), False)]
)
def test_dynamic_shapes(function, is_spared, second_traces):
    model = tico.convert(Function(function), (torch.randn(5, 4),), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    for x in (torch.randn(4, 4), torch.randn(9, 4)):
        torch.testing.assert_close(model(x), function(x))
    assert bool(second_traces) != is_spared


def test_a_users_pass_gets_a_valid_functional_program(second_traces):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), Function(torch.diff)).eval(), torch.randn(3, 4)
    seen = []

    class Looks(PassBase):
        def call(self, program):
            program.validate()
            assert not any(node.target._schema.is_mutable for node in program.graph.nodes if node.op[0] == "c")
            seen.append(program.module()(x))
            return PassResult(modified=len(seen) == 1)

    torch.testing.assert_close([tico.convert(module, (x,), passes=[Looks])(x), seen[0]], [module(x)] * 2)
    assert not second_traces


def test_a_private_part_of_torch_that_has_moved_is_reported(second_traces, monkeypatch):
    def moved(_):
        raise AttributeError("no attribute '_graph_module'")

    monkeypatch.setattr("tico.export.capture.decompose.fast_decompose", moved)
    with pytest.warns(tico.TicoWarning, match="trace the model twice.*_graph_module"):
        assert_exports(Function(residual), torch.randn(3, 4))
    assert second_traces


@pytest.mark.filterwarnings("error::tico.TicoWarning")
def test_a_sparse_tensor_is_refused_without_a_warning():
    with pytest.raises(tico.ExportError):
        tico.convert(Function(lambda x: x.to_sparse()).eval(), (torch.randn(3, 4),))
