"""Code that looks at the values in a tensor, and whose results still have a static shape."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import tico
from tests.support import Function, assert_exports, operators

slow = pytest.mark.slow


def module_of(lines):
    """`forward` runs the lines on a copy of x, and returns x."""
    scope = {"torch": torch}
    exec("def forward(self, x, y, i):\n x = x.clone()\n " + lines.replace("; ", "\n ") + "\n return x", scope)
    mlp = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    return Function(scope["forward"], mlp=mlp, table=nn.Embedding(3, 4))


def inputs(index=2, rows=5):
    return torch.randn(rows, 4), torch.randn(rows, 4), torch.tensor(index)


ON_THE_DEVICE = [
    "x = x[i] * 2",
    "x = x[y[:, 0].argmax()]",
    "x[i] += y[0]",
    "x[x < 0] *= 0.1",
    "x[y > 0] = x[y > 0] * y[y > 0].log()",
    "m = y[:, 0] > 0; x[m] += self.mlp(x[m]).softmax(-1)",
]
ON_CPU = [
    "x = x[..., i]",
    "x = x[i, i.int()]",
    "x = x[None, i, 1:]",
    "x = x[i, torch.tensor([0, 3])]",
    "x = x[(i.item() + 7) % 3]",
    "x = x * y.max().item() + (x > i.item())",
    "x = (y.max().item() - x) / (y.max().item() + 1e-6)",
    "x = x.clamp(-1, y.max().item()).masked_fill(x < 0, y.min().item())",
    "x = x.narrow(0, i.abs(), 2) + x.narrow(0, i.item() - 4, 2)",
    "x.narrow(0, i.abs(), 2).copy_(y[:2])",
    "x = x.bfloat16(); x[x < 0] *= 0.1",
    "x[x < 0] = torch.ones_like(x[x < 0])",
    "m = y[:, 0] > 0; a, b = x[m].chunk(2, -1); x[m] = torch.cat([b.flip(1), a.cumsum(1)], 1)",
    "x[i] = 0",
    "x[0] = 1; x = x[i]",
    "x[:, i] = y[:, 0]",
    "x[i.item(), y[0] > 0] = 1",
    "row = x[i]; row += 1",
    "x[x < 0] = x[x < 0].exp() - 1",
    "m = y > 0; x[m] = y[m]",
    "x[:, y[0] > 0] -= 1",
    "x[y[:, 0] > 0, 1:3] *= 2",
    "m = y[:, 0] > 0; x[m] = x[m] / x[m].norm(dim=-1, keepdim=True)",
    "m = y[:, 0] > 0; x[m] = x[m].view(-1, 2, 2).sum(1)[:, :1]",
    "m = y[:, 0] > 0; x[m] = x[m] * y[m, :1]",
    "x, y = (x * 9).long(), y.long(); x[y != 0] //= y[y != 0]",
    "ids = (y[:, 0] * 3).long(); m = (ids >= 0) & (ids < 3); x[m] = self.table(ids[m])",
    "ids = (y[:, 0] * 9).long(); m = ids.abs() < 5; x[m] = y[ids[m]]",
    "x[x < 0] *= 2; x[x > 0] -= x[x < 0].sum()",
    "x = x[y > 0].sum() + x[y > 9].sum()",
    "x = x[y[:, 0] > 0].mean(0)",
    "x = x[y > 9].mean()",
]


def check(module, model):
    for index in (2, 0, -1):
        args = inputs(index)
        torch.testing.assert_close(model(*args), module(*args), equal_nan=True)


@pytest.mark.parametrize("lines", ON_THE_DEVICE)
def test_the_usual_forms_stay_on_the_device(lines):
    model = tico.convert(module := module_of(lines), args := inputs())
    check(module, model)
    with tico.load(model, "emulator", fallback=False) as session:
        torch.testing.assert_close(session(*args), module(*args), atol=0.05, rtol=0.02)


@slow
@pytest.mark.parametrize("lines", ON_CPU)
def test_other_forms(lines):
    check(module := module_of(lines), tico.convert(module, inputs()))


@slow
@pytest.mark.parametrize("lines", ON_THE_DEVICE)
def test_with_a_dynamic_size_and_from_a_program(lines):
    module, shapes = module_of(lines), (({0: Dim.AUTO}, {0: Dim.AUTO}, None),)
    model, args = tico.convert(module, inputs(), dynamic_shapes=shapes), inputs(6, rows=9)
    torch.testing.assert_close(model(*args), module(*args))
    if "x[i] +=" not in lines:  # torch.export alone cannot capture that
        check(module, tico.convert_from_exported_program(torch.export.export(module, inputs())))


def test_a_counter_writes_its_own_row():
    def forward(self, x):
        self.rows[self.at] = x
        self.at += 1
        return self.rows * 1

    module = Function(forward, rows=torch.zeros(3, 2), at=torch.tensor(0))
    model = tico.convert(module, (torch.ones(2),))
    for x in torch.randn(3, 2):
        torch.testing.assert_close(model(x), module(x))
    with pytest.raises(tico.TicoError, match="range"):
        model(x)


@pytest.mark.parametrize(
    "lines",
    [
        "x[x > 0] = y.flip(0)[x.flip(0) > 0]",
        "x[x > 0] = x[x > 0].softmax(0)",
        pytest.param("x[x > 0] = x[x > 0].flip(0)", marks=slow),
        pytest.param("x[x > 0] = x[x > 0].cumsum(0)", marks=slow),
        pytest.param("x = x[x > 0] * 2", marks=slow),
    ],
)
def test_rows_that_meet_other_rows_are_really_selected(lines):
    assert "SCATTER_ND" in operators(assert_exports(module_of(lines), *inputs()))
