"""The default tolerances pass what is right and fail what is wrong."""

import math

import pytest
import torch
from torch import nn

import tico
from tests.support import Function
from tests.zoo import ZOO
from tico.comparison.compare import TOLERANCES, compare
from tico.testing import assert_matches


def with_first(x, number):
    return x.index_fill(0, torch.tensor(0), number)


WRONG = {
    "scaled by 2": lambda x: (2 * x, x),
    "halved": lambda x: (x / 2, x),
    "tiny and scaled by 2": lambda x: (2e-12 * x, 1e-12 * x),
    "shifted": lambda x: (x + 1, x),
    "constant": lambda x: (torch.zeros_like(x), x),
    "constant at the mean of values that vary little": lambda x: (torch.full_like(x, 100), x + 100),
    "constant for zeros": lambda x: (torch.full_like(x, 0.05), x * 0),
    "a NaN": lambda x: (with_first(x, math.nan), x),
    "no NaN": lambda x: (x, with_first(x, math.nan)),
    "NaN elsewhere": lambda x: (with_first(x.flip(0), math.nan).flip(0), with_first(x, math.nan)),
    "inf for NaN": lambda x: (with_first(x, math.inf), with_first(x, math.nan)),
    "the other inf": lambda x: (with_first(x, math.inf), with_first(x, -math.inf)),
    "scaled beside a mask": lambda x: (with_first(2 * x, -1e9), with_first(x, -1e9)),
    "not masked": lambda x: (x, with_first(x, -1e9)),
    "one outlier": lambda x: (with_first(x, 8), x),
    "shape": lambda x: (x[None], x),
    "dtype": lambda x: (x.double(), x),
    "a large integer": lambda x: (torch.tensor([2**60 + 1]), torch.tensor([2**60])),
}


@pytest.mark.parametrize("grade", TOLERANCES)
def test_wrong_outputs_fail_at_every_precision(grade):
    x = torch.randn(1000)
    assert [name for name, pair in WRONG.items() if compare(name, *pair(x), TOLERANCES[grade]).passed] == []


def test_equal_outputs_pass():
    x = torch.randn(100)
    for same in (x, x * 0, x[0], x[:0], x * 0 + 3, x > 0, with_first(x, math.nan), with_first(x, -math.inf), x / 0):
        assert compare("", same.clone(), same, TOLERANCES["exact"]).passed


def test_the_figures():
    found = compare("", torch.tensor([1.0, 2.0, 5.0]), torch.tensor([1.0, 2.0, 4.0]), TOLERANCES["bf16"])
    assert (found.max_abs_error, found.max_rel_error) == (1, 0.25)
    assert found.rel_l2 == pytest.approx(21**-0.5)
    assert found.pcc == pytest.approx(float(torch.corrcoef(torch.tensor([[1.0, 2, 5], [1, 2, 4]]))[0, 1]))


def test_a_tolerance_replaces_only_the_bounds_that_it_gives():
    x = torch.randn(64)
    model, module = tico.convert(Function(lambda x: x * 1.01), (x,)), Function(lambda x: x * 1.0)
    assert not tico.verify(module, model, (x,), tolerance=tico.Tolerance(rel_l2=0.02))
    assert tico.verify(module, model, (x,), tolerance=tico.Tolerance(0.02, 0.02))
    assert not tico.verify(module, model, (x,), device="emulator", tolerance=tico.Tolerance(rel_l2=0.001))
    for bad in ({"rel_l2": -1}, {"min_pcc": 2}, {"max_error": math.nan}):
        with pytest.raises(tico.InputError, match=next(iter(bad))):
            tico.Tolerance(**bad)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), ("emulator", torch.float32), ("cpu", torch.bfloat16)]
)
def test_an_output_that_is_only_rounding_error_passes(device, dtype):
    module, x = Function(lambda x: nn.functional.layer_norm(x, [64]).mean(-1)), torch.randn(16, 64, dtype=dtype)
    report = assert_matches(module, (x,), device=device)
    if dtype is torch.float32:
        assert report.outputs[0].rel_l2 > 0.1 and "rounding alone" in str(report)
    assert not tico.verify(module, tico.convert(Function(lambda x: x.mean(-1)), (x,)), (x,), device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_floats_pass(dtype):
    module = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval().to(dtype)
    assert assert_matches(module, (torch.randn(2, 9, 32, dtype=dtype),)).outputs[0].pcc > 0.999


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_state_and_written_inputs_are_compared_and_left_alone(device):
    def forward(self, x):
        self.total.add_(x)
        x.mul_(2)
        return self.total

    module, x = Function(forward, total=torch.ones(8)), torch.randn(8)
    before, model = x.clone(), tico.convert(module, (x,))
    report = tico.verify(module, model, (x,), device=device, layers=True)
    assert report.passed and not report.notes and all(layer.accumulated.passed for layer in report.layers)
    assert [c.name.partition(":")[0] for c in report.outputs] == ["output", "written", "output, second call", "written"]
    assert torch.equal(x, before) and torch.equal(module.total, torch.ones(8))


def test_another_structure_or_number_fails():
    x = torch.randn(4)
    report = tico.verify(Function(lambda x: (x + 1, x + 2)), tico.convert(Function(lambda x: [x + 1]), (x,)), (x,))
    assert not report.passed and "2 items" in str(report)
    model = tico.convert(Function(lambda x: (x + 1, x.shape[0])), (x,), dynamic_shapes=[({0: torch.export.Dim.AUTO},)])
    assert tico.verify(Function(lambda x: (x + 1, x.shape[0])), model, (x,))
    assert not tico.verify(Function(lambda x: (x + 1, x.shape[0] + 1)), model, (x,))


def test_assert_matches_raises_with_the_diagnosis():
    module = Function(lambda x: torch.tanh(x) * (2 if torch.compiler.is_exporting() else 1))
    with pytest.raises(AssertionError, match=r"(?s)DOES NOT match.*torch\.export"):
        assert_matches(module, (torch.randn(4),))


def test_the_mock_is_refused():
    module, args = Function(torch.relu), (torch.randn(4),)
    with pytest.raises(tico.InputError, match="no numbers"):
        assert_matches(module, args, device="mock")


QUICK = ("minilm", "resnet50")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ZOO])
def test_no_zoo_model_fails_or_has_a_wrong_layer(name):
    pytest.importorskip("transformers")
    module, args, kwargs = ZOO[name].tiny()
    model = tico.convert(module, args, kwargs)
    for device in ("cpu", "emulator"):
        report = tico.verify(module, model, args, kwargs, device, layers=True)
        assert report.passed and len(report.layers) > 8, report.text(layers=True)
        assert all(x.accumulated.passed and x.isolated.passed for x in report.layers), report.text(layers=True)


def test_litert_is_held_to_the_bounds_of_cpu():
    pytest.importorskip("ai_edge_litert")
    module, x = nn.Linear(8, 4).eval(), torch.randn(2, 8)
    model = tico.convert(module, (x,))
    assert tico.verify(module, model, (x,), device="litert").passed
    module.weight.data *= 1.01
    report = tico.verify(module, model, (x,), device="litert")
    assert not report.passed and "Verify on cpu" in str(report)
