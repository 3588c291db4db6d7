"""The check after an export sees more than the example, and raises no false alarm."""

import pytest
import torch
import torch.nn.functional as F
from torch.compiler import is_exporting
from torch.export import Dim

import tico
from tests.support import Function
from tico.jobs.exporting.export import Mismatch, save
from tico.loading.subject import Subject

X = torch.linspace(-2, 2, 24).view(4, 6)


def checked(module, args, path, dynamic=None):
    shapes = dynamic and (tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in dynamic),)
    return save(tico.convert(module, args, dynamic_shapes=shapes), Subject(module, args, {}), str(path / "m.circle"))


def wrong_from_the_fourth_call(m, x):
    m.n += 1
    return x if is_exporting() else x * (1 + (m.n > 3))


WRONG = {
    "on other floats": (Function(lambda x: x.relu() if is_exporting() else x), torch.zeros(4, 6), None),
    "on wider floats": (Function(lambda x: x.clamp(-3, 3) if is_exporting() else x), X, None),
    "on another sign": (Function(lambda x: x * 1 if is_exporting() else x.abs()), X.sigmoid(), None),
    "on other indices": (Function(lambda i: X[[2, 0, 1] if is_exporting() else i]), torch.tensor([2, 0, 1]), None),
    "with padding": (Function(lambda keep: X * 1 if is_exporting() else X * keep), torch.ones(4, 6).bool(), None),
    "in a later call": (Function(wrong_from_the_fourth_call, n=torch.tensor(0)), X, None),
    "at a larger size": (Function(lambda x: x / (4 if is_exporting() else x.shape[0])), X, [[0]]),
    "at a size of 1": (Function(lambda x: x * 1 if is_exporting() or x.shape[1] > 1 else -x), X, [[0, 1]]),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_file_that_is_right_only_on_the_example_is_not_written(name, tmp_path):
    module, example, dynamic = WRONG[name]
    with pytest.raises(Mismatch) as raised:
        checked(module, (example,), tmp_path, dynamic)
    assert "DOES NOT match" in str(raised.value.report) and "The example matches" in str(raised.value.report)
    assert not list(tmp_path.iterdir())


def test_verify_looks_as_far():
    module, example, _ = WRONG["on other floats"]
    assert not tico.verify(module, tico.convert(module, (example,)), (example,)).passed


def asserting(x):
    assert is_exporting() or (x.sum(1) - 1).abs().max() < 1e-5
    return x.log()


RIGHT = {
    "domains": (lambda p, c: (p.log(), (1 - p).sqrt(), c.acos(), c.log()), (X.sigmoid(), X.sin()), None),
    "an assertion": (asserting, (X.softmax(1),), None),
    "indices at smaller sizes": (
        lambda x, i: x[i[:, 0], i[:, 1]],
        (X, torch.tensor([[3, 5], [0, 4], [1, 0]])),
        [[0, 1], []],
    ),
    "a mask": (
        lambda x, keep: F.scaled_dot_product_attention(x[..., None], x[..., None], x[..., None], keep[:, None]),
        (X, torch.arange(6) < torch.tensor([[1], [2], [6], [4]])),
        [[0, 1], [0, 1]],
    ),
    "rounding error alone": (lambda x: (x.softmax(1).sum(1) - 1, (x * 1e4).sin()), (torch.zeros(4, 6),), None),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_file_passes(name, tmp_path):
    function, args, dynamic = RIGHT[name]
    report = checked(Function(function), args, tmp_path, dynamic)
    assert report.passed and "Also compared on" in str(report) and ("sizes" in str(report)) == bool(dynamic)
