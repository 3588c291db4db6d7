"""Special functions and small linear systems, beyond the ranges and the devices of OpInfo's samples."""

import math

import pytest
import torch
from torch import linalg, special

import tico
from tests.lowering.harness import Net
from tests.lowering.harness import check as on_device
from tests.operators.judges import check
from tests.support import Function

SIZES = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0, 30, 241), torch.tensor([math.inf, math.nan])])
UNIT = torch.cat([torch.logspace(-37, 0, 149), 1 - torch.logspace(-7, 0, 57), torch.tensor([1.5, math.nan])])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        *((function, UNIT) for function in (special.erfinv, special.ndtri)),
        *((function, SIZES) for function in (special.erfcx, special.log_ndtr, special.i0e, special.i1e)),
        *((function, SIZES[SIZES < 80]) for function in (special.i0, special.i1)),
        *((lambda x, n=n: special.polygamma(n, x), SIZES[(SIZES > 1e-3) & (SIZES < 1e3)] * 0.977) for n in (1, 2, 9)),
    ],
)
def test_a_special_function_keeps_its_relative_precision(function, x):
    x = torch.cat([x, -x])
    got = tico.convert(Function(function), (x,))(x)
    torch.testing.assert_close(got, function(x.double()).float(), rtol=3e-5, atol=1e-36, equal_nan=True)


def systems(a, b):
    covariance = a @ a.mT + torch.eye(3)
    return [
        linalg.inv(a),
        linalg.solve(a, b),
        a.det(),
        *a.slogdet(),
        torch.cholesky_solve(b, linalg.cholesky(covariance)),
    ]


def exchanges(batch):
    """Matrices that need their rows exchanged."""
    return torch.eye(3)[torch.rand(batch, 3).argsort()] * 3 + torch.rand(batch, 3, 3).triu(1), torch.randn(batch, 3, 2)


@pytest.mark.slow
def test_systems_with_a_dynamic_batch(tmp_path):
    check(systems, exchanges(4), tmp_path / "m.circle", dynamic=[[0], [0]], others=[exchanges(7)])


def test_the_device_computes_them_in_float32():
    module = Net(lambda m, a, b: [linalg.inv(a), special.erfinv(b.tanh()), special.i0e(b)])
    a, b = exchanges(4)
    a[0] = torch.tensor([[1, 1.001, 0], [1.001, 1, 0], [0, 0, 1]])  # singular in bfloat16
    on_device(module, a, b)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.10 names another zero pivot")
def test_a_singular_matrix_gives_no_finite_inverse():
    a = torch.tensor([[1.0, 2, 3], [2, 4, 6], [0, 1, 0]])
    determinant, inverse, info = tico.convert(Function(lambda a: (a.det(), *linalg.inv_ex(a))), (a,))(a)
    assert (determinant, info) == (0, linalg.inv_ex(a).info) and not inverse.isfinite().any()


def test_a_large_system_is_refused():
    with pytest.raises(tico.ExportError, match="fixed size of at most 64"):
        tico.convert(Function(linalg.inv), (torch.eye(65),))
