"""Operators that have no converter, computed from torch operators that do."""

import math

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from tico.export.registry import ATEN_DECOMPOSITIONS, aten, decomposes

# torch has these, but leaves them out of an export's default table.
ATEN_DECOMPOSITIONS.update(get_decompositions([aten._addmm_activation.default]))

_SHIFT = 6
"""Stirling's series is accurate to float32 from here on; the recurrence brings smaller numbers up to it."""


def _floats(x: Tensor) -> tuple[Tensor, torch.dtype]:
    """In a dtype wide enough to work in, and the dtype of the result."""
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    return x.to(torch.promote_types(dtype, torch.float32)), dtype


def _polynomial(x: Tensor, *coefficients: float) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


@decomposes(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """In two halves, since 2 ** exponent may overflow where the product does not."""
    dtype = torch.result_type(x, exponent)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    x, exponent = (value.to(torch.promote_types(dtype, torch.float32)) for value in (x, exponent))
    half = (exponent / 2).trunc().clamp(-120, 120)
    return (x * torch.exp2(half) * torch.exp2(exponent - half)).to(dtype)


@decomposes(aten.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    x, dtype = _floats(x)
    y = torch.where(x < 0, 1 - x, x)
    small = y < _SHIFT
    z = torch.where(small, y + _SHIFT, y)
    series = _polynomial(1 / (z * z), 1 / 12, -1 / 360, 1 / 1260) / z
    result = (z - 0.5) * (z.log() - 1) + series + (math.log(2 * math.pi) - 1) / 2
    rising = math.prod((y + n for n in range(1, _SHIFT)), start=y)
    result = torch.where(small, result - rising.log(), result)
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - result
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, reflected, result)).to(dtype)


@decomposes(aten.digamma.default)
def digamma(x: Tensor) -> Tensor:
    x, dtype = _floats(x)
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    result = z.log() - 0.5 / z - _polynomial(1 / (z * z), 0, 1 / 12, -1 / 120, 1 / 252)
    result = result - sum(1 / (y + n) for n in range(1, _SHIFT)) - 1 / y
    fraction = x - x.round()
    reflected = torch.where(fraction == 0, math.nan, result - math.pi / (math.pi * fraction).tan())
    return torch.where(x < 0, reflected, result).to(dtype)
