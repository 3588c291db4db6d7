"""Complex arithmetic inside a model, against PyTorch on cpu and LiteRT."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

import tico
from tests.operators.judges import check
from tests.support import Function, assert_exports


def on_pairs(function):
    """The function of complex tensors, as one of their `view_as_real`."""

    def real(z):
        return torch.view_as_real(z.resolve_conj()) if z.is_complex() else z

    return lambda *args: tree_map(real, function(*map(torch.view_as_complex, args)))


def arithmetic(a, b):
    x = b.real
    return [
        *(a + b, a - x, 2j - a, torch.add(x, b, alpha=1 + 2j), -a, a * b, a * x, (1 - 2j) * a, x * 3j, a * b.conj()),
        *(a / b, a / 2, x / a, 1 / a, a.abs(), a.angle(), a.sgn(), a.conj().imag, a.abs() ** 2, a.square()),
        *(a.exp(), a.log(), a.sqrt(), a.rsqrt(), a.sin(), a.cos(), a.sinh(), a.cosh(), torch.exp(1j * x)),
        *(a**0, a**5, a**-2, a**0.3, a**b, 2**a, torch.polar(a.imag, x), torch.complex(x, a.imag)),
        *(torch.where(x > 0, a, x), a.masked_fill(x > 0, 1j), a == b, a != a.real, a.isnan(), a.isfinite(), a.bool()),
        *(x.cfloat(), torch.full_like(a, 2 + 1j), torch.ones_like(a, dtype=torch.float32), a.norm(dim=-1)),
    ]


def linear(a, b):
    spectrum = torch.zeros(3, 6, dtype=torch.cfloat)
    spectrum[:, :4] = a
    spectrum[0] *= 2j
    spectrum.imag[1] += 1
    places = torch.tensor([2, 0])
    return [
        *(spectrum, a.T, a.mH, a.flatten(), a[1:, ::2], a[places], a.flip(0), a.roll(1, 1), b.expand(2, 4), a.tril()),
        *(
            torch.cat([a, a.real]),
            torch.stack([a, a], 1),
            *a.chunk(2, 1),
            F.pad(a, (1, 2), value=3),
            a.sum(),
            a.mean(0),
        ),
        *(a.cumsum(1), a.index_add(0, places, a[:2]), a.index_put((places,), b), a @ b, a @ a.mH, torch.vdot(b, a[0])),
        *(torch.einsum("ij,kj->ik", a, a), F.linear(a, a, b[:3]), torch.outer(b, b), torch.addmv(b[:3], a, b, beta=2j)),
        F.conv1d(a[None], a[:2, :, None].expand(2, 4, 2)[:, :3], b[:2], padding=1),
    ]


@pytest.mark.parametrize("function", [arithmetic, linear])
def test_operators(function, tmp_path):
    check(on_pairs(function), (torch.randn(3, 4, 2), torch.randn(4, 2)), tmp_path / "m.circle", tolerance=1e-4)


def test_zeros_axes_and_extreme_sizes():
    parts = torch.tensor([0.0, -0.0, 1e-30, -1.0, 3.0, -1e30])
    z = torch.cartesian_prod(parts, parts)
    function = on_pairs(lambda z: [z.abs(), z.sqrt(), z.sgn(), z.angle(), 1 / (z + 2e-30j), (z * 0) ** 1.5])
    torch.testing.assert_close(tico.convert(Function(function), (z,))(z), function(z), atol=1e-37, rtol=1e-5)


def test_buffers_parameters_and_constants_with_a_dynamic_length():
    def forward(m, x):
        z = torch.view_as_complex(x) * m.turn[: x.shape[0]] * m.gain + m.flipped[: x.shape[0]] * torch.tensor([1j, 2])
        return torch.view_as_real(z)

    turn = torch.randn(9, 2, dtype=torch.cfloat)
    module = Function(forward, turn=turn, flipped=turn.conj(), gain=nn.Parameter(turn[0].clone()))
    model = assert_exports(module, torch.randn(5, 2, 2), dynamic_shapes=(({0: torch.export.Dim("n", max=8)},),))
    torch.testing.assert_close(model(x := torch.randn(7, 2, 2)), module(x))


def test_a_saved_program_keeps_its_conjugates():
    module = Function(on_pairs(lambda z: [z.conj() * z.flip(0), z.conj().imag, z.mH @ z, z.conj().sum()]))
    x = torch.randn(3, 4, 2)
    torch.testing.assert_close(tico.convert_from_exported_program(torch.export.export(module, (x,)))(x), module(x))


@pytest.mark.parametrize(
    ("module", "dtype", "message"),
    [
        (Function(lambda z: z.abs()), torch.cfloat, "no complex inputs; pass torch.view_as_real"),
        (
            Function(lambda x: (x, x * 1j)),
            torch.float32,
            r"no complex results; return torch.view_as_real.*\n.*test_comp",
        ),
        (Function(lambda m, x: m.z.add_(x).abs(), z=torch.ones(3) * 1j), torch.float32, "no complex state"),
        (Function(lambda x: (x * 1j).acos().real), torch.float32, "acos.* no converter for complex numbers"),
    ],
)
def test_refusals_name_the_fix(module, dtype, message):
    with pytest.raises(tico.ExportError, match=message):
        tico.convert(module, (torch.ones(3, dtype=dtype),))
